"""Each group's regression line, with no, complete and partial pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.plots import style
from mlmshrink.plots.figure import inches, panels

_LINES: dict[str, dict[str, Any]] = {
    "unpooled": {"label": "no pooling", "color": style.OWN, "linewidth": 1.1, "zorder": 3},
    "shrunk": {"label": "partial pooling", "color": style.SHRUNK, "linewidth": 2},
    "pooled": {"label": "complete pooling", "zorder": 3, **style.POOLED_LINE},
}
# A few points go over the lines, and a cloud of them under.
_FEW = {"markersize": 3.5, "alpha": 0.75, "zorder": 4}
_MANY = {"markersize": 2.2, "alpha": 0.35, "zorder": 1}


def plot_lines(
    sizes: pd.Series,
    points: Sequence[pd.DataFrame],
    lines: Sequence[pd.DataFrame],
    labels: tuple[str, str],
    categories: pd.Index | None = None,
    ax: Any = None,
    fig: Any = None,
    outcomes: pd.Index | None = None,
) -> Any:
    """A panel for each level in the index of ``sizes``, all on the same scales.

    A level's ``points`` have ``x, y``. Its ``lines`` have ``unpooled, pooled, shrunk`` and are
    indexed by x. With ``categories``, x is a position among them, and so is y among ``outcomes``.
    """
    count = len(sizes)
    across = max(3, math.ceil((1.5 * count) ** 0.5))
    fig, grid = panels(count, (1.5, 1.55) if count > 12 else (2.1, 1.9), ax, fig, across=across)
    if len(grid) < count:
        raise ValueError(
            f"ax= has {len(grid)} Axes for {count} levels. Pass one for each level, or use fig=."
        )
    # Own lines are left out of the limits, because a wild one would flatten all the others.
    shown = [*(panel["y"] for panel in points), *(panel[["pooled", "shrunk"]] for panel in lines)]
    heights = np.concatenate([np.ravel(values) for values in shown])
    margin = 0.06 * np.ptp(heights)
    # A line may cover only its own level's rows.
    steps = pd.Index(np.unique(np.concatenate([panel.index for panel in lines])))
    dots = {"color": "0.35", "markeredgewidth": 0}
    dots |= {"rasterized": sum(map(len, points)) > style.MOST_VECTORS}

    for axes, (level, size), data, panel in zip(grid, sizes.items(), points, lines, strict=True):
        look = dots | (_FEW if size < 60 else _MANY)
        axes.plot(data["x"].to_numpy(), data["y"].to_numpy(), "o", **look)
        for column, stroke in _LINES.items():
            axes.plot(panel.index.to_numpy(), panel[column].to_numpy(), **stroke)
        axes.set_ylim(heights.min() - margin, heights.max() + margin)
        axes.update_datalim([(steps[0], 0), (steps[-1], 0)], updatey=False)
        _mark_x(axes, steps, categories)
        if outcomes is not None:
            ticks = style.evenly(len(outcomes), 8)
            axes.set_yticks(ticks, [style.name(y, 12) for y in outcomes[ticks]], **style.LITERAL)
        style.dress(axes, *(labels if ax is not None else ()))
        title = style.name(level, max(int(15 * inches(axes)[0]), 12))
        detail = style.rows(size) + ", no own line" * bool(panel["unpooled"].isna().all())
        axes.set_title(f"{title}\n{detail}", loc="left", fontsize=style.SMALL, **style.LITERAL)
    if ax is None:
        _label_outside(grid, labels)
    style.legend(grid, in_panel=ax is not None)
    return fig


def _mark_x(axes: Any, x: pd.Index, categories: pd.Index | None) -> None:
    axes.locator_params(nbins=4, steps=[1, 2, 3, 5, 10], min_n_ticks=3)
    if categories is not None:
        ticks = style.evenly(len(categories), 8)
        names = [style.name(level, 12) for level in categories[ticks]]
        axes.set_xticks(ticks, names, rotation=90 * (len("  ".join(names)) > 20), **style.LITERAL)
    elif len(x) == 2:
        axes.set_xticks(x)


def _label_outside(grid: Sequence[Any], labels: tuple[str, str]) -> None:
    """Put ticks only on the left and at the foot of each column, and name each axis once."""
    across = grid[0].get_gridspec().ncols
    feet = grid[-across:]
    for number, axes in enumerate(grid):
        axes.tick_params(labelleft=number % across == 0, labelbottom=axes in feet)
    for axes in feet:
        axes.set_xlabel(style.wrapped(labels[0], inches(axes)[0]), **style.LITERAL)
    grid[0].figure.supylabel(labels[1], fontsize="medium", **style.LITERAL)
