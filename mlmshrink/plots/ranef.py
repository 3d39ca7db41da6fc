"""The caterpillar plot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.plots import style
from mlmshrink.plots.figure import inches, panels

_MOST_NAMED = 100
_MOST_INTERVALS = 200
_INCHES_PER_NAME = 0.115


def plot_ranef(
    tables: Mapping[str, Mapping[str, pd.DataFrame]],
    interval: str,
    ax: Any = None,
    fig: Any = None,
) -> Any:
    """A panel for each factor's terms, with the levels in order of their effects.

    ``tables[factor][term]`` has ``estimate, lower, upper`` for each level, as deviations from the
    population. ``interval`` says what the bars are, such as "95% interval".
    """
    shown = [(factor, term) for factor, by_term in tables.items() for term in by_term]
    fig, grid = panels(len(shown), _panel_size(tables, len(shown)), ax, fig)
    for number, (axes, (factor, term)) in enumerate(zip(grid, shown, strict=False)):
        table = tables[factor][term]
        named = len(table) <= 1.35 * inches(axes)[1] / _INCHES_PER_NAME
        # Named levels keep one order, to be followed from panel to panel.
        keys = [of_term["estimate"] for of_term in (tables[factor].values() if named else [table])]
        label = _draw(axes, table.iloc[np.lexsort(keys[::-1])], named)
        style.dress(axes, f"{term}, with {interval}", label, factor)
        if named:
            beside = ax is None and not axes.get_subplotspec().is_first_col()
            repeated = beside and shown[number - 1][0] == factor
            size = style.SMALL - (len(table) > 40)
            axes.tick_params(axis="y", length=0, labelsize=size, labelleft=not repeated)
        if not table["estimate"].any():
            style.note(axes, "The variance is estimated at zero")
    return fig


def _panel_size(
    tables: Mapping[str, Mapping[str, pd.DataFrame]], count: int
) -> tuple[float, float]:
    """Room for the names of each factor that has few enough levels."""
    levels = [next(iter(by_term.values())).index for by_term in tables.values()]
    named = [index for index in levels if len(index) <= _MOST_NAMED]
    lines = max(len(index) if len(index) <= _MOST_NAMED else 20 for index in levels)
    names = style.widest(style.name(level) for index in named for level in index)
    width = (3.8 if count == 1 else 2.9) + names * min(len(named) / min(count, 3), 1)
    return width, max(2.2, 0.7 + 0.5 * (lines <= 40) + _INCHES_PER_NAME * lines)


def _draw(axes: Any, table: pd.DataFrame, named: bool) -> str:
    """Draw sorted effects, and return the label of the y axis."""
    count = len(table)
    estimate, lower, upper = table[["estimate", "lower", "upper"]].to_numpy().T
    ranks, some = np.arange(1, count + 1), style.evenly(count, _MOST_INTERVALS)
    axes.axvline(0, **style.POOLED_LINE)
    bars = {"linewidth": 1.4 if named else 0.6, "color": style.SHRUNK, "alpha": 0.5}
    axes.hlines(ranks[some], lower[some], upper[some], **bars)
    look = {"linestyle": "", "marker": "o", "markersize": 4 if named else 2}
    axes.plot(estimate, ranks, color=style.SHRUNK, rasterized=count > style.MOST_VECTORS, **look)
    margin = 0.7 if named else 0.02 * count
    axes.set_ylim(1 - margin, count + margin)
    axes.locator_params(axis="x", nbins=6)
    if named:
        axes.set_yticks(ranks, [style.name(level) for level in table.index], **style.LITERAL)
        axes.grid(axis="y", color="0.93", linewidth=0.5)
        axes.set_axisbelow(True)
        return ""
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return "Rank" if len(some) == count else f"Rank (bars for {len(some)} of {count:,})"
