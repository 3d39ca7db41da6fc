"""The derivative of the rows of X in one column, through any transform."""

from contextlib import suppress

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.fitting.prepared import Basis
from mlmshrink.formula.spelling import squeezed
from mlmshrink.inference.marginal.columns import Columns, Settings

# A step is to move X's columns by this share of their sizes: enough to outweigh rounding, and too
# little to reach a bend. So it suits the terms, whatever the predictor's units and origin.
_LEAST_CHANGE, _MOST_CHANGE = 1e-7, 1e-5
# The first step is no round number, which a periodic term might take for no step.
_FIRST_STEP, _FACTOR, _TRIES = 1e-6 * np.sqrt(2), 30, 20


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


def derivative(columns: Columns, name: str, settings: Settings, basis: Basis) -> Floats:
    """That of [X offset] in a column, or in a term such as ``log(x)``."""
    column, centre = columns.find(name), columns.matrix(settings)
    x = np.asarray(settings[column], float)
    # An aliased column follows from the others.
    sizes = np.full(centre.shape[1], np.inf)
    sizes[basis.kept], sizes[-1] = basis.sizes(), 1
    sizes = np.maximum(sizes, np.abs(centre))
    steps, slopes = _FIRST_STEP * np.maximum(np.abs(x), 1), np.full_like(centre, np.nan)
    for _ in range(_TRIES):
        low, high, run = _ends(columns, name, settings, steps)
        change = (np.maximum(np.abs(low - centre), np.abs(high - centre)) / sizes).max(axis=1)
        short = (change <= _MOST_CHANGE) & (run != 0)
        slopes[short] = (high - low)[short] / run[short, None]
        settled = short & (change >= _LEAST_CHANGE)
        if settled.all():
            break
        steps *= np.where(settled, 1, np.where(short, _FACTOR, 1 / _FACTOR))
    # Over a far shorter step, a vertical tangent such as that of sqrt(x) at 0 is far steeper.
    low, high, run = _ends(columns, name, settings, steps / _FACTOR)
    found, expected = (
        (np.abs(rise) / sizes).max(axis=1) for rise in (high - low, slopes * run[:, None])
    )
    vertical = settled & (found > 3 * expected + _LEAST_CHANGE / _FACTOR)
    if (none := np.isnan(slopes).any(axis=1) | vertical).any():
        raise ValueError(
            f"There is no slope in {name!r} at {column} = {x[none][0]:g}, where a term jumps or is "
            f"vertical, or {name!r} is flat. Choose another place: at={{{column!r}: ...}}."
        )
    return slopes


def _ends(
    columns: Columns, name: str, settings: Settings, steps: Floats
) -> tuple[Floats, Floats, Floats]:
    """[X offset] a step to each side, and the run. No step goes where a transform has ended."""
    column, ends = columns.find(name), []
    x = np.asarray(settings[column], float)
    for moved in (x - steps, x + steps):
        for value in () if _has_rows(columns, settings | {column: moved}) else np.unique(moved):
            if not _has_rows(columns, settings | {column: np.full(len(x), value)}):
                moved[moved == value] = x[moved == value]
        ends.append(settings | {column: pd.Index(moved)})
    if squeezed(name) == squeezed(column):
        low, high = (end[column].to_numpy() for end in ends)
    else:
        low, high = (columns.term(name, end) for end in ends)
    return columns.matrix(ends[0]), columns.matrix(ends[1]), high - low


def _has_rows(columns: Columns, settings: Settings) -> bool:
    with suppress(ValueError):
        columns.rows(settings)
        return True
    return False
