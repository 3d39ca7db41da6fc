"""The values at which marginal means hold each column, chosen as emmeans does."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.formula import labels
from mlmshrink.formula.evaluate import MAKES_CATEGORIES
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.table import Column


def typical_values(
    formula: Formula,
    columns: Mapping[str, Column],
    factors: Mapping[Expression, tuple[Ints, pd.Index]],
) -> dict[str, pd.Index]:
    """For each column of the fixed part, a value for each level that it makes, or else its mean.

    ``factors`` has the codes and levels of the categorical expressions.
    """
    expressions = list(
        dict.fromkeys([*(e for term in formula.fixed for e in term), *formula.offsets])
    )
    covariates = {name for e in expressions if e not in factors for name in e.columns.values()}
    known: dict[str, pd.Index] = {}
    for expression in (e for e in expressions if e in factors and len(e.columns) == 1):
        ((alias, name),), (codes, levels) = expression.columns.items(), factors[expression]
        wrapped = MAKES_CATEGORIES.match(expression.code)
        if expression.column is not None or (wrapped and (wrapped[1] or "")[:-1] == alias):
            known[name] = levels
        elif columns[name].kind in ("number", "date") and (wrapped or name not in covariates):
            smallest = pd.Series(columns[name].values).groupby(codes).min()
            known.setdefault(name, pd.Index(smallest.array))
    names = dict.fromkeys(name for e in expressions for name in e.columns.values())
    return {name: known[name] if name in known else _summary(columns[name]) for name in names}


def _summary(column: Column) -> pd.Index:
    values = column.values
    if column.kind == "date":
        return pd.Index([pd.Series(values).sort_values().iloc[len(values) // 2]])
    if column.kind != "number":
        return labels.encode(values)[1]
    if len(set(values[:20].tolist())) <= 2:
        ends = np.unique([values.min(), values.max()])
        if np.isin(values, ends).all():
            return pd.Index(ends)
    return pd.Index(values.mean(keepdims=True))
