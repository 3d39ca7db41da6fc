"""The forest plot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.plots import style
from mlmshrink.plots.figure import panels


def plot_coefficients(
    tables: Mapping[str, pd.DataFrame], axis: str, ratios: bool, ax: Any = None, fig: Any = None
) -> Any:
    """A line for each label, on which each fit's ``estimate, lower, upper`` are drawn."""
    labels = pd.Index(dict.fromkeys(label for table in tables.values() for label in table.index))
    names = [style.name(label, 60) for label in labels]
    height = min(0.5 + len(labels) * (0.17 + 0.12 * len(tables)), 40)
    fig, (axes,) = panels(
        1, (3.8 + style.widest(names, style.SMALL + 1), max(height, 1.2)), ax, fig
    )
    shifts = style.dodged(len(tables))
    for (model, table), look, shift in zip(
        tables.items(), style.series(len(tables)), shifts, strict=True
    ):
        y, estimate = labels.get_indexer(table.index) + shift, table["estimate"].to_numpy()
        finite = table["lower"].notna().to_numpy()
        ends = table[["lower", "upper"]].to_numpy()[finite].T
        axes.hlines(y[finite], *ends, color=look["color"], linewidth=1.4)
        label = style.keyed(style.name(model, 40))
        axes.plot(estimate[finite], y[finite], linestyle="", label=label, **look)
        for place, value in zip(y[~finite], estimate[~finite], strict=True):
            _mark_infinite(axes, place, value, look["color"])
    axes.axvline(float(ratios), **style.POOLED_LINE, zorder=1)
    if ratios:
        _log_axis(axes)
    style.dress(axes, axis)
    axes.set_yticks(range(len(labels)), names, **style.LITERAL)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    for row in range(0, len(labels), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.96", linewidth=0, zorder=0)
    if len(tables) > 1:
        style.legend([axes], in_panel=ax is not None)
    return fig


def _mark_infinite(axes: Any, y: float, value: float, colour: Any) -> None:
    """Separation is written at the edge that the estimate runs to."""
    x, side, text = (0.99, "right", "separated →") if value > 0 else (0.01, "left", "← separated")
    place = {"transform": axes.get_yaxis_transform(), "ha": side, "va": "center"}
    axes.text(x, y, "separated" if np.isnan(value) else text, c=colour, size=style.SMALL, **place)


def _log_axis(axes: Any) -> None:
    """With plain numbers at the ticks, also within one power of ten."""
    from matplotlib import ticker

    axes.set_xscale("log")
    decades = np.ptp(np.log10(axes.get_xlim()))
    steps = ticker.LogLocator(subs=(1, 2, 5) if decades < 3 else (1,))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6) if decades < 0.9 else steps)
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
