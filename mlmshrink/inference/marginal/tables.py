"""The tests and intervals of a grid's means or slopes."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.mean_scale import interval_link
from mlmshrink.effects.response_scale import back_transformed
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference import wald
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.marginal.grid import Grid
from mlmshrink.inference.marginal.scales import Linearised, linear, on_mean_scale, through_link
from mlmshrink.notices import examples, warn


def as_index(grid: Grid, labels: pd.DataFrame) -> pd.Index:
    """An index with a level for each column, within an ordinal response's categories."""
    if grid.mean and (categories := grid.scale.categories) is not None:
        labels = categories.to_frame(index=False).merge(labels, how="cross")
    return pd.Index(labels.iloc[:, 0]) if labels.shape[1] == 1 else pd.MultiIndex.from_frame(labels)


def tested(
    fit: Fitted, found: Linearised, index: pd.Index, denominator: Denominator, alpha: float
) -> tuple[pd.DataFrame, Floats]:
    """The columns of ``coef_table``, and F with the estimates' covariance FF'.

    What cannot be estimated is NaN, with a warning.
    """
    estimate, (spread, df) = found.estimates(fit), found.errors(fit, denominator)
    se = np.linalg.norm(spread, axis=1)
    se = np.where((se > 0) & np.isfinite(estimate), se, np.nan)
    table = wald.t_table(estimate, se, df, alpha, index)
    if fit.aliased and (unknown := np.isnan(estimate)).any():
        table.iloc[unknown] = np.nan
        table.attrs["reason"] = (
            f"{examples(index[unknown].tolist())} cannot be estimated, because of empty cells or "
            f"aliased columns: {examples(fit.aliased)}{', or separation' * bool(fit.separated)}."
        )
        warn(table.attrs["reason"])
    return table, spread


def of_cells(grid: Grid, denominator: Denominator, alpha: float) -> pd.DataFrame:
    """A row for each cell's mean or slope.

    A mean on the response's scale keeps the test and the interval that it has on the link's.
    """
    fit, labels = grid.fit, grid.labels(grid.cells)
    labels = labels if labels.shape[1] else pd.DataFrame({"slope": [grid.slope]})
    index, mean = as_index(grid, labels), grid.mean
    if mean and grid.slope is None:
        link = interval_link(fit, grid.which)
        table, _ = tested(fit, through_link(grid, link), index, denominator, alpha)
        return back_transformed(table.assign(null=0.0), link, "estimate", ["null"])
    table, _ = tested(fit, (on_mean_scale if mean else linear)(grid), index, denominator, alpha)
    return table.assign(null=0.0) if mean else table
