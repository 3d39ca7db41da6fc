"""The heat map of the covariance that a model implies."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.plots import style
from mlmshrink.plots.figure import inches, panels


def plot_covariance(
    matrix: Floats, groups: pd.Index, labels: tuple[str, str], ax: Any = None, fig: Any = None
) -> Any:
    """Draw a matrix, and mark the runs of rows that are in one of the ``groups``.

    ``labels`` say what the rows and the values are.
    """
    names = style.widest(map(style.name, groups.unique()), style.SMALL + 1)
    fig, (axes,) = panels(1, (5.3 + names, 4.3), ax, fig)
    # A large residual variance would leave all but the diagonal white.
    between = np.abs(matrix[~np.eye(len(matrix), dtype=bool)]).max(initial=0)
    top = matrix.max() if matrix.max() <= 3 * between or not between else 1.5 * between
    signed = bool(matrix.min() < 0)
    colours = {"cmap": shades(signed), "vmin": -top if signed else 0, "vmax": top}
    sharp = "none" if len(matrix) <= 400 else None
    image = axes.imshow(matrix, interpolation=sharp, aspect="auto", **colours)
    axes.grid(visible=False)

    capped, label = top < matrix.max(), labels[1]
    if capped:
        label += f" (diagonal to {matrix.max():.3g})"
    bar = axes.figure.colorbar(image, ax=axes, extend="max" if capped else "neither")
    bar.set_label(style.wrapped(label, inches(axes)[1]), **style.LITERAL)
    bar.ax.set_ylim(bottom=min(matrix.min(), 0))
    bar.ax.tick_params(labelsize=style.SMALL + 1)
    # Random intercepts give only a few values, and those are the ones to read off.
    values = np.unique((matrix[matrix <= top] / top).round(9))
    if 1 < len(values) <= 8 and np.diff(values).min() > 0.035 * (1 + signed):
        bar.set_ticks(values * top, labels=[f"{value:.4g}" for value in values * top])

    _mark_runs(axes, groups)
    style.dress(axes, labels[0], str(groups.name))
    axes.spines[:].set(visible=True, color=style.FAINT)
    return fig


def shades(signed: bool) -> Any:
    """Zero is white, so that independent rows are blank."""
    from matplotlib.colors import LinearSegmentedColormap

    negative = ["#6B3400", style.OWN, "#F2C08C"] * signed
    return LinearSegmentedColormap.from_list(
        "", [*negative, "white", "#8DB9DE", "#2F77B5", "#0A2B48"]
    )


def _mark_runs(axes: Any, groups: pd.Index) -> None:
    codes = pd.factorize(groups)[0]
    bounds = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
    centres = (bounds[:-1] + bounds[1:] - 1) / 2
    named: list[int] = []
    for run, centre in enumerate(centres):
        if not named or centre - centres[named[-1]] >= 0.12 * len(groups) / inches(axes)[1]:
            named.append(run)
    names = [style.name(level) for level in groups[bounds[named]]]
    axes.set_yticks(centres[named], names, **style.LITERAL)
    axes.set_xticks([])
    axes.tick_params(length=0)
    if len(centres) <= 40:
        ends, look = (-0.5, len(groups) - 0.5), {"color": "0.8", "linewidth": 0.4}
        axes.hlines(bounds[1:-1] - 0.5, *ends, **look)
        axes.vlines(bounds[1:-1] - 0.5, *ends, **look)
