"""Power against the number of groups."""

from typing import Any

import pandas as pd

from mlmshrink.plots import style
from mlmshrink.plots.figure import panels


def plot_power(table: pd.DataFrame, target: float | None, ax: Any = None, fig: Any = None) -> Any:
    """A curve for each term, or with several factors a panel for each term.

    The index has the numbers of each factor's levels, and may end in the ``term``.
    """
    factor, *others = (name for name in table.index.names if name != "term")
    rows = table.reset_index().sort_values(factor, kind="stable")
    rows = rows if "term" in rows else rows.assign(term="")
    by_term = list(rows.groupby("term", sort=False)) if others else [("", rows)]
    fig, grid = panels(len(by_term), (3.2, 2.8) if others else (4.8, 3.2), ax, fig)
    for axes, (title, panel) in zip(grid, by_term, strict=False):
        curves = panel.groupby(others or ["term"], sort=False)
        for (key, curve), look in zip(curves, style.series(curves.ngroups), strict=True):
            label = ", ".join(f"{n} levels of {name}" for name, n in zip(others, key, strict=False))
            x, label = curve[factor].to_numpy(), style.keyed(label or key[0])
            axes.fill_between(x, curve["lower"], curve["upper"], color=look["color"], **style.BAND)
            axes.plot(x, curve["power"].to_numpy(), label=label, clip_on=False, **look)
        if target is not None:
            axes.axhline(target, **style.POOLED_LINE)
        axes.set_ylim(0, 1)
        sizes = panel[factor].unique()
        axes.set_xticks(sizes[style.evenly(len(sizes), 8)])
        axes.yaxis.set_major_formatter("{x:.0%}")
        style.dress(axes, f"Levels of {factor}", "Power", title)
    style.legend(grid, in_panel=ax is not None)
    return fig
