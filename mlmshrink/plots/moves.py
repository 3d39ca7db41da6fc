"""Arrows from each group's own estimate to its shrunk one, in any two coordinates."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.plots import style
from mlmshrink.plots.figure import inches

# Past this many groups the marks become a cloud, and only some get an arrow.
MOST_ARROWS = 250
_SAMPLE = 60
_ALL_NAMED, _SOME_NAMED = 20, 5
# Inches between a mark and its name.
_GAP = 0.07


def in_view(table: pd.DataFrame) -> tuple[Floats, tuple[float, float]]:
    """The own estimates with wild ones moved to the edge, and the limits of their axis.

    One slope from two close points could otherwise squeeze all the others into a line.
    """
    unpooled = table["unpooled"].to_numpy()
    shown = table[["shrunk", "pooled"]].to_numpy().ravel()
    if len(known := unpooled[np.isfinite(unpooled)]):
        first, third = np.quantile(known, [0.25, 0.75])
        # A crowd always has its tails; among a few groups, each is worth some room.
        ranges = 1 if len(unpooled) > MOST_ARROWS else 3
        reach = ranges * max(third - first, np.ptp(shown) / 6) or np.inf
        tame = (known >= min(first, shown.min()) - reach) & (
            known <= max(third, shown.max()) + reach
        )
        shown = np.append(shown, known[tame])
    margin = 0.04 * (np.ptp(shown) or abs(shown[0]) or 1)
    low, high = shown.min() - margin, shown.max() + margin
    return unpooled.clip(low, high), (low - margin, high + margin)


def draw_moves(axes: Any, unpooled: Floats, shrunk: Floats, wild: Any, sizes: Ints) -> None:
    """Draw 2 × groups points and their arrows. ``wild`` flags own estimates that were moved."""
    known, crowded = np.isfinite(unpooled).all(axis=0), len(sizes) > MOST_ARROWS
    marked = np.ones(len(sizes), bool)
    if crowded:
        cloud = {"linestyle": "", "marker": "o", "markeredgewidth": 0, "markersize": 2.2}
        cloud |= {"alpha": np.clip(30 / len(sizes) ** 0.5, 0.1, 0.7), "zorder": 1}
        cloud |= {"rasterized": len(sizes) > style.MOST_VECTORS}
        axes.plot(*unpooled[:, ~wild], color="#F5C592", gid="all own", **cloud)
        axes.plot(*shrunk, color="#9CC3E4", gid="all shrunk", **cloud)
        marked = np.isin(np.arange(len(sizes)), _across_sizes(sizes))
        wild_ones = np.flatnonzero(known & wild)
        marked[wild_ones[style.evenly(len(wild_ones), 5)]] = True

    size = 5.5 if len(sizes) <= 40 else 4.2
    hollow = {"color": style.OWN, "markerfacecolor": "white", "markeredgewidth": 1}
    solid = {"color": style.SHRUNK, "markeredgecolor": "white", "markeredgewidth": 0.4}
    for label, points, chosen, marker, look in [
        ("own estimate (no pooling)", unpooled, known & ~wild, "o", hollow),
        ("shrunk (partial pooling)", shrunk, known, "o", solid),
        (
            "off the scale",
            unpooled,
            known & wild,
            "x",
            {"color": style.OWN, "markeredgewidth": 1.5},
        ),
        ("no own estimate", shrunk, ~known, "s", solid | {"color": "#5B4A8A"}),
    ]:
        if (chosen := chosen & marked).any():
            axes.plot(*points[:, chosen], marker, markersize=size, label=label, zorder=3, **look)

    if (moved := known & marked).any():
        exact = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "inches"}
        shape = {"width": 0.009, "headwidth": 7, "headlength": 12, "headaxislength": 11}
        arrows = *unpooled[:, moved], *(shrunk - unpooled)[:, moved]
        axes.quiver(*arrows, color="0.3" if crowded else "0.5", zorder=2, **exact, **shape)


def _across_sizes(sizes: Ints) -> Ints:
    """Groups spread over both rank and log size, so that the few large ones get arrows too."""
    order = np.argsort(sizes, kind="stable")
    position = np.log(sizes[order]) + np.linspace(0, 8, len(sizes))
    return order[np.searchsorted(position, np.linspace(position[0], position[-1], _SAMPLE))]


def name_movers(axes: Any, unpooled: Floats, shrunk: Floats, levels: pd.Index) -> None:
    """Name the groups that moved furthest, or all of a few, wherever a name covers no mark."""
    if len(levels) > MOST_ARROWS:
        return
    to_inches = axes.transScale + axes.transLimits
    room = np.array(inches(axes))
    start, end = (to_inches.transform(points.T) * room for points in (unpooled, shrunk))
    distance = np.nan_to_num(np.hypot(*(end - start).T), nan=-1)
    most = len(levels) if len(levels) <= _ALL_NAMED else _SOME_NAMED
    taken = np.vstack([start, end])
    for number in np.argsort(-distance, kind="stable")[:most]:
        if distance[number] < 0:
            break
        text = style.name(levels[number], 20)
        half = np.array([style.widest([text], style.SMALL - 1) / 2, 0.055])
        away = np.where(start[number] >= end[number], 1, -1)
        for side in away * [[1, 0], [0, 1], [-1, 0], [0, -1]]:
            centre = start[number] + side * (half + _GAP)
            inside = (centre >= half).all() and (centre <= room - half).all()
            if inside and not (np.abs(taken - centre) < half + 0.04).all(axis=1).any():
                place = {"textcoords": "offset points"}
                place["ha"] = ("right", "center", "left")[side[0] + 1]
                place["va"] = ("top", "center", "bottom")[side[1] + 1]
                look = {"fontsize": style.SMALL - 1, "color": "0.3", **style.LITERAL}
                axes.annotate(text, unpooled[:, number], 72 * _GAP * side, **place, **look)
                corners = np.linspace(centre - half, centre + half, len(text) + 1)
                taken = np.vstack([taken, corners, np.c_[corners[:, 0], corners[::-1, 1]]])
                break
