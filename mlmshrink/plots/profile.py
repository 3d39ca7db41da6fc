"""The plot of a profile."""

import math
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.confidence import normal_quantile
from mlmshrink.plots.figure import figure
from mlmshrink.plots.style import SHRUNK, dress


def plot_profile(points: pd.DataFrame, intervals: pd.DataFrame, alpha: float, fig: Any) -> Any:
    """A panel for each parameter: |ζ|, the level that it must reach, and the interval."""
    across = min(len(intervals), max(3, math.isqrt(len(intervals))))
    down, level = math.ceil(len(intervals) / across), normal_quantile(alpha)
    fig = figure(fig, (3 * across, 2.3 * down))
    for number, (name, lower, upper) in enumerate(intervals.itertuples()):
        axes, curve = fig.add_subplot(down, across, number + 1), points[points["parameter"] == name]
        curve = curve[np.isfinite(curve["value"])]
        axes.axvspan(
            max(lower, curve["value"].min()),
            min(upper, curve["value"].max()),
            color=SHRUNK,
            alpha=0.12,
            linewidth=0,
        )
        axes.axhline(level, color="0.5", linestyle="--", linewidth=0.8)
        axes.plot(curve["value"], curve["zeta"].abs(), color=SHRUNK)
        axes.set_ylim(0, 1.4 * level)
        axes.locator_params(nbins=5)
        dress(axes, name, "" if number % across else "|ζ|")
    return fig
