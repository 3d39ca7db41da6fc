"""The plot of what partial pooling did to each group."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.plots import style
from mlmshrink.plots.figure import inches, panels
from mlmshrink.plots.moves import MOST_ARROWS, draw_moves, in_view, name_movers
from mlmshrink.plots.plane import draw_plane


def plot_shrinkage(
    tables: Mapping[str, Mapping[str, pd.DataFrame]],
    response: str,
    covariances: Mapping[str, pd.DataFrame] | None = None,
    ax: Any = None,
    fig: Any = None,
) -> Any:
    """A panel for each factor: one term against group size, or two in their plane.

    ``tables[factor][term]`` has ``n, unpooled, pooled, shrunk, reliability`` for each level.
    ``covariances[factor]`` is labelled by term, and adds contours to a plane.
    """
    size = (6.2, 4.0) if len(tables) == 1 else (4.6, 3.7)
    fig, grid = panels(len(tables), size, ax, fig, across=2)
    for axes, (factor, by_term) in zip(grid, tables.items(), strict=False):
        terms, title = list(by_term), f"{response} by {factor}"
        if all(table["shrunk"].equals(table["pooled"]) for table in by_term.values()):
            title += ": the variance is zero"
        if len(terms) == 1:
            across = _draw_by_size(axes, by_term[terms[0]])
        else:
            across = terms[0]
            spread = None if covariances is None else covariances[factor].loc[terms, terms].values
            draw_plane(axes, by_term[terms[0]], by_term[terms[1]], spread)
        style.dress(axes, across, terms[-1], title)
    style.legend(grid, in_panel=ax is not None)
    return fig


def _draw_by_size(axes: Any, table: pd.DataFrame) -> str:
    """Draw one term, and return the label of the x axis."""
    sizes = table["n"].to_numpy()
    balanced = np.ptp(sizes) == 0
    x, label, named = _rank_axis(axes, table) if balanced else _size_axis(axes, sizes)
    heights, limits = in_view(table)
    own, shrunk = np.array([x, heights]), np.array([x, table["shrunk"]])
    draw_moves(axes, own, shrunk, heights != table["unpooled"].to_numpy(), sizes)
    axes.axhline(table["pooled"].iloc[0], label="pooled", **style.POOLED_LINE)
    if len(table) > MOST_ARROWS and not balanced:
        _draw_funnels(axes, table)
    axes.set_ylim(limits)
    if not named:
        name_movers(axes, own, shrunk, table.index)
    return label


def _draw_funnels(axes: Any, table: pd.DataFrame) -> None:
    """The middle 90% of each kind of estimate by size, since one cloud hides the other."""
    bins = table.groupby(pd.cut(np.log(table["n"].to_numpy()), 14), observed=True)
    for column, colour, kind in [
        ("unpooled", style.OWN, "own"),
        ("shrunk", style.SHRUNK, "shrunk"),
    ]:
        enough = bins[column].count() >= 60
        if enough.sum() > 1:
            x = bins["n"].median()[enough].to_numpy()
            ends = np.transpose([bins[column].quantile(q)[enough] for q in (0.05, 0.95)])
            axes.plot(x, ends, color=colour, linewidth=1.2)[0].set_label(f"middle 90%, {kind}")


def _size_axis(axes: Any, sizes: Ints) -> tuple[Floats, str, bool]:
    """A log axis on which groups of one size stand side by side, nearer to it than to the next."""
    distinct, which, ties = np.unique(sizes, return_inverse=True, return_counts=True)
    gaps, span = np.diff(np.log(distinct)), np.log(distinct[-1] / distinct[0])
    room = 0.8 * np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    width = np.minimum(room, 0.02 * span * ties)
    place = (pd.Series(which).groupby(which).cumcount().to_numpy() + 0.5) / ties[which] - 0.5
    x = sizes * np.exp(place * width[which])

    margin = np.exp(0.03 * span)
    axes.set(xscale="log", xlim=(x.min() / margin, x.max() * margin))
    steps = [1, 2, 5] if span < 6 else [1]
    ticks = np.outer(10 ** np.arange(10), steps).ravel()
    ticks = ticks[(ticks >= distinct[0]) & (ticks <= distinct[-1])]
    if len(ticks) < 4:
        from matplotlib.ticker import MaxNLocator

        locator = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10])
        even = np.array(locator.tick_values(distinct[0], distinct[-1]), int)
        ticks = even[(even >= distinct[0]) & (even <= distinct[-1])]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    return x, "Rows in the group (log scale)", False


def _rank_axis(axes: Any, table: pd.DataFrame) -> tuple[Floats, str, bool]:
    """Where size says nothing, rank by reliability, which weights can vary, or else by estimate."""
    varies = np.ptp(table["reliability"].to_numpy()) > 0.01
    order = np.argsort(table["reliability" if varies else "unpooled"].to_numpy(), kind="stable")
    x, count, width = np.argsort(order) + 1.0, len(table), inches(axes)[0]
    margin = max(0.6, 0.02 * count)
    axes.set_xlim(1 - margin, count + margin)
    if named := count <= 8.5 * width:
        names = [style.name(level, 20) for level in table.index[order]]
        upright = count * (style.widest(names, style.SMALL + 1) + 0.03) > 1.1 * width
        axes.set_xticks(x[order], names, rotation=90 * upright, **style.LITERAL)
    else:
        axes.xaxis.set_major_formatter("{x:,.0f}")
    key = "reliability" if varies else "own estimate"
    return x, f"Groups of {style.rows(table['n'].iloc[0])}, ranked by {key}", named
