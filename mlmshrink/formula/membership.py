"""``mm(a, b, weights=[wa, wb])``: a grouping factor of which a row has several levels."""

import ast
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.rows.members import Members
from mlmshrink.formula import labels
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Table
from mlmshrink.limits import MAX_MAGNITUDE

_FORM = "mm(a, b) or mm(a, b, weights=[wa, wb])"


class Membership(NamedTuple):
    """The columns that name a row's levels, and for each a column of weights or a number."""

    name: str
    columns: list[str]
    weights: list[str | float] | None

    @classmethod
    def parse(cls, expression: Expression, table: Table) -> "Membership":
        """Read the call."""
        name, call = expression.name, expression.nodes[1]

        def column(node: ast.expr) -> str:
            if not isinstance(node, ast.Name):
                raise ValueError(f"{name} takes the names of columns, as in {_FORM}.")
            found = expression.columns.get(node.id, node.id)
            if found not in table:
                raise ValueError(f"{name}: {unknown_column(found, table.names)}")
            return found

        def weight(node: ast.expr) -> str | float:
            if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
                return float(node.value)
            return column(node)

        if (
            not isinstance(call, ast.Call)
            or len(call.args) < 2
            or [keyword.arg for keyword in call.keywords] not in ([], ["weights"])
        ):
            raise ValueError(f"{name} must have two or more columns, in the form {_FORM}.")
        if not call.keywords:
            return cls(name, list(map(column, call.args)), None)
        listed = call.keywords[0].value
        if not isinstance(listed, ast.List | ast.Tuple) or len(listed.elts) != len(call.args):
            raise ValueError(f"{name} needs a list with one weight for each of its columns.")
        return cls(name, list(map(column, call.args)), list(map(weight, listed.elts)))

    @property
    def all_columns(self) -> list[str]:
        """Those of the levels and of the weights."""
        return [*self.columns, *(w for w in self.weights or () if isinstance(w, str))]

    def _present(self, table: Table) -> Flags:
        for name in self.all_columns:
            if name not in table:
                raise ValueError(f"{self.name}: {unknown_column(name, table.names)}")
        return ~np.array([table.column(name).missing for name in self.columns])

    def shares(self, table: Table) -> Floats:
        """Memberships × rows, with zero where one is missing and NaN where only its weight is."""
        present = self._present(table)
        if self.weights is None:
            return present / np.maximum(present.sum(axis=0), 1)
        given = np.empty(present.shape)
        for out, weight in zip(given, self.weights, strict=True):
            if isinstance(weight, str) and table.column(weight).kind not in ("number", "boolean"):
                raise ValueError(f"The weights {weight!r} of {self.name} must be numbers.")
            out[:] = table.numbers([weight])[:, 0] if isinstance(weight, str) else weight
        given[~present] = 0
        if (wrong := ((given < 0) | (given > MAX_MAGNITUDE)).any(axis=1)).any():
            raise ValueError(
                f"The weights {self.weights[wrong.argmax()]!r} of {self.name} have negative or "
                "infinite values. Make them finite and positive, or zero for no membership."
            )
        return given

    def gaps(self, table: Table) -> Floats:
        """NaN for a row that has no membership or lacks a weight, and so is not fitted."""
        return np.where(self._present(table).any(axis=0), self.shares(table).sum(axis=0), np.nan)

    def read(
        self, table: Table, rows: Ints | Flags, known: pd.Index | None = None
    ) -> tuple[Members, pd.Index]:
        """The members of some rows, among the ``known`` levels or those that the rows have."""
        shares = self.shares(table)[:, rows]
        used, numbers, parts = shares > 0, np.arange(len(table))[rows], []
        for name, chosen in zip(self.columns, used, strict=True):
            if chosen.any():
                parts.append((name, *table.column(name).take(numbers[chosen]).encode()))
        found = labels.union(self.name, {name: levels for name, _, levels in parts})
        places: Ints = np.arange(len(found))
        if known is not None and len(found):
            places = labels.look_up(found, known)
            labels.refuse_other_type(self.name, found[places < 0], known)
            places = np.where(places < 0, -1 - np.arange(len(found)), places)
        codes = np.zeros(shares.shape, int)
        if parts:
            codes[used] = np.concatenate([places[found.get_indexer(own)][c] for _, c, own in parts])
        if known is not None:
            # As with any factor, a row whose levels are not known counts as one of a new level.
            lost = np.isnan(self.gaps(table)[rows])
            codes[:, lost], shares[:, lost] = -1 - len(found) - np.arange(lost.sum()), 0
            shares[0, lost] = 1
        return Members.of(self.name, codes, shares), found.rename(self.name)
