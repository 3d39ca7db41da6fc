"""The plot of a prior, a likelihood and a posterior."""

from typing import Any, Protocol

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.plots.figure import figure
from mlmshrink.plots.style import OWN, SHRUNK

_MOST_ROWS = 12
_STYLES: dict[str, dict[str, Any]] = {
    "Prior": {"color": "0.35", "linestyle": "--", "linewidth": 1.2, "zorder": 3},
    "Likelihood": {"color": OWN, "linewidth": 1.2, "zorder": 2.5},
    "Posterior": {"color": SHRUNK, "linewidth": 2.0},
}
_PLAIN_TEXT = {"parse_math": False, "usetex": False}
# A curve is in view to this many sds, and is a vertical line if its sd is below this share of it.
_REACH, _SPIKE = 4, 1e-3
# A prior this many times as wide as the other curves would squeeze them, and is shown in part.
_VAGUE = 5
_PRIORS_AVERAGED = 500


class Curves(Protocol):
    """Distributions, one for each group or one for all."""

    @property
    def mean(self) -> Floats:
        """The means."""

    @property
    def sd(self) -> Floats:
        """The standard deviations."""

    @property
    def support(self) -> tuple[float, float]:
        """The lowest and highest possible values."""

    def __getitem__(self, which: Any) -> "Curves": ...

    def frozen(self) -> Any:
        """As SciPy's."""


def plot_update(
    prior: Curves,
    likelihood: Curves,
    posterior: Curves,
    mle: Floats,
    labels: pd.Index | None,
    quantity: str,
    ax: Any,
) -> Any:
    """The curves of a few groups, or histograms of many."""
    count = len(mle)
    if ax is None:
        height = max(3.4, 1.2 + 0.5 * count) if count <= _MOST_ROWS else 3.4
        ax = figure(None, (6, height)).add_subplot()
    if count > _MOST_ROWS:
        _histograms(ax, prior, mle[~np.isnan(mle)], posterior.mean)
        ax.set_ylabel(f"Density over {count:,} groups")
    else:
        rows = [
            {"Prior": prior[row], "Likelihood": likelihood[row], "Posterior": posterior[row]}
            for row in range(count)
        ]
        for row in np.flatnonzero(np.isnan(mle)):
            del rows[row]["Likelihood"]
        _curves(ax, rows, labels)
    ax.set_xlabel(quantity.capitalize())
    ax.locator_params(axis="x", nbins=5)
    ax.spines[["top", "right"]].set_visible(False)
    handles, names = ax.get_legend_handles_labels()
    entries = dict(zip(names, handles, strict=True))
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0.2}
    ax.legend(entries.values(), entries, ncols=3, frameon=False, columnspacing=1.2, **place)
    # The figure of a subfigure's axes is that subfigure.
    return ax.figure.figure


def _curves(ax: Any, rows: list[dict[str, Curves]], labels: pd.Index | None) -> None:
    """One group on a density axis, or a row for each, scaled to its own highest curve."""
    view = _view(rows)
    for number, row in enumerate(rows):
        traces = {name: _trace(curve, view) for name, curve in row.items()}
        # A density can be infinite at an end. A finite peak is rarely above 1 / sd.
        peaks = [float(np.minimum(t[1].max(), 1 / row[name].sd)) for name, t in traces.items() if t]
        top = 1.05 * max(peaks, default=0) or 1
        base, stretch = (0, 1.0) if len(rows) == 1 else (-number, 0.88 / top)
        for name, trace in traces.items():
            x, density = trace or (np.full(2, row[name].mean), np.array([0, top]))
            # Alone, a curve may run off the axes. In a row it must stop short of the next.
            y = base + stretch * np.minimum(density, top * (2 if len(rows) == 1 else 1))
            ax.plot(x, y, label=name, **_STYLES[name])
            if name == "Posterior":
                ax.fill_between(x, base, y, color=SHRUNK, alpha=0.15, linewidth=0)
    ax.set_xlim(view)

    names = [] if labels is None else [_text(label) for label in labels]
    if len(rows) == 1:
        ax.set(ylim=(0, top), yticks=[])
        ax.set_ylabel("\n".join([*names, "Density"]), **_PLAIN_TEXT)
    elif labels is not None:
        ax.hlines(-np.arange(len(rows)), *view, color="0.85", linewidth=0.6, zorder=0)
        ax.set_ylim(0.9 - len(rows), 1)
        ax.set_yticks(0.3 - np.arange(len(rows)), names, **_PLAIN_TEXT)
        ax.set_ylabel(_text(tuple(n for n in labels.names if n is not None)), **_PLAIN_TEXT)
        ax.tick_params(axis="y", length=0)
        ax.spines["left"].set_visible(False)


def _text(label: object) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _extent(curve: Curves, reach: float) -> Floats:
    return np.clip(curve.mean + reach * curve.sd * np.array([-1, 1]), *curve.support)


def _view(rows: list[dict[str, Curves]]) -> tuple[float, float]:
    widest = max(curve.sd for row in rows for name, curve in row.items() if name != "Prior")
    shown = [curve for row in rows for curve in row.values() if curve.sd <= _VAGUE * widest]
    ends = np.array([_extent(curve, _REACH) for curve in shown])
    return _with_width(float(ends.min()), float(ends.max()))


def _with_width(low: float, high: float) -> tuple[float, float]:
    """Limits that floats can tell apart."""
    margin = 1e-9 * max(abs(low), abs(high)) or 0.5
    return (low, high) if high - low > 1e-3 * margin else (low - margin, high + margin)


def _trace(curve: Curves, view: tuple[float, float]) -> tuple[Floats, Floats] | None:
    """Points along a density, or None if it is too narrow to be seen as a curve."""
    if curve.sd < _SPIKE * (view[1] - view[0]):
        return None
    low, high = np.clip(_extent(curve, 2 * _REACH), *view)
    edges = np.union1d(np.linspace(low, high, 401), np.linspace(*view, 401))
    x = (edges[:-1] + edges[1:]) / 2
    return x, curve.frozen().pdf(x)


def _histograms(ax: Any, prior: Curves, mle: Floats, shrunk: Floats) -> None:
    """The prior over the groups' estimates before and after shrinking."""
    both = np.concatenate([mle, shrunk])
    # A few wild estimates would squeeze the rest into one bin.
    inner = np.quantile(both, [0.0025, 0.9975])
    margin = 0.1 * (inner[1] - inner[0]) or float(np.max(prior.sd))
    view = _with_width(*np.clip(inner + margin * np.array([-1, 1]), *prior.support))
    edges = np.linspace(*view, int(np.clip(2 * np.sqrt(len(shrunk)), 10, 60)) + 1)
    width = edges[1] - edges[0]

    pooled = bool(np.ptp(shrunk) < _SPIKE * (view[1] - view[0]))
    spike = np.ndim(prior.sd) == 0 and prior.sd < _SPIKE * (view[1] - view[0])
    peaks = []
    if spike:
        ax.axvline(prior.mean, label="Prior", **_STYLES["Prior"])
    else:
        x, density = _average_density(prior, view)
        ax.plot(x, density, label="Prior", **_STYLES["Prior"])
        peaks.append(min(density.max(), 1 / np.min(prior.sd), 1 / width))

    for name, label, values in (
        ("Likelihood", "Own estimates", mle),
        ("Posterior", "Posterior means", shrunk),
    ):
        if name == "Posterior" and pooled:
            ax.axvline(shrunk[0], label=label, **_STYLES[name])
        elif len(values):
            heights = np.histogram(values, edges)[0] / (len(values) * width)
            ax.stairs(heights, edges, label=label, **_STYLES[name])
            ax.stairs(heights, edges, fill=True, color=_STYLES[name]["color"], alpha=0.15)
            peaks.append(heights.max())
    ax.set(xlim=view, ylim=(0, 1.05 * max(peaks, default=1 / width)), yticks=[])
    if hidden := np.count_nonzero((both < view[0]) | (both > view[1])):
        note = {"ha": "right", "va": "top", "color": "0.35", "fontsize": "small"}
        ax.text(1, 0.98, f"{hidden:,} out of view", transform=ax.transAxes, **note)


def _average_density(prior: Curves, view: tuple[float, float]) -> tuple[Floats, Floats]:
    """The prior, or the average of the groups' own, from probabilities so that none is missed."""
    order = np.argsort(np.broadcast_arrays(prior.mean, prior.sd)[0], axis=None)
    sample = prior[order[:: 1 + len(order) // _PRIORS_AVERAGED]]
    edges = np.linspace(*view, 401)
    below = sample.frozen().cdf(edges[:, None]).mean(axis=1)
    return (edges[:-1] + edges[1:]) / 2, np.diff(below) / np.diff(edges)
