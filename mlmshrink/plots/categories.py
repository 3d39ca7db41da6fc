"""The probabilities of ordered categories, stacked."""

from typing import Any

import numpy as np

from mlmshrink.plots import style
from mlmshrink.plots.effects import Effects, dress_panel, effect_panels
from mlmshrink.plots.figure import require_matplotlib


def plot_categories(effects: Effects, ax: Any = None, fig: Any = None) -> Any:
    """Bands along a number, or a bar for each level. The lowest category is at the bottom."""
    fig, grid = effect_panels(effects, ax, fig)
    colours = _colours(len(effects.series))
    for panel, axes in enumerate(grid):
        own = effects.predicted[effects.predicted["panel"] == panel]
        table = own.pivot_table("estimate", "x", "series", dropna=False)
        x, tops = table.index.to_numpy(), table.cumsum(axis=1)
        for series, (label, colour) in enumerate(zip(effects.series, colours, strict=True)):
            top, height = tops[series].to_numpy(), table[series].to_numpy()
            look = {"facecolor": colour, "edgecolor": "white", "linewidth": 0.6}
            look["label"] = style.keyed(label)
            if effects.categories is None:
                axes.fill_between(x, top - height, top, **look)
            else:
                axes.bar(x, height, 0.75, top - height, **look)
        axes.margins(x=0)
        dress_panel(effects, grid, panel, given=ax is not None)
        axes.set_ylim(0, 1)
    style.legend(grid, in_panel=ax is not None, title=effects.labels[2])
    return fig


def _colours(count: int) -> Any:
    """Light to dark, which keeps the order in grey print."""
    require_matplotlib()
    from matplotlib import colormaps

    return colormaps["YlGnBu"](np.linspace(0.12, 0.92, count))
