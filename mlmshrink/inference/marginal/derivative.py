"""The derivative of the rows of X in one column, through any transform."""

from contextlib import suppress

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.formula.spelling import squeezed
from mlmshrink.inference.marginal.columns import Columns, Settings

# Steps shrink until two agree, so that neither the column's units nor its range need be known.
_STEPS, _AGREED = 10.0 ** -np.arange(2, 16), 1e-8


def require_slope(columns: Columns, name: str) -> None:
    """Refuse a name that is not that of a numeric column, or of one number made from it."""
    column, variables = columns.find(name), columns.design.variables
    codes = [*columns.design.predictors, *columns.design.offsets]
    using = [code for code in codes if column in columns.used_by([code])]
    named = variables.get(columns.code_of(name) or "")
    if (
        columns.values[column].dtype.kind not in "fiu"
        or all(variables[code].levels is not None for code in using)
        or (named is not None and named.levels is not None)
    ):
        raise ValueError(
            f"{name!r} is not a numeric predictor, so it has no slope. To compare its levels, use "
            "contrast(). For a slope in dates, put the number of days in a column."
        )
    if named is not None and named.width > 1:
        raise ValueError(f"{name!r} has several columns. Ask for the slope in {column!r}.")


def derivative(columns: Columns, name: str, settings: Settings) -> Floats:
    """That of [X offset] in a column, or in a term such as ``log(x)``."""
    column = columns.find(name)
    x = np.asarray(settings[column], float)
    typical = np.abs(columns.fit.design.typical.get(column, [0])).max()
    size = max(np.abs(x).max(), typical, 1)
    best, previous = np.zeros_like(columns.matrix(settings)), None
    errors = np.full(len(x), np.inf)
    for step in size * _STEPS:
        slopes = _differences(columns, name, settings, step)
        if previous is not None:
            largest = np.maximum(np.abs(slopes), np.abs(previous)).max(axis=1)
            change = np.abs(slopes - previous).max(axis=1) / np.maximum(largest, 1e-300)
            # Once steps have nearly agreed, a larger change is rounding error.
            better = (change < errors) & (errors > _AGREED)
            best[better], errors[better] = slopes[better], change[better]
            errors[(errors < _AGREED**0.5) & ~better] = 0
        if (errors <= _AGREED).all():
            break
        previous = slopes
    return best


def _differences(columns: Columns, name: str, settings: Settings, step: float) -> Floats:
    """Central ones, or one-sided where a transform ends, as a spline does. NaN if neither fits."""
    column, ends = columns.find(name), []
    x = np.asarray(settings[column], float)
    for moved in (x - step, x + step):
        for value in () if _has_rows(columns, settings | {column: moved}) else np.unique(moved):
            if not _has_rows(columns, settings | {column: np.full(len(x), value)}):
                moved[moved == value] = x[moved == value]
        ends.append(settings | {column: pd.Index(moved)})
    if squeezed(name) == squeezed(column):
        low, high = (end[column].to_numpy() for end in ends)
    else:
        low, high = (columns.term(name, end) for end in ends)
    run = np.where(high == low, np.nan, high - low)
    return (columns.matrix(ends[1]) - columns.matrix(ends[0])) / run[:, None]


def _has_rows(columns: Columns, settings: Settings) -> bool:
    with suppress(ValueError):
        columns.rows(settings)
        return True
    return False
