"""Heat maps of the residuals' covariance between visits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.plots import style
from mlmshrink.plots.covariance import shades
from mlmshrink.plots.figure import panels

# Up to this many visits, the cells have room for their values and each visit for its name.
_FEW_VISITS = 12


def plot_residual_cov(
    tables: Mapping[object, pd.DataFrame], label: str, ax: Any = None, fig: Any = None
) -> Any:
    """Draw a panel for each square table, on one scale of colours that ``label`` names."""
    fig, grid = panels(len(tables), (4.6, 4.0), ax, fig)
    top = max(table.abs().max(axis=None) for table in tables.values())
    signed = any(table.min(axis=None) < 0 for table in tables.values())
    for axes, (title, table) in zip(grid, tables.items(), strict=True):
        values = table.to_numpy()
        image = axes.imshow(values, cmap=shades(signed), vmin=-top * signed, vmax=top)
        axes.grid(visible=False)
        ticks = range(0, len(table), -(-len(table) // _FEW_VISITS))
        names = [style.name(table.index[tick]) for tick in ticks]
        turned = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 30 else {}
        axes.set_xticks(ticks, names, **turned, **style.LITERAL)
        axes.set_yticks(ticks, names, **style.LITERAL)
        axes.tick_params(length=0)
        for (row, column), value in np.ndenumerate(values) if len(table) <= _FEW_VISITS else ():
            look = {"color": "white" if abs(value) > 0.55 * top else "black", "ha": "center"}
            text = f"{value:z.2f}" if 0.1 < top < 10 else f"{value:.3g}"
            axes.text(column, row, text, va="center", size=style.SMALL - len(table) // 5, **look)
        along = str(table.index.name or "Row")
        style.dress(axes, along, along, style.name(title))
    grid[-1].figure.colorbar(image, ax=list(grid), shrink=0.8).set_label(label, **style.LITERAL)
    return fig
