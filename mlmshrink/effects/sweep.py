"""A level's rows as they would be at each value of one predictor."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.effects.choice import level_values
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula import labels
from mlmshrink.formula.design import Rows, Variable
from mlmshrink.formula.evaluate import MAKES_CATEGORIES, evaluate
from mlmshrink.formula.group_means import in_average_group
from mlmshrink.formula.locality import require_new_rows_allowed
from mlmshrink.formula.table import Column, plain_array

_STEPS = 40


class Sweep:
    """Moves x, and with it every expression of the column that x is made from.

    Functions of that column alone are taken from fitted rows, which hold them already. The others,
    such as ``group_center(x, g)``, differ from row to row at one x, and are evaluated.

    Attributes
    ----------
    held
        The names of the expressions that should have moved in some level, and could not.
    """

    def __init__(self, fit: Fitted, f: int, x: Variable, shown: Flags) -> None:
        design, values = fit.design, fit.rows.values
        self.fit, self.x, self.held = fit, x.expression.code, dict[str, None]()
        self.variables = dict(design.captured)
        self.used = {c: set(design.variables[c].expression.columns.values()) for c in values}
        # The code under which the rows have each column that they have as it was.
        self.bare = {design.variables[c].expression.column: c for c in values}
        inputs = set(in_average_group(x.expression, self.variables).columns.values())
        if len(inputs) > 1:
            inputs = {name for name in inputs if not self._constant(f, name)}
        self.column = inputs.pop() if len(inputs) == 1 else None
        self.dependent = [
            code
            for code in dict.fromkeys([*design.predictors, *design.offsets])
            if code != self.x and self.column in self.used[code]
            # A group's mean is its own, wherever x is.
            if len(self.used[code]) == 1 or level_values(fit, f, design.variables[code]) is None
        ]
        first = fit.rows.take(np.zeros(1, int))
        self.followers = [
            code
            for code in self.dependent
            if all(self._read(name, first) for name in self.used[code] if name != self.column)
        ]
        self._note_held(self.followers)
        alone = [c for c in values if self.used[c] == self.used[self.x] == {self.column}]
        steps = _steps(np.ravel(values[self.x]), shown, x.levels is not None)
        self.grid = {c: values[c][..., steps] for c in (self.x, *alone) if c != design.response}

    def of(self, rows: Rows) -> tuple[Floats, Rows]:
        """The steps of x, and one level's rows repeated for each."""
        steps, swept = np.ravel(self.grid[self.x]), _repeated(rows, self.x, self.grid)
        if not (left := [code for code in self.followers if code not in self.grid]):
            return steps, swept
        try:
            if self.bare.get(self.column) not in self.grid:
                swept = self._with_column_behind(swept)
            moved = {code: self._evaluated(code, swept) for code in left}
        except ValueError:
            return self._at_own_steps(rows)
        return steps, replace(swept, values=swept.values | moved)

    def _at_own_steps(self, rows: Rows) -> tuple[Floats, Rows]:
        """Where evaluation fails, as beyond a spline's knots, the level's rows serve as steps."""
        fixed = {self.column}
        for name in set().union(*(self.used[code] for code in self.followers)):
            if (column := self._read(name, rows)) is not None:
                fixed |= {name} if (column.values == column.values[0]).all() else set()
        moving = [code for code in self.followers if self.used[code] <= fixed]
        if all(code in self.grid for code in moving):
            grid = self.grid
        else:
            steps = _steps(np.ravel(rows.values[self.x]), np.ones(len(rows), bool), False)
            grid = {code: rows.values[code][..., steps] for code in (self.x, *moving)}
        self._note_held(grid)
        return np.ravel(grid[self.x]), _repeated(rows, self.x, grid)

    def _note_held(self, moved: Container[str]) -> None:
        variables = self.fit.design.variables
        self.held |= {variables[c].expression.name: None for c in self.dependent if c not in moved}

    def _with_column_behind(self, swept: Rows) -> Rows:
        """The rows with the column at the values that give their x, if x is linear in it."""
        if (code := self.bare.get(self.column)) is None:
            raise ValueError("The column is not among the rows' numbers.")

        def moved(by: Any) -> Rows:
            return replace(swept, values=swept.values | {code: swept.values[code] + by})

        wanted, unit = swept.values[self.x], np.ptp(self.fit.rows.values[code])
        here, further = (self._evaluated(self.x, moved(by)) for by in (0, unit))
        with np.errstate(all="ignore"):
            result = moved((wanted - here) / (further - here) * unit)
        if np.abs(self._evaluated(self.x, result) - wanted).max() > 1e-6 * np.ptp(wanted):
            raise ValueError("x is not linear in its column.")
        return result

    def _evaluated(self, code: str, rows: Rows) -> Any:
        """An expression's numbers or codes. It is a ValueError if some row has none."""
        variable = self.fit.design.variables[code]
        read = {name: self._read(name, rows) for name in self.used[code]}
        columns = {name: column for name, column in read.items() if column is not None}
        if len(columns) < len(read):
            raise ValueError("The fit has not kept one of the columns.")
        arguments = variable.expression, columns, self.variables, variable.states
        require_new_rows_allowed(*arguments)
        value = evaluate(*arguments)
        if variable.levels is None:
            return np.asarray_chkfinite(value.numbers)
        if ((codes := labels.look_up(value.column.values, variable.levels)) < 0).any():
            raise ValueError("The fit has not seen one of the levels.")
        return codes

    def _read(self, name: str, rows: Rows) -> Column | None:
        """A column of the data, from a predictor or a grouping factor that is nothing more."""
        design = self.fit.design
        if (code := self.bare.get(name)) is not None and code != design.response:
            levels, values = design.variables[code].levels, np.ravel(rows.values[code])
            return Column.of(values if levels is None else plain_array(levels.to_series())[values])
        for group in design.groups:
            for part, code in enumerate(group.parts):
                if _labels_of(design.variables[code]) == name:
                    row_labels = group.levels.get_level_values(part)[rows.codes[group.name]]
                    return Column.of(plain_array(row_labels.to_series()))
        return None

    def _constant(self, f: int, name: str) -> bool:
        """Whether a column is known to be constant within the factor's levels."""
        variables, parts = self.fit.design.variables, self.fit.design.groups[f].parts
        if name in self.bare:
            return level_values(self.fit, f, variables[self.bare[name]]) is not None
        return any(_labels_of(variables[code]) == name for code in parts)


def _labels_of(part: Variable) -> str | None:
    """The column whose values are the levels, as for ``g`` and ``factor(g)``."""
    wrapped = MAKES_CATEGORIES.match(code := part.expression.code)
    return part.expression.columns.get(wrapped[1][:-1] if wrapped and wrapped[1] else code)


def _repeated(rows: Rows, x: str, grid: dict[str, Any]) -> Rows:
    """All rows at the grid's first step, then at its second, and so on."""
    swept = rows.take(np.tile(np.arange(len(rows)), grid[x].shape[-1]))
    moved = {code: along.repeat(len(rows), axis=-1) for code, along in grid.items()}
    return replace(swept, values=swept.values | moved)


def _steps(x: Floats, shown: Flags, categorical: bool) -> Ints:
    """Rows whose x runs across that of the shown ones."""
    distinct, firsts = np.unique(x, return_index=True)
    if categorical:
        return firsts
    spanned = x[shown] if np.ptp(x[shown]) else distinct
    wanted = np.linspace(spanned.min(), spanned.max(), _STEPS)
    return firsts[np.unique(np.searchsorted(distinct, wanted))]
