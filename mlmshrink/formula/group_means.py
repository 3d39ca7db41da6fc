"""The formula functions ``group_mean`` and ``group_center``."""

import ast
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from mlmshrink.arrays import Floats, Ints
from mlmshrink.formula import labels
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.plain import from_plain, to_plain
from mlmshrink.formula.table import Column, plain_array
from mlmshrink.notices import examples


class GroupMean:
    """The mean of x in each row's level, as a stateful transform of patsy's.

    A level that the fit did not see gets the mean of its new rows. With None for the levels,
    every row gets the mean of all fitted rows. If it ``forgets``, all levels count as new.
    """

    refuses_unseen = forgets = False

    def memorize_chunk(self, x: Any, g: Any, *more: Any) -> None:
        """Add up x by level, in some rows."""
        vars(self).setdefault("chunks", []).append(level_totals(x, g, *more))

    def memorize_finish(self) -> None:
        """Keep each level's mean over all chunks of rows."""
        self.learn(added_totals(vars(self).pop("chunks")))

    def learn(self, totals: pd.DataFrame) -> None:
        """Keep the means, given each level's ``sum`` and ``count``."""
        self.group_levels = to_plain(totals.index)
        self.means = np.array(totals["sum"] / totals["count"])
        self.overall = float(totals["sum"].sum() / totals["count"].sum())

    def transform(self, x: Any, g: Any, *more: Any) -> Floats:
        """The mean of x in each row's level."""
        if any(part is None for part in (g, *more)):
            return np.full(len(x), self.overall)
        (codes, levels), known = _encoded(g, *more), from_plain(self.group_levels)
        new_means = np.bincount(codes, _numbers(x)) / np.bincount(codes)
        if self.forgets:
            return np.asarray(new_means[codes])
        for part in range(levels.nlevels):
            new, old = levels.get_level_values(part), known.get_level_values(part).unique()
            if len(unseen := new[old.get_indexer(new) < 0]):
                labels.refuse_other_type("the groups", unseen, old)
        places = known.get_indexer(levels)
        if self.refuses_unseen and (places < 0).any():
            raise ValueError(
                f"the fit did not see {examples(levels[places < 0].tolist())}, whose rows may lie "
                "in several partitions. Predict the rows of new levels from a table in memory."
            )
        return np.asarray(np.where(places < 0, new_means, self.means[places])[codes])


class GroupCenter(GroupMean):
    """x less its `GroupMean`."""

    def transform(self, x: Any, g: Any, *more: Any) -> Floats:
        """Each row's x less the mean in its level."""
        return _numbers(x) - super().transform(x, g, *more)


GROUP_MEANS = {
    "group_mean": patsy.stateful_transform(GroupMean),
    "group_center": patsy.stateful_transform(GroupCenter),
}


def level_totals(x: Any, g: Any, *more: Any) -> pd.DataFrame | None:
    """The ``sum`` of x and the ``count`` of rows in each level, or None without rows."""
    if not len(x):
        return None
    codes, levels = _encoded(g, *more)
    totals = {"sum": np.bincount(codes, _numbers(x)), "count": np.bincount(codes)}
    return pd.DataFrame(totals, levels)


def added_totals(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The `level_totals` of several sets of rows together."""
    whole = pd.concat(parts)
    codes, levels = whole.index.factorize()
    return pd.DataFrame({name: np.bincount(codes, whole[name]) for name in whole}, levels)


def _numbers(x: Any) -> Floats:
    if np.ndim(x) != 1 or (column := _column(x)).kind not in ("number", "boolean"):
        raise ValueError("a group's mean takes one numeric column, and then the groups")
    return np.asarray(column.values, dtype=float)


def _column(values: Any) -> Column:
    return Column.of(plain_array(pd.Series(values)))


def _encoded(*groups: Any) -> tuple[Ints, pd.Index]:
    if any(np.ndim(g) != 1 or pd.isna(g).any() for g in groups):
        raise ValueError("the groups must be a column, named without quotes and with no gaps")
    return labels.combinations([labels.encode(_column(g).values) for g in groups])


def in_average_group(
    expression: Expression, variables: Container[str], known: Container[str] = ()
) -> Expression:
    """The expression with None for those groups of its group means that are not ``known`` columns.

    Every other part of its code keeps its place, by which its summaries are remembered.
    A function of the same name among the caller's ``variables`` is left alone.
    """
    if "group_" not in expression.code:
        return expression
    code, columns = bytearray(expression.code.encode()), expression.columns
    ours = [name for name in GROUP_MEANS if name not in variables]
    for call in ast.walk(ast.parse(expression.code, mode="eval")):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ours:
            for g in [*call.args[1:], *(k.value for k in call.keywords if k.arg == "g")]:
                place = slice(g.col_offset, g.end_col_offset)
                if any(a.encode() in code[place] and columns[a] not in known for a in columns):
                    code[place] = b"None".ljust(len(code[place]))
    left = {alias: name for alias, name in columns.items() if alias.encode() in code}
    return replace(expression, code=code.decode(), columns=left)


def refusing_unseen(states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The states of an expression's transforms, for rows that may be only part of a new level."""
    return [s | {"refuses_unseen": True} if "group_levels" in s else s for s in states]
