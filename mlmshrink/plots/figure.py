"""The figure and the panels to draw in."""

import math
from typing import Any

import numpy as np


def require_matplotlib() -> None:
    """Say how to get the extra, if it is missing."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Install it, or mlmshrink\'s "plot" extra.'
        ) from error


def figure(given: Any, size: tuple[float, float]) -> Any:
    """The user's figure, or a new one of this size in inches."""
    if given is not None:
        if not hasattr(given, "add_subplot"):
            raise ValueError(
                f"fig= must be a matplotlib Figure, such as plt.figure(), not {given!r}."
            )
        return given
    require_matplotlib()
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained")


def panels(
    count: int, size: tuple[float, float], ax: Any, fig: Any, *, across: int = 3
) -> tuple[Any, list[Any]]:
    """The figure, and a grid of new Axes of about this size, or at most ``count`` of the user's."""
    if ax is None:
        down = math.ceil(count / across)
        across = math.ceil(count / down)
        # The margin is for the legend and the outer labels.
        fig = figure(fig, (size[0] * across + 0.6, size[1] * down + 0.6))
        return fig, [fig.add_subplot(down, across, number + 1) for number in range(count)]
    if fig is not None:
        raise ValueError("Pass ax= or fig=, not both.")
    given = list(np.ravel(ax))
    if not given or not all(hasattr(axes, "xaxis") for axes in given):
        raise ValueError(
            f"ax= must be a matplotlib Axes or a list of them, not {ax!r}. "
            "Make one with fig, ax = plt.subplots(), or pass a figure as fig=."
        )
    # The first step may end at a SubFigure, which cannot be saved.
    return given[0].figure.figure, given[:count]


def inches(axes: Any) -> tuple[float, float]:
    """The width and height of a panel, before any layout engine has moved it."""
    width, height = axes.bbox.size / axes.figure.dpi
    return width, height
