"""What a series' residuals say of its residual at another place."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.residuals.correlations import Decaying
from mlmshrink.engine.residuals.series import Positions
from mlmshrink.engine.residuals.structure import Structure
from mlmshrink.engine.residuals.whitened import series_of
from mlmshrink.formula.residuals import Residuals
from mlmshrink.limits import require_memory


class Neighbours(NamedTuple):
    """The fitted rows that say something of each new one's residual.

    Attributes
    ----------
    positions, weights
        Neighbours × rows. The new residual's mean is the weighted sum of theirs.
    left
        The share of its variance that remains.
    """

    positions: Ints
    weights: Floats
    left: Floats


def neighbours(
    learnt: Residuals, structure: Structure, x: Floats, fitted: Positions, places: Floats,
    series: Ints,
) -> Neighbours:  # fmt: skip
    """For rows of unit variance at new places, where the correlation has the parameters x."""
    if structure.correlation.markov:
        return _adjacent(learnt, structure, x[0], fitted, places, series)
    return _whole_series(structure, x, fitted, places, series)


def _adjacent(
    learnt: Residuals,
    structure: Structure,
    x: float,
    fitted: Positions,
    places: Floats,
    series: Ints,
) -> Neighbours:
    """The rows before and after each new one. In an AR(1) series, no others matter."""
    (times,), (earlier,), correlation = places, fitted.places, structure.correlation
    assert isinstance(correlation, Decaying)
    old = pd.DataFrame({"time": earlier, "series": fitted.series}).sort_values("time").reset_index()
    new = pd.DataFrame({"time": times, "series": series})[series >= 0].sort_values("time")
    positions, gaps = np.zeros((2, len(times)), int), np.full((2, len(times)), np.inf)
    for side, direction in enumerate(("backward", "forward")):
        found = pd.merge_asof(
            new, old, "time", by="series", direction=direction, allow_exact_matches=not side
        )["index"]
        ours, theirs = new.index[found.notna()], found.dropna().to_numpy(int)
        positions[side, ours] = theirs
        gaps[side, ours] = learnt.steps_between(*np.sort([times[ours], earlier[theirs]], axis=0))
    if x < 0 and not np.allclose(gaps, gaps.round(), rtol=0, atol=0.01):
        raise ValueError(
            f"A negative correlation is defined only at whole steps of {learnt.step_text} in "
            f"{learnt.axes[0]!r}. Give times on that grid."
        )
    phi, rest, _ = correlation.across(x, gaps.round() if x < 0 else gaps)
    between = 1 - (phi[0] * phi[1]) ** 2
    return Neighbours(positions, phi * rest[::-1] / between, rest[0] * rest[1] / between)


def _whole_series(
    structure: Structure, x: Floats, fitted: Positions, places: Floats, series: Ints
) -> Neighbours:
    """All rows of each new one's series. The n-th new rows of all series are solved for at once."""
    ordered, known = series_of(structure, fitted), np.flatnonzero(series >= 0)
    whitening = ordered.at(structure.joined(x))
    first, lengths = np.empty((2, len(ordered.bounds) - 1), int)
    codes = ordered.positions.series[ordered.bounds[:-1]]
    first[codes], lengths[codes] = ordered.bounds[:-1], np.diff(ordered.bounds)
    shape = lengths[series[known]].max(initial=1), len(series)
    what = f"Forecasting {shape[1]:,} rows from series of {shape[0]:,}"
    require_memory(100.0 * shape[0] * shape[1], what, "Forecast fewer at a time.")
    near = Neighbours(np.zeros(shape, int), np.zeros(shape), np.ones(len(series)))
    if not len(known):
        return near

    depth, new = np.nonzero(np.arange(shape[0])[:, None] < lengths[series[known]])
    turn = pd.Series(series[known]).groupby(series[known]).cumcount().to_numpy()[new]
    rows, columns = (
        first[series[new := known[new]]] + depth,
        np.zeros((turn.max() + 1, len(ordered.order))),
    )
    ends = places[:, new], ordered.positions.places[:, rows]
    columns[turn, rows] = structure.correlation.between(x[None], *ends)[0]
    weights = whitening.transposed(whitening.whiten(columns))[turn, rows]
    near.positions[depth, new], near.weights[depth, new] = ordered.order[rows], weights
    explained = np.bincount(new, weights * columns[turn, rows], len(series))
    return near._replace(left=np.maximum(1 - explained, 0))
