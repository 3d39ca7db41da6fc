"""The plot of residuals' autocorrelation."""

from typing import Any

import pandas as pd

from mlmshrink.plots import style
from mlmshrink.plots.figure import panels


def plot_autocorrelation(table: pd.DataFrame, kind: str, band: str, ax: Any, fig: Any) -> Any:
    """A stem for each lag, in the band of independent residuals."""
    fig, (axes,) = panels(1, (5.0, 2.8), ax, fig)
    lags, shade = table.index.to_numpy(), {"color": style.FAINT, "alpha": 0.25, "linewidth": 0}
    axes.bar(lags, 2 * table["bound"], 1, table["expected"] - table["bound"], label=band, **shade)
    axes.axhline(0, color=style.POOLED, linewidth=0.8)
    axes.vlines(lags, 0, table["acf"], color=style.SHRUNK, linewidth=1.2)
    axes.plot(lags, table["acf"], "o", color=style.SHRUNK, markersize=4.5)
    axes.use_sticky_edges = False
    axes.locator_params(axis="x", integer=True)
    style.dress(axes, "Lag (visits)", "Autocorrelation", kind)
    style.legend([axes], in_panel=ax is not None)
    return fig
