"""The plots that check a fit's assumptions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.plots import style
from mlmshrink.plots.figure import panels

_MOST_POINTS = 5000
_QUANTILES, _TAIL = 250, 40


def plot_diagnostics(
    fitted: Floats,
    residuals: Floats,
    labels: tuple[str, str],
    effects: Mapping[str, Floats],
    ax: Any = None,
    fig: Any = None,
) -> Any:
    """Residuals against fitted values, then normal Q-Q plots of them and of each set of effects.

    ``labels`` name the fitted values and the residuals. Residuals and effects are standardised,
    with NaN where that is impossible.
    """
    samples = [("Residuals", labels[1], residuals)]
    samples += [(title, "Standardised effect", values) for title, values in effects.items()]
    fig, grid = panels(1 + len(samples), (3.0, 2.6), ax, fig)
    known = np.isfinite(residuals + fitted)
    _draw_residuals(grid[0], fitted[known], residuals[known])
    style.dress(grid[0], *labels, "Residuals against fitted")
    for axes, (title, label, values) in zip(grid[1:], samples, strict=False):
        _draw_quantiles(axes, np.sort(values[np.isfinite(values)]))
        style.dress(axes, "Normal quantile", label, title)
    style.legend(grid, in_panel=ax is not None)
    return fig


def _draw_residuals(axes: Any, fitted: Floats, residuals: Floats) -> None:
    axes.axhline(0, label="expected", **style.POOLED_LINE)
    axes.locator_params(axis="x", nbins=5)
    if len(fitted) <= _MOST_POINTS:
        size, alpha = (4, 0.7) if len(fitted) < 300 else (2.8, 0.4)
        look = {"markeredgewidth": 0, "rasterized": len(fitted) > style.MOST_VECTORS, "zorder": 1}
        axes.plot(fitted, residuals, "o", color=style.SHRUNK, markersize=size, alpha=alpha, **look)
    else:
        from matplotlib.colors import LinearSegmentedColormap

        # The palest shade must show a single outlier.
        shades = LinearSegmentedColormap.from_list("", ["#BFD7EC", "#3F86C0"])
        cells = {"gridsize": 55, "bins": "log", "mincnt": 1, "linewidths": 0.3}
        axes.hexbin(fitted, residuals, cmap=shades, rasterized=True, **cells)
    if (bins := min(int(len(fitted) ** 0.5 / 2), 25)) >= 3:
        centre, mean, sd = _binned(fitted, residuals, bins)
        axes.plot(centre, mean, color=style.OWN, linewidth=1.6, label="local mean ± sd")
        axes.plot(centre, np.c_[mean - sd, mean + sd], color=style.OWN, linewidth=0.9)


def _binned(x: Floats, y: Floats, count: int) -> tuple[Floats, Floats, Floats]:
    """The mean of x, and the mean and sd of y, in bins that reach the tails and split no ties."""
    end = special.ndtri(min(1 / count, 300 / len(x)))
    edges = np.quantile(x, special.ndtr(np.linspace(end, -end, count - 1)), method="lower")
    bins = np.searchsorted(edges, x)
    sizes = np.bincount(bins)
    centre, mean, square = (
        np.bincount(bins, v)[sizes > 0] / sizes[sizes > 0] for v in (x, y, y**2)
    )
    return centre, mean, np.sqrt(np.maximum(square - mean**2, 0))


def _draw_quantiles(axes: Any, ordered: Floats) -> None:
    count = len(ordered)
    if not count:
        axes.set(xticks=[], yticks=[])
        style.note(axes, "Zero variance: nothing to check")
        return
    normal = special.ndtri((np.arange(count) + 0.5) / count)
    shown = np.arange(count)
    if count > 2 * _QUANTILES:
        # The middle is a solid line whatever is left out; each point of the tails counts.
        middle = np.searchsorted(normal, np.linspace(normal[0], normal[-1], _QUANTILES))
        shown = np.unique(np.r_[shown[:_TAIL], middle, shown[-_TAIL:]])
    # The i-th smallest of n uniform numbers is Beta(i, n + 1 − i).
    band = special.ndtri(special.betaincinv(shown + 1, count - shown, [[0.025], [0.975]]))
    label = "95% pointwise band"
    axes.fill_between(normal[shown], *band, color="0.5", alpha=0.18, linewidth=0, label=label)
    axes.plot(normal[[0, -1]], normal[[0, -1]], **style.POOLED_LINE)
    look = {"markersize": 4.5 if count < 100 else 3, "markeredgewidth": 0}
    axes.plot(normal[shown], ordered[shown], "o", color=style.SHRUNK, **look)
