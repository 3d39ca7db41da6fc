"""The values at which marginal means hold each column, chosen as emmeans does."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mlmshrink.formula import labels
from mlmshrink.formula.evaluate import MAKES_CATEGORIES
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.table import Column


def typical_values(
    formula: Formula, columns: Mapping[str, Column], levels: Mapping[Expression, pd.Index]
) -> dict[str, pd.Index]:
    """For each column of the fixed part, its levels if it is a factor or has two, else its mean."""
    expressions = [*(e for term in formula.fixed for e in term), *formula.offsets]
    known = {}
    for expression in expressions:
        wrapped = MAKES_CATEGORIES.match(expression.code)
        alias = wrapped[1][:-1] if wrapped and wrapped[1] else expression.code
        if expression in levels and alias in expression.columns:
            known[expression.columns[alias]] = levels[expression]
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
