"""Predicted curves or cell means, with their intervals, over the data."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.plots import style
from mlmshrink.plots.figure import inches, panels


class Effects(NamedTuple):
    """What is drawn.

    Attributes
    ----------
    predicted, observed
        ``panel, series, x`` and then ``estimate, lower, upper``, or ``y``. The first two are
        positions among ``panels`` and ``series``, which are their labels.
    categories
        The levels among which x is a position, unless it is a number or a date.
    ordered
        Whether the series are values of a number.
    labels
        Those of x, of y and of the series.
    """

    predicted: pd.DataFrame
    observed: pd.DataFrame
    panels: list[str]
    series: list[str]
    categories: pd.Index | None
    ordered: bool
    labels: tuple[str, str, str]


def plot_effects(effects: Effects, ax: Any = None, fig: Any = None) -> Any:
    """All panels are on the same scales."""
    fig, grid = effect_panels(effects, ax, fig)
    count, categories = len(grid), effects.categories
    looks = style.series(len(effects.series), ordered=effects.ordered)
    shifts = style.dodged(len(looks)) * (categories is not None)
    jitter, dots = np.random.default_rng(0), _dots(len(effects.observed) / count)
    for panel, axes in enumerate(grid):
        points = effects.observed[effects.observed["panel"] == panel]
        x, owners = points["x"].to_numpy(float), points["series"].to_numpy(int)
        if categories is not None:
            x = x + shifts[owners] + jitter.uniform(-0.14, 0.14, len(x)) / len(looks) ** 0.7
        if len(x):
            axes.scatter(
                x, points["y"].to_numpy(), color=[looks[s]["color"] for s in owners], **dots
            )
        curves = effects.predicted[effects.predicted["panel"] == panel]
        for series, curve in curves.groupby("series"):
            label, look = style.keyed(effects.series[series]), looks[series]
            if categories is None:
                _curve(axes, curve, label, look["color"])
            else:
                _means(axes, curve, label, look, shifts[series], joined=len(looks) > 1)
        dress_panel(effects, grid, panel, given=ax is not None)
    grid[0].autoscale(axis="y")
    if len(looks) > 1:
        style.legend(grid, in_panel=ax is not None, title=effects.labels[2])
    return fig


def effect_panels(effects: Effects, ax: Any, fig: Any) -> tuple[Any, list[Any]]:
    """The figure, and the Axes for each panel."""
    count, categories = len(effects.panels), effects.categories
    width = 4.8 if count == 1 else 2.9
    width = max(width, 0 if categories is None else min(0.14 * len(categories), 12))
    fig, grid = panels(count, (width, 3.3 if count == 1 else 2.7), ax, fig)
    if len(grid) < count:
        raise ValueError(f"ax= has {len(grid)} Axes for {count} panels. Pass more, or use fig=.")
    return fig, grid


def dress_panel(effects: Effects, grid: list[Any], panel: int, *, given: bool) -> None:
    """Label one, and give it the scales of the first. The user's own Axes all name their y."""
    axes = grid[panel]
    if effects.categories is not None:
        _mark_categories(axes, effects.categories)
    first = given or axes.get_subplotspec().is_first_col()
    style.dress(axes, effects.labels[0], effects.labels[1] * first, effects.panels[panel])
    axes.tick_params(labelleft=first)
    if panel:
        axes.sharex(grid[0])
        axes.sharey(grid[0])


def _dots(count: float) -> dict[str, Any]:
    """The more points, the smaller and fainter."""
    size, alpha = np.interp(count, [40, 300], [16, 6]), np.clip(6 / (count + 1) ** 0.5, 0.2, 0.55)
    look = {"s": size, "alpha": alpha, "linewidths": 0, "zorder": 1, "gid": "data"}
    return look | {"rasterized": count > style.MOST_VECTORS}


def _curve(axes: Any, curve: pd.DataFrame, label: str, colour: Any) -> None:
    x, lower, upper = (curve[name].to_numpy() for name in ("x", "lower", "upper"))
    axes.fill_between(x, lower, upper, color=colour, zorder=2, **style.BAND)
    axes.plot(x, curve["estimate"].to_numpy(), color=colour, linewidth=2, label=label, zorder=3)


def _means(
    axes: Any, cells: pd.DataFrame, label: str, look: dict[str, Any], shift: float, *, joined: bool
) -> None:
    x = cells["x"].to_numpy() + shift
    axes.vlines(x, cells["lower"], cells["upper"], color=look["color"], linewidth=1.8, zorder=3)
    look = look | {"markersize": 7, "markeredgecolor": "white", "linewidth": 1.0 * joined}
    axes.plot(x, cells["estimate"].to_numpy(), label=label, zorder=4, **look)


def _mark_categories(axes: Any, categories: pd.Index) -> None:
    ticks = style.evenly(len(categories), 90)
    names = [style.name(level) for level in categories[ticks]]
    crowded = (style.widest(names, style.SMALL + 1) + 0.05) * len(names) > inches(axes)[0]
    axes.set_xticks(ticks, names, rotation=90 * crowded, **style.LITERAL)
    axes.set_xlim(-0.5, len(categories) - 0.5)
