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

# A predictor with up to this many values gets a band of the axis for each.
_FEW_VALUES = 6


def plot_shrinkage(
    tables: Mapping[str, Mapping[str, pd.DataFrame]],
    predictors: Mapping[str, pd.Series | None],
    response: str,
    covariances: Mapping[str, pd.DataFrame] | None = None,
    ax: Any = None,
    fig: Any = None,
) -> Any:
    """A panel for each factor: one term against a predictor or group size, or two in their plane.

    ``tables[factor][term]`` has ``n, unpooled, pooled, shrunk, reliability`` for each level.
    ``predictors[factor]`` has each level's value of a group-level predictor, if one is to be shown.
    ``covariances[factor]`` is labelled by term, and adds contours to a plane.
    """
    size = (6.2, 4.0) if len(tables) == 1 else (4.6, 3.7)
    fig, grid = panels(len(tables), size, ax, fig, across=2)
    for axes, (factor, by_term) in zip(grid, tables.items(), strict=False):
        terms, title = list(by_term), f"{response} by {factor}"
        # Separation can leave a level without a finite estimate. A related one may have no rows.
        finite = np.isfinite([table["shrunk"] for table in by_term.values()]).all(axis=0)
        finite &= by_term[terms[0]]["n"].to_numpy() > 0
        by_term = {term: table[finite] for term, table in by_term.items()}
        if all(table["shrunk"].equals(table["pooled"]) for table in by_term.values()):
            title += ": the variance is zero"
        if len(terms) == 1:
            along = predictors[factor]
            across = _draw_term(axes, by_term[terms[0]], None if along is None else along[finite])
        else:
            across = terms[0]
            spread = None if covariances is None else covariances[factor].loc[terms, terms].values
            draw_plane(axes, by_term[terms[0]], by_term[terms[1]], spread)
        style.dress(axes, across, terms[-1], title)
    style.legend(grid, in_panel=ax is not None)
    return fig


def _draw_term(axes: Any, table: pd.DataFrame, predictor: pd.Series | None) -> str:
    """Draw one term, and return the label of the x axis."""
    sizes, pooled = table["n"].to_numpy(), table["pooled"].to_numpy()
    if predictor is not None or np.ptp(pooled) > 1e-9 * np.abs(pooled).max():
        along = table["pooled"].rename("Pooled estimate") if predictor is None else predictor
        x, label, named = _predictor_axis(axes, along, sizes, pooled), str(along.name), False
    else:
        x, label, named = _size_axis(axes, sizes) if np.ptp(sizes) else _rank_axis(axes, table)
        axes.axhline(pooled[0], label="pooled", **style.POOLED_LINE)
        if len(table) > MOST_ARROWS and np.ptp(sizes):
            _draw_funnels(axes, table)
    heights, limits = in_view(table)
    unpooled, shrunk = np.array([x, heights]), np.array([x, table["shrunk"]])
    draw_moves(axes, unpooled, shrunk, heights != table["unpooled"].to_numpy(), sizes)
    axes.set_ylim(limits)
    if not named:
        name_movers(axes, unpooled, shrunk, table.index)
    return label


def _predictor_axis(axes: Any, values: pd.Series, sizes: Ints, pooled: Floats) -> Floats:
    """Place the groups along a predictor, and draw the line that they are pulled towards."""
    codes, distinct = pd.factorize(values, sort=True)
    if banded := isinstance(values.dtype, pd.CategoricalDtype) or len(distinct) <= _FEW_VALUES:
        ranks = pd.Series(sizes).groupby(codes).rank(method="first").to_numpy()
        x = codes + 0.8 * ((ranks - 0.5) / np.bincount(codes)[codes] - 0.5)
        ticks = style.evenly(len(distinct), 12)
        names = (f"{v:.4g}" if isinstance(v, float) else style.name(v, 14) for v in distinct[ticks])
        axes.set_xticks(ticks, list(names), **style.LITERAL)
    else:
        x = values.to_numpy(float)
    margin = 0.04 * np.ptp(x)
    axes.set_xlim(x.min() - margin, x.max() + margin)

    order = np.argsort(x, kind="stable")
    steps, tied = np.diff(pooled[order]), np.diff(codes[order]) == 0
    noise = 1e-6 * np.ptp(pooled)
    turns = np.count_nonzero(np.diff(np.sign(steps[np.abs(steps) > noise])))
    if (np.abs(steps[tied]) > noise).any() or (not banded and turns > len(x) // 5):
        # Other predictors move it too, so each group has its own.
        axes.plot(x, pooled, "_", color=style.POOLED, label="pooled", zorder=2.5)
    else:
        breaks = np.flatnonzero(~tied & banded) + 1
        line = np.insert(np.array([x, pooled])[:, order], breaks, np.nan, axis=1)
        axes.plot(*line, label="pooled", **style.POOLED_LINE)
    return x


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
