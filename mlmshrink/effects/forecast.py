"""What a series' residuals say of its residual at another time."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.serial.structure import correlations
from mlmshrink.fitting.residual_cov import SerialCov
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import new_series
from mlmshrink.formula.table import Table


class Neighbours(NamedTuple):
    """The fitted rows before and after each new one. In an AR(1) series, no others matter.

    Attributes
    ----------
    positions, weights
        2 × rows. The new residual's mean is the weighted sum of theirs.
    left
        The share of its variance that remains.
    """

    positions: Ints
    weights: Floats
    left: Floats


def neighbours(fit: Fitted, table: Table, complete: Flags, variances: Floats) -> Neighbours:
    """For a table's complete rows, whose residuals have these variances over σ²."""
    fitted = (cov := fit.residual_cov).series(fit.rows)
    if not isinstance(cov, SerialCov) or not cov.correlated:
        raise ValueError("forecast=True needs a model with correlation=mlm.AR1(time=, within=).")
    times, series = (values[complete] for values in new_series(cov.learnt, table))
    known = np.flatnonzero(~np.isnan(times))
    old = (
        pd.DataFrame({"time": fitted.times, "series": fitted.series})
        .sort_values("time")
        .reset_index()
    )
    new = pd.DataFrame({"time": times, "series": series}).iloc[known].sort_values("time")

    positions, gaps = np.zeros((2, len(times)), int), np.full((2, len(times)), np.inf)
    for side, direction in enumerate(("backward", "forward")):
        found = pd.merge_asof(
            new, old, "time", by="series", direction=direction, allow_exact_matches=not side
        )["index"]
        ours, theirs = new.index[found.notna()], found.dropna().to_numpy(int)
        positions[side, ours] = theirs
        pair = np.sort([times[ours], fitted.times[theirs]], axis=0)
        gaps[side, ours] = cov.learnt.steps_between(*pair)
    x = cov.psi[0]
    if x < 0 and not np.allclose(gaps, gaps.round(), rtol=0, atol=0.01):
        raise ValueError(
            f"A negative correlation is defined only at whole steps of {cov.learnt.step_text} in "
            f"{cov.learnt.time!r}. Give times on that grid."
        )
    phi, rest = correlations(x, gaps.round() if x < 0 else gaps)
    between = 1 - (phi[0] * phi[1]) ** 2
    sds = np.sqrt(variances / cov.variances(fit.rows)[positions])
    return Neighbours(positions, phi * rest[::-1] / between * sds, rest[0] * rest[1] / between)
