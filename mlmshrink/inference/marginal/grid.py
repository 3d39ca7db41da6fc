"""The cells of some factors, each with its row of X averaged over the other factors."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlmshrink.arrays import Floats
from mlmshrink.effects.mean_scale import MeanScale, require_mean_scale, require_which
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.marginal.columns import Columns, Settings
from mlmshrink.inference.marginal.derivative import derivative, require_slope
from mlmshrink.inference.marginal.nested import all_cells, joined, nested_factors

Names = str | Sequence[str] | None


def listed(names: Names) -> list[str]:
    """One name, several or none, as a list."""
    return list(names) if pd.api.types.is_list_like(names) else [names] * bool(names)  # type: ignore[arg-type, list-item]


class Grid:
    """The cells of some factors within those of ``by``.

    Attributes
    ----------
    by, factors
        The columns of ``by``, and for each factor its own column after those that it is nested in.
    cells
        For each cell, its position among the values of each of those columns.
    slope
        The predictor whose slopes are wanted in place of the means, if any.
    which, mean
        The quantity, as ``predict`` names it, and whether that is any but the linear predictor.
    """

    def __init__(
        self, fit: Fitted, factors: Names, by: Names, at: Mapping[str, Any] | None,
        weights: str = "equal", slope: str | None = None, which: str = "linear",
    ) -> None:  # fmt: skip
        if not isinstance(weights, str) or weights not in ("equal", "proportional"):
            raise ValueError(f"weights must be 'equal' or 'proportional', not {weights!r:.60}.")
        self.fit, self.slope, self._proportional = fit, slope, weights == "proportional"
        require_which(fit, which)
        self.which, self.mean = which, which != "linear"
        self._named = [*listed(by), *listed(factors)]
        self.columns = columns = Columns(fit, [*self._named, *listed(slope)], at)
        named = list(map(columns.find, self._named))
        if not (listed(factors) or slope) or len(set(named)) < len(named):
            raise ValueError("Name at least one factor, and none twice, counting those in by=.")
        if slope is not None:
            require_slope(columns, slope)
        self._nested = nested_factors(columns)
        shown, each = set(named), []
        for name in named:
            each.append([*(n for n in self._with_parents([name]) if n not in shown), name])
            shown.update(each[-1])
        self.by = [name for names in each[: len(listed(by))] for name in names]
        self.factors = each[len(listed(by)) :]
        order = [name for names in each for name in names]
        cells = self._crossed(pd.DataFrame(index=[0]), order)
        if not len(cells):
            raise ValueError("at= leaves no cell: those levels of nested factors never meet.")
        self.cells = cells[order].sort_values(order, ignore_index=True)

    @cached_property
    def scale(self) -> MeanScale:
        """How the linear predictor becomes that quantity."""
        return require_mean_scale(self.fit, self.which)

    @cached_property
    def rows(self) -> dict[str, Floats]:
        """By the role of each formula, each cell's mean row of its [X offset]."""
        return {role: self._averaged(own, own.matrix) for role, own in self._formulas.items()}

    @cached_property
    def slope_rows(self) -> dict[str, Floats]:
        """Their derivatives."""
        name, basis = str(self.slope), self.fit.basis
        return {
            role: self._averaged(own, partial(derivative, own, name, basis=basis(role)))
            for role, own in self._formulas.items()
        }

    @property
    def _formulas(self) -> dict[str, Columns]:
        return {role: self.columns.of_role(role) for role in ("mean", *self.fit.design.secondary)}

    def values(self, column: str) -> pd.Index:
        """A column's labels. A factor such as ``C(x > 2)`` has its levels, not an x for each."""
        design, values = self.fit.design, self.columns.values[column]
        for name in self._named:
            variable = design.variables.get(self.columns.code_of(name) or "")
            levels = variable.levels if variable and self.columns.find(name) == column else None
            if levels is not None and values is design.typical[column]:
                return levels if len(levels) == len(values) else values
        return values

    def labels(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Some cells' labels in place of their positions."""
        return pd.DataFrame({name: self.values(name)[cells[name].to_numpy()] for name in cells})

    def _with_parents(self, names: Sequence[str]) -> list[str]:
        """Some columns and those that they are nested in, parents first."""
        wanted = dict.fromkeys(n for name in names for n in self._nested.get(name, [name]))
        return [
            *(n for n in wanted if n not in self._nested),
            *(n for n in self._nested if n in wanted),
        ]

    def _crossed(self, cells: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
        """Each cell with each combination of some more columns that can occur in it."""
        for name in self._with_parents(names):
            if name in self._nested and name in names:
                cells = joined(cells, self._nested[name])
            elif name not in cells:
                self.columns.require_room(len(cells) * len(self.columns.values[name]))
                cells = joined(cells, all_cells(self.columns, [name]))
        # A parent does not occur if at= has left it no children.
        for existing in self._nested.values():
            if shared := [name for name in existing if name in cells]:
                cells = joined(cells, existing[shared].drop_duplicates())
        return cells

    def _averaged(self, columns: Columns, evaluate: Callable[[Settings], Floats]) -> Floats:
        """Each term is averaged over its own factors only, which keeps the grid small."""
        places = defaultdict(list)
        for used, place in columns.pieces:
            varied = [name for name in columns.values if name in used]
            others = [
                name
                for name in self._with_parents(varied)
                if name not in self.cells and (len(columns.values[name]) > 1 or self._nested)
            ]
            places[tuple(others)].append(place)
        rows = np.empty((len(self.cells), len(columns.design.fixed.names) + 1))
        for averaged, term_places in places.items():
            # No column of the data is named by a number.
            table = self._crossed(self.cells.reset_index(names=[0]), averaged)
            columns.require_room(len(table))
            weights, owners = self._weights(table, averaged), table[0].to_numpy()
            totals = np.bincount(owners, weights, len(rows))
            if not totals.all():
                raise ValueError("at= leaves a cell with no levels that occur in it together.")
            entries = weights / totals[owners], (owners, np.arange(len(table)))
            means = sparse.csr_array(entries) @ evaluate(columns.settings(table))
            for place in term_places:
                rows[:, place] = means[:, place]
        return rows

    def _weights(self, table: pd.DataFrame, averaged: Sequence[str]) -> Floats:
        """Up to a factor for each cell. A nested factor's levels share their parent's weight."""
        crossed = [n for n in averaged if n not in self._nested and self.columns.is_factor(n)]
        weights = self._counts(table, crossed)
        for name in (name for name in averaged if name in self._nested):
            *parents, _ = names = list(cells := self._nested[name])
            counts = pd.Series(self._counts(cells, names), cells.index)
            shares = counts / counts.groupby([cells[parent] for parent in parents]).transform("sum")
            weights *= _look_up(shares.set_axis(pd.MultiIndex.from_frame(cells)), table)
        return weights

    def _counts(self, table: pd.DataFrame, names: list[str]) -> Floats:
        """For proportional weights, the fitted rows that agree with each cell in these columns."""
        if not (self._proportional and names):
            return np.ones(len(table))
        rows, weights = self._fitted_cells
        counts = weights.groupby([rows[name] for name in names]).sum()
        return _look_up(counts.set_axis(pd.MultiIndex.from_frame(counts.index.to_frame())), table)

    @cached_property
    def _fitted_cells(self) -> tuple[pd.DataFrame, pd.Series]:
        """The rows' positions among all factors' values and their weights, if the grid has them."""
        columns, rows = self.columns, self.fit.rows
        factors = [name for name in columns.values if columns.is_factor(name)]
        cells = pd.DataFrame({name: columns.positions(name) for name in factors})
        # As in emmeans, a row counts by its weight, and a binomial one by its trials.
        response = rows.values[self.fit.design.response]
        weights = rows.precisions * (response.sum(axis=0) if len(response) == 2 else 1)
        return cells, pd.Series(weights * (cells >= 0).all(axis=1))


def _look_up(values: pd.Series, table: pd.DataFrame) -> Floats:
    """For each row of a table, the value that is indexed by its columns, or zero."""
    wanted = pd.MultiIndex.from_frame(table[values.index.names])
    return values.reindex(wanted).fillna(0).to_numpy(float, copy=True)
