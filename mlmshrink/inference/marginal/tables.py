"""The tests and intervals of a grid's means or slopes."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.mean_scale import to_mean
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference import wald
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.marginal.grid import Grid
from mlmshrink.notices import examples, warn

# The step along a slope, as a share of the linear predictor's size.
_STEP = 1e-5


class Linearised(NamedTuple):
    """Some functions of β, and their gradients as rows of [X offset].

    Attributes
    ----------
    values
        None for the rows times β, plus the offset. A gradient is NaN where a value has no error.
    """

    rows: Floats
    values: Floats | None = None


def linearised(grid: Grid, *, mean: bool) -> Linearised:
    """A grid's means or slopes, on the link's scale or on the response's."""
    if not mean:
        return Linearised(grid.rows if grid.slope is None else grid.slope_rows)
    eta = _estimates(grid.fit, grid.rows)
    values, slope = to_mean(grid.fit, eta)
    slope = np.where(np.isfinite(eta), slope, np.nan)
    if grid.slope is None:
        return Linearised(slope[:, None] * grid.rows, values)
    along = _estimates(grid.fit, grid.slope_rows)
    along, eta = (np.where(np.isfinite(v), v, np.nan) for v in (along, eta))
    step = _STEP * np.maximum(np.abs(eta), 1)
    bend = (to_mean(grid.fit, eta + step)[1] - to_mean(grid.fit, eta - step)[1]) / (2 * step)
    rows = slope[:, None] * grid.slope_rows + (bend * along)[:, None] * grid.rows
    return Linearised(rows, slope * along)


def _estimates(fit: Fitted, rows: Floats) -> Floats:
    estimates = fit.solution.estimate(rows[:, fit.problem.kept]) + rows[:, -1]
    return np.where(fit.problem.estimable(rows[:, :-1]), estimates, np.nan)


def as_index(labels: pd.DataFrame) -> pd.Index:
    """An index with a level for each column."""
    return pd.Index(labels.iloc[:, 0]) if labels.shape[1] == 1 else pd.MultiIndex.from_frame(labels)


def tested(
    fit: Fitted, found: Linearised, index: pd.Index, denominator: Denominator, alpha: float
) -> pd.DataFrame:
    """The columns of ``coef_table``, with NaN and a warning for what cannot be estimated."""
    contrasts = found.rows[:, fit.problem.kept]
    estimate = _estimates(fit, found.rows) if found.values is None else found.values
    se = np.linalg.norm(contrasts @ denominator.cov_root.T, axis=1)
    se = np.where((se > 0) & np.isfinite(estimate), se, np.nan)
    table = wald.t_table(estimate, se, denominator.df(contrasts), alpha, index)
    if (unknown := np.isnan(estimate) & ~fit.problem.estimable(found.rows[:, :-1])).any() and (
        fit.aliased
    ):
        table.iloc[unknown] = np.nan
        table.attrs["reason"] = (
            f"{examples(index[unknown].tolist())} cannot be estimated, because of empty cells or "
            f"aliased columns: {examples(fit.aliased)}."
        )
        warn(table.attrs["reason"])
    return table


def of_cells(grid: Grid, denominator: Denominator, alpha: float, *, mean: bool) -> pd.DataFrame:
    """A row for each cell's mean or slope.

    A mean on the response's scale keeps the test and the interval that it has on the link's.
    """
    fit, labels = grid.fit, grid.labels(grid.cells)
    index = as_index(labels) if labels.shape[1] else pd.Index([grid.slope], name="slope")
    found = linearised(grid, mean=mean and grid.slope is not None)
    table = tested(fit, found, index, denominator, alpha)
    if not mean or grid.slope is not None:
        return table.assign(null=0.0) if mean else table
    ends = table[["estimate", "lower", "upper"]].assign(null=0.0)
    means, slopes = to_mean(fit, ends.to_numpy())
    return table.assign(se=table["se"] * slopes[:, 0], **dict(zip(ends, means.T, strict=True)))
