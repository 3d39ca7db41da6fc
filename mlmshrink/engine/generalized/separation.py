"""Finding the coefficients whose estimates are infinite."""

import numpy as np
from scipy import linalg, optimize, sparse

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.dense import triangular_root
from mlmshrink.engine.generalized.families import Outcome

# Newton's method leaves a separated row far less than this from its observed bound.
_AT_BOUND = 1e-5
_ZERO = 1e-7


def separating_directions(outcome: Outcome, fixed: Floats, eta: Floats) -> Floats:
    """A basis, p × directions, of the changes of β that only separated rows respond to.

    Rows are separated if some change moves them all towards the bounds at which they were
    observed, and moves no other row. Only those fitted close to their bounds can be.
    """
    counts, mean, nothing = outcome.counts[0], outcome.link.mean(eta), np.zeros((len(fixed), 0))
    signs = 1.0 * (outcome.bounded & (counts == outcome.trials) & (mean > 1 - _AT_BOUND))
    signs -= (counts == 0) & (mean < _AT_BOUND)
    if not signs.any() or not len(fixed):
        return nothing
    sizes = np.linalg.norm(fixed, axis=1)
    columns = fixed / sizes[:, None]
    if not (free := _unseen(columns, signs == 0)).size:
        return nothing

    # The most rows that can be moved together, by linear programming (Geyer 2009).
    suspects = np.flatnonzero(signs)
    loads = (free.T @ columns[:, suspects] * signs[suspects]).T
    lengths = np.linalg.norm(loads, axis=1, keepdims=True)
    loads *= (lengths > _ZERO * lengths.max()) / np.maximum(lengths, 1e-300)
    distinct, which = np.unique(loads.round(9), axis=0, return_inverse=True)
    count, width = distinct.shape
    moved = optimize.linprog(
        np.r_[np.zeros(width), -np.ones(count)],
        sparse.hstack([-distinct, sparse.eye_array(count)]),
        np.zeros(count),
        bounds=[(-1e6, 1e6)] * width + [(0, 1)] * count,
    ).x[width:]
    others = np.ones(len(eta), bool)
    others[suspects] = moved[which.ravel()] < 0.5
    return _unseen(columns, others) / sizes[:, None]


def _unseen(columns: Floats, rows: Flags) -> Floats:
    """The combinations of unit columns that vanish in some rows."""
    size = len(columns)
    triangle = triangular_root(np.r_[np.zeros((size, size)), columns[:, rows].T])
    _, values, axes = linalg.svd(triangle)
    return axes[values < _ZERO].T
