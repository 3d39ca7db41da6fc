"""Trace and pair plots of draws that are indexed by chain and draw."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.plots.figure import figure
from mlmshrink.plots.style import LITERAL, SHRUNK

_MOST_POINTS, _BINS = 4000, 40


def _limits(values: pd.Series) -> tuple[float, float]:
    """A variance's far tail would squeeze the rest into a corner."""
    lower, upper = values.quantile([0.001, 0.999])
    return lower - 0.03 * (upper - lower), upper + 0.03 * (upper - lower)


def plot_trace(draws: pd.DataFrame, fig: Any) -> Any:
    """A row for each parameter, with a line for each chain."""
    fig = figure(fig, (8.5, 0.3 + 1.35 * draws.shape[1]))
    grid = fig.subplots(draws.shape[1], 2, squeeze=False, width_ratios=[1, 2.2])
    for (shape, path), (name, values) in zip(grid, draws.items(), strict=True):
        edges = np.linspace(*_limits(values), _BINS + 1)
        for _, chain in values.groupby(level="chain"):
            shape.stairs(np.histogram(chain, edges)[0], edges, linewidth=0.9)
            path.plot(chain.to_numpy(), linewidth=0.4, alpha=0.7, rasterized=True)
        shape.set_title(name, loc="left", fontsize="medium", **LITERAL)
        shape.set_yticks([])
        shape.spines[["top", "right", "left"]].set_visible(False)
        path.spines[["top", "right"]].set_visible(False)
        path.margins(x=0)
    grid[-1, 1].set_xlabel("Draw")
    return fig


def plot_pairs(draws: pd.DataFrame, fig: Any) -> Any:
    """Histograms on the diagonal, and a scatter of each pair below it."""
    count, some = draws.shape[1], draws.iloc[:: -(-len(draws) // _MOST_POINTS)]
    fig = figure(fig, (1.5 + 1.5 * count,) * 2)
    grid, limits = fig.add_gridspec(count, count), [_limits(column) for _, column in draws.items()]
    for i, j in zip(*np.tril_indices(count), strict=True):
        axes = fig.add_subplot(grid[i, j], xlim=limits[j])
        if i == j:
            axes.hist(draws.iloc[:, j], _BINS, range=limits[j], color=SHRUNK, histtype="stepfilled")
            axes.set_yticks([])
        else:
            points = some.iloc[:, j], some.iloc[:, i]
            axes.scatter(*points, s=3, alpha=0.2, color=SHRUNK, linewidths=0, rasterized=True)
            axes.set_ylim(limits[i])
        axes.spines[["top", "right", *["left"] * int(i == j)]].set_visible(False)
        axes.locator_params(axis="x", nbins=3)
        axes.tick_params(labelbottom=i == count - 1, labelleft=j == 0, labelsize="small")
        # A long name breaks at its bar.
        across, down = (str(draws.columns[n]).replace("|", "\n| ") for n in (j, i))
        axes.set_xlabel(across if i == count - 1 else "", fontsize="small", **LITERAL)
        axes.set_ylabel(down if j == 0 < i else "", fontsize="small", **LITERAL)
    return fig
