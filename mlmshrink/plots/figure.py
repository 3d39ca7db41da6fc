"""The figure to draw in."""

from typing import Any


def figure(given: Any, size: tuple[float, float]) -> Any:
    """The user's figure, or a new one of this size in inches."""
    if given is not None:
        return given
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Install it, or mlmshrink\'s "plot" extra.'
        ) from error
    return pyplot.figure(figsize=size, layout="constrained")
