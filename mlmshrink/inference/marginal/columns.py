"""The columns of the fixed part, and the rows of X that values of them give."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import new_rows
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.spelling import squeezed
from mlmshrink.formula.table import Table
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples

_GROUP_TERM = re.compile(r"group_(mean|center)\((\w+),[^()]*\)")

# Some rows of the columns, by name.
Settings = dict[str, Any]


class _GroupTerm(NamedTuple):
    """``group_mean(column, g)`` or ``group_center(column, g)``, and its transform's state."""

    code: str
    is_mean: bool
    column: str
    state: dict[str, Any]

    def shares_groups(self, state: Any) -> bool:
        return "overall" in state and np.array_equal(state["means"], self.state["means"])


class Columns:
    """What a grid can set: the data's columns, and the group means that the user names.

    Attributes
    ----------
    values
        Those of each column: its levels or its mean, unless ``at`` gives others.
    """

    def __init__(self, fit: Fitted, named: Iterable[str], at: Mapping[str, Any] | None) -> None:
        if at is not None and not isinstance(at, Mapping):
            raise ValueError(f"at= must be a dict of values by column, not {at!r:.60}.")
        self.fit, self.values = fit, dict(fit.design.typical)
        # A group mean follows its groups only where they are a fixed factor too.
        self.design = fit.design.in_average_group([n for n, v in self.values.items() if len(v) > 1])
        self._whole = self.design
        self._terms = terms = _group_terms(fit.design)
        chosen = {self.find(name) for name in (*named, *(at or ()))}
        # Unless its column is set, a centred term stays at zero while the group's mean moves.
        moved = {terms[name].column for name in chosen & terms.keys()} - chosen
        self._set = {
            name: term
            for name, term in terms.items()
            if name in chosen or (not term.is_mean and term.column in moved)
        }
        for name, term in self._set.items():
            self.values[name] = pd.Index([term.state["overall"] * term.is_mean])
        for name, given in (at or {}).items():
            listed = list(given) if pd.api.types.is_list_like(given) else [given]
            if not listed:
                raise ValueError(f"at= has no value for {name!r}.")
            self.values[self.find(name)] = pd.Index(listed).unique()

    def of_role(self, role: str) -> "Columns":
        """The same values, for the rows of one formula."""
        columns = copy(self)
        columns.design = self.design.of_role(role)
        return columns

    def find(self, name: str) -> str:
        """The column behind a name, which may also be a term's, such as ``C(dose)``."""
        known = [*self.fit.design.typical, *self._terms]
        if name in known:
            return name
        spelt = {squeezed(term): term for term in self._terms}
        for variable in self.fit.design.variables.values():
            if len(used := list(variable.expression.columns.values())) == 1:
                spelt[squeezed(variable.expression.name)] = used[0]
        if (column := spelt.get(squeezed(str(name)))) not in known:
            raise ValueError(
                f"{name!r} is not among the fixed terms' columns: {examples(known, 12)}."
            )
        return column

    def code_of(self, name: str) -> str | None:
        """The code of the predictor that has this name, if there is one."""
        variables, name = self.fit.design.variables, squeezed(name)
        return next((c for c, v in variables.items() if squeezed(v.expression.name) == name), None)

    def used_by(self, codes: Iterable[str]) -> set[str]:
        """The columns on which some expressions depend."""
        used = {
            n for code in codes for n in self.design.variables[code].expression.columns.values()
        }
        return used | {name for name, term in self._set.items() if term.column in used}

    @property
    def pieces(self) -> list[tuple[set[str], slice]]:
        """For each term and for the offsets, their columns and their place in [X offset]."""
        fixed = self.design.fixed
        terms = [(fixed.terms[name][0], place) for name, place in fixed.term_columns.items()]
        places = [*terms, (self.design.offsets, slice(-1, None))]
        return [(self.used_by(codes), place) for codes, place in places]

    def is_factor(self, column: str) -> bool:
        """Whether a column has levels, or only two values."""
        return len(self.fit.design.typical.get(column, ())) > 1

    def settings(self, cells: pd.DataFrame) -> Settings:
        """The values at some positions among each column's. Other columns are at their first."""
        first = np.zeros(len(cells), int)
        return {
            name: options[cells[name].to_numpy() if name in cells else first]
            for name, options in self.values.items()
        }

    def rows(self, settings: Settings) -> Rows:
        """The expressions of all formulas' fixed parts, evaluated."""
        design, table = self._whole, dict(settings)
        for name, term in self._set.items():
            if term.is_mean:
                design = _with_mean(design, term, np.asarray(settings[name], float))
        for name, term in self._set.items():
            if not term.is_mean:
                mean = design.variables[term.code].states[-1]["overall"]
                table[term.column] = np.asarray(settings[name], float) + mean
        rows, complete = new_rows(design, Table(pd.DataFrame(table)), [], fixed=True)
        if not complete.all():
            raise ValueError("at= must not hold missing values.")
        return rows

    def term(self, name: str, settings: Settings) -> Floats:
        """The values of a term such as ``log(x)``."""
        return self.rows(settings).values[self.code_of(name) or ""][0]

    def matrix(self, settings: Settings) -> Floats:
        """[X offset], with a row for each setting."""
        rows, fixed = self.rows(settings), self.design.fixed
        return np.vstack([rows.build(fixed, slice(0, len(rows))), rows.offset(self.design)]).T

    def require_room(self, count: int) -> None:
        """Refuse a grid of more cells than there is memory for."""
        size = 24 * count * (len(self.design.fixed.names) + len(self.values))
        require_memory(size, f"A grid of {count:,} cells", "Ask for fewer factors.")

    def observed(self, column: str) -> Floats | None:
        """A numeric column in the fitted rows, if they have it."""
        variable = self.fit.design.variables.get(code := self.code_of(column) or "")
        if variable is None or variable.levels is not None or code not in self.fit.rows.values:
            return None
        return self.fit.rows.values[code][0]

    def positions(self, column: str) -> Ints:
        """Which of a factor's values each fitted row has, or -1 for none of them."""
        options, fitted = self.values[column], self.fit.rows.values
        numbers = self.observed(column)
        if numbers is not None and np.isin(numbers, self.fit.design.typical[column]).all():
            return options.get_indexer(numbers)
        grid = self.rows(self.settings(pd.DataFrame({column: range(len(options))}))).values
        if not (codes := [code for code in grid if self.used_by([code]) == {column}]):
            raise ValueError(
                f"The fit has not kept {column!r}, which it has only in a term with other columns. "
                "Compute that term as a column of the data."
            )
        # The rows are recognised by what the column's own terms make of them.
        wanted, seen = (np.vstack([values[code] for code in codes]) for values in (grid, fitted))
        distinct, which = np.unique(seen, axis=1, return_inverse=True)
        same = np.isclose(distinct[:, :, None], wanted[:, None], rtol=1e-12, atol=0).all(axis=0)
        return np.where(same.any(axis=1), same.argmax(axis=1), -1)[which.ravel()]


def _group_terms(design: Design) -> dict[str, _GroupTerm]:
    terms = {}
    for code, variable in design.variables.items():
        found, columns = _GROUP_TERM.fullmatch(code), variable.expression.columns
        ours = found and variable.states and "overall" in variable.states[-1]
        if found and ours and (column := columns.get(found[2])) in design.typical:
            term = _GroupTerm(code, found[1] == "mean", column, variable.states[-1])
            terms[variable.expression.name] = term
    return terms


def _with_mean(design: Design, term: _GroupTerm, means: Floats) -> Design:
    """The design in which each row's group has a given mean, in every term that uses it."""
    variables = {
        code: replace(
            variable,
            states=[
                s | {"overall": means} if term.shares_groups(s) else s for s in variable.states
            ],
        )
        for code, variable in design.variables.items()
    }
    return replace(design, variables=variables)
