"""The plot of a profile."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.plots.figure import figure


def plot_profile(points: pd.DataFrame, intervals: pd.DataFrame, alpha: float, fig: Any) -> Any:
    """A panel for each parameter: |ζ|, the level that it must reach, and the interval."""
    across = min(len(intervals), max(3, math.isqrt(len(intervals))))
    down, level = math.ceil(len(intervals) / across), special.ndtri(1 - alpha / 2)
    fig = figure(fig, (3 * across, 2.3 * down))
    for number, (name, lower, upper) in enumerate(intervals.itertuples()):
        axes, own = fig.add_subplot(down, across, number + 1), points[points["parameter"] == name]
        own = own[np.isfinite(own["value"])]
        axes.axvspan(
            max(lower, own["value"].min()),
            min(upper, own["value"].max()),
            color="C0",
            alpha=0.12,
            linewidth=0,
        )
        axes.axhline(level, color="0.5", linestyle="--", linewidth=0.8)
        axes.plot(own["value"], own["zeta"].abs(), color="C0")
        axes.set_xlabel(name, parse_math=False, usetex=False)
        axes.set_ylim(0, 1.4 * level)
        axes.locator_params(nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
        if number % across == 0:
            axes.set_ylabel("|ζ|")
    return fig
