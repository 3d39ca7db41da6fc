"""The colours, text and legends that the figures share."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.notices import level_text
from mlmshrink.plots.figure import inches, require_matplotlib

# Orange and blue stay apart in grey print and for colour-blind readers.
OWN, SHRUNK, POOLED, FAINT = "#D9730D", "#17609E", "#333333", "#9A9A9A"
POOLED_LINE: dict[str, Any] = {"color": POOLED, "linestyle": (0, (5, 3)), "linewidth": 0.9}
# A user's $, _ or backslash is not markup.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
SMALL = 8
# More marks than this become one image inside a vector file.
MOST_VECTORS = 1500
BAND: dict[str, Any] = {"alpha": 0.18, "linewidth": 0}
_SERIES = SHRUNK, OWN, "#1B8A6B", "#B0457F", "#555555", "#56B4E9", "#8C6D1F"
_MARKERS = "osD^vPX"
_GUARD = "\N{ZERO WIDTH SPACE}"


def series(count: int, *, ordered: bool = False) -> list[dict[str, Any]]:
    """A colour and a marker for each of some series. Many or ordered ones go dark to light."""
    require_matplotlib()
    from matplotlib import colormaps

    shaded = count > len(_SERIES) or (ordered and count > 2)
    colours = colormaps["viridis"](np.linspace(0.05, 0.8, count)) if shaded else _SERIES
    markers = (_MARKERS * count)[:count]
    return [
        {"color": c if isinstance(c, str) else tuple(c), "marker": marker, "markersize": 5}
        for c, marker in zip(colours, markers, strict=False)
    ]


def dodged(count: int) -> Floats:
    """Shifts that put so many marks side by side around a whole number."""
    return (np.arange(count) - (count - 1) / 2) * min(0.22, 0.75 / count)


def name(level: Any, most: int = 28) -> str:
    """A level as text. A long one loses its middle, since labels often differ only at one end."""
    text = " ".join(level_text(level).split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def rows(count: int) -> str:
    """A number of rows, in words."""
    return "1 row" if count == 1 else f"{count:,} rows"


def evenly(count: int, most: int) -> Ints:
    """At most so many positions, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def widest(texts: Iterable[str], points: float = SMALL) -> float:
    """The inches that the longest of some texts takes."""
    require_matplotlib()
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font, measure = FontProperties(size=points), text_to_path.get_text_width_height_descent
    return max((measure(text, font, ismath=False)[0] for text in texts), default=0) / 72


def wrapped(text: str, length: float) -> str:
    """Text broken into lines of about this many inches."""
    return textwrap.fill(text, max(int(13 * length), 16), max_lines=3, placeholder="…")


def dress(axes: Any, x: str = "", y: str = "", title: str = "") -> None:
    """Label a panel, and take away its box."""
    width, height = inches(axes)
    axes.set_xlabel(wrapped(x, width), **LITERAL)
    axes.set_ylabel(wrapped(y, height), **LITERAL)
    axes.set_title(wrapped(title, width), loc="left", fontsize="medium", **LITERAL)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=SMALL + 1)


def note(axes: Any, text: str) -> None:
    """Say in a panel why it has little to show."""
    place = {"transform": axes.transAxes, "ha": "center", "va": "center"}
    backing = {"facecolor": "white", "edgecolor": FAINT, "linewidth": 0.5, "pad": 4}
    axes.text(0.5, 0.5, text, fontsize=SMALL + 1, bbox=backing, **place, **LITERAL)


def keyed(label: str) -> str:
    """A user's label for `legend`. Matplotlib leaves out one that is empty or begins with "_"."""
    return _GUARD * (label[:1] in "_") + label


def legend(panels: Sequence[Any], *, in_panel: bool, title: str = "") -> None:
    """One key for all panels: under the figure, or in the first of the user's own Axes."""
    entries: dict[str, Any] = {}
    for axes in panels:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if in_panel:
        key = panels[0].legend(entries.values(), entries, loc="best", fontsize=SMALL)
    else:
        fig = panels[0].figure
        widths = np.array([widest([label], SMALL + 1) + 0.6 for label in entries])
        room = fig.bbox.width / fig.dpi
        across = len(entries) if widths.sum() <= room else max(int(room / widths.max()), 1)
        place = {"loc": "outside lower center", "ncols": across, "frameon": False}
        key = fig.legend(entries.values(), entries, fontsize=SMALL + 1, **place)
    key.set_title(title, {"size": SMALL + 1})
    for text in (*key.get_texts(), key.get_title()):
        text.set(text=text.get_text().removeprefix(_GUARD), **LITERAL)
