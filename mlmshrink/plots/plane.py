"""The shrinkage of two coefficients at once, as arrows in their plane."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.plots import style
from mlmshrink.plots.moves import draw_moves, in_view, name_movers

_FEW_CENTRES = 4


def draw_plane(axes: Any, x: pd.DataFrame, y: pd.DataFrame, covariance: Floats | None) -> None:
    """Draw two terms' shrinkage tables, with the contours of their fitted distribution."""
    exact, shrunk, pooled = (np.array([x[c], y[c]]) for c in ("unpooled", "shrunk", "pooled"))
    (own_x, x_limits), (own_y, y_limits) = in_view(x), in_view(y)
    edge = np.array([own_x, own_y])
    cut = np.abs(edge - exact) > 0
    wild = cut.any(axis=0)
    # A wild estimate slides along its arrow, so that the arrow keeps its direction.
    kept = np.divide(edge - shrunk, exact - shrunk, out=np.ones_like(edge), where=cut).min(axis=0)
    unpooled = np.where(wild, shrunk + kept * (exact - shrunk), exact)

    draw_moves(axes, unpooled, shrunk, wild, x["n"].to_numpy())
    # Group-level predictors give groups different centres.
    scales = np.abs(pooled).max(axis=1, keepdims=True) + 1e-300
    centres = pooled[:, np.unique((pooled / scales).round(7), axis=1, return_index=True)[1]]
    few = centres.shape[1] <= _FEW_CENTRES
    cross = {"markersize": 11 if few else 4, "markeredgewidth": 1.6 if few else 0.7}
    cross |= {"rasterized": centres.shape[1] > style.MOST_VECTORS, "zorder": 4 if few else 2.5}
    axes.plot(*centres, "+", label="pooled", color=style.POOLED, **cross)
    if few and covariance is not None and covariance.any():
        label = "fitted 50% and 90% regions"
        contours = (centres[:, :, None] + _contours(covariance)[:, None]).reshape(2, -1)
        axes.plot(*contours, color="0.45", linewidth=1, linestyle=":", label=label)
    axes.set(xlim=x_limits, ylim=y_limits)
    name_movers(axes, unpooled, shrunk, x.index)


def _contours(covariance: Floats) -> Floats:
    """Two ellipses of a normal distribution, with a gap between them. Each may be flat."""
    sd = np.sqrt(covariance.diagonal())
    phase = np.arccos(np.clip(covariance[0, 1] / sd.prod(), -1, 1)) if sd.all() else 0
    angles = np.append(np.linspace(0, 2 * np.pi, 121), np.nan)
    unit = sd[:, None] * np.cos([angles, angles + phase])
    return np.hstack([np.sqrt(-2 * np.log(1 - share)) * unit for share in (0.5, 0.9)])
