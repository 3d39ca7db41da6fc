"""The values at which marginal means hold each column, chosen as emmeans does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.formula import labels
from mlmshrink.formula.evaluate import MAKES_CATEGORIES
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.table import Column

Factors = Mapping[Expression, tuple[Ints, pd.Index]]


class Typical(NamedTuple):
    """What some rows say of a column, in a form that merges with what others say.

    Attributes
    ----------
    rule, value
        "levels": none, since they are the expression's. "smallest": by level, the column's
        smallest value. "labels": its distinct ones. "dates": their counts. "numbers": their count,
        their mean, and the distinct ones unless there are over two.
    """

    rule: str
    value: Any
    expression: Expression | None = None


def partial_typical(
    formula: Formula, columns: Mapping[str, Column], factors: Factors
) -> dict[str, Typical]:
    """For each column of the fixed part. ``factors`` has the categorical expressions."""
    expressions = list(
        dict.fromkeys([*(e for term in formula.fixed for e in term), *formula.offsets])
    )
    covariates = {name for e in expressions if e not in factors for name in e.columns.values()}
    known: dict[str, Typical] = {}
    for expression in (e for e in expressions if e in factors and len(e.columns) == 1):
        ((alias, name),), (codes, levels) = expression.columns.items(), factors[expression]
        wrapped = MAKES_CATEGORIES.match(expression.code)
        if expression.column is not None or (wrapped and (wrapped[1] or "")[:-1] == alias):
            known[name] = Typical("levels", None, expression)
        elif columns[name].kind in ("number", "date") and (wrapped or name not in covariates):
            smallest = pd.Series(columns[name].values).groupby(codes).min().set_axis(levels)
            known.setdefault(name, Typical("smallest", smallest, expression))
    names = dict.fromkeys(name for e in expressions for name in e.columns.values())
    return {name: known[name] if name in known else _summary(columns[name]) for name in names}


def _summary(column: Column) -> Typical:
    values = column.values
    if column.kind == "date":
        return Typical("dates", pd.Series(values).value_counts())
    if column.kind != "number":
        return Typical("labels", labels.encode(values)[1])
    ends = None
    if len(set(values[:20].tolist())) <= 2:
        ends = np.unique([values.min(), values.max()])
        ends = ends if np.isin(values, ends).all() else None
    return Typical("numbers", (len(values), values.mean(), ends))


def merged_typical(parts: Sequence[Typical]) -> Typical:
    """What the rows of all parts say."""
    rule, values = parts[0].rule, [part.value for part in parts]
    if rule in ("smallest", "dates"):
        by_label = pd.concat(values).groupby(level=0, sort=False)
        return parts[0]._replace(value=by_label.sum() if rule == "dates" else by_label.min())
    if rule == "labels":
        return Typical(rule, values[0].append(values[1:]).unique().sort_values())
    if rule == "numbers":
        counts, means, each = zip(*values, strict=True)
        ends = None if any(own is None for own in each) else np.unique(np.concatenate(each))
        ends = None if ends is None or len(ends) > 2 else ends
        return Typical(rule, (sum(counts), np.average(means, weights=counts), ends))
    return parts[0]


def finished_typical(typical: Typical, levels: Mapping[Expression, pd.Index]) -> pd.Index:
    """A value for each level that the column makes, or else its mean or its median date."""
    rule, value, expression = typical
    if expression is not None:
        return (
            levels[expression]
            if rule == "levels"
            else pd.Index(value.array[value.index.get_indexer(levels[expression])])
        )
    if rule == "dates":
        counts = value.sort_index()
        return pd.Index([(counts.cumsum() > counts.sum() // 2).idxmax()])
    if rule == "numbers":
        return pd.Index(np.array([value[1]]) if value[2] is None else value[2])
    return value
