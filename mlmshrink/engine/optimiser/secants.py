"""Correcting a Hessian by the last few steps' changes of the gradient."""

import math

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.dense import product, times
from mlmshrink.engine.jit import fortran, kernel
from mlmshrink.engine.optimiser.cone import Cone, congruence_map, to_vector

_MEMORY = 8
# Across a larger change of the reliabilities, a secant says little about the curvature here.
_LONG = 0.2


class Secants:
    """Each member's last points and their gradients, in the working covariance itself."""

    def __init__(self, cone: Cone, count: int, size: int) -> None:
        self._cone = cone
        # Members × (memory and the trial) × (the point and its gradient) × parameters.
        self._history = np.full((count, _MEMORY + 1, 2, size), np.nan)

    def correct(
        self, members: Ints, lambdas: Floats, basis: Floats, origin: Floats, model: Floats
    ) -> None:
        """Apply BFGS's update for each step that led to these points.

        ``model`` has the gradient above the Hessian, in the coordinates of ``basis``.
        """
        m, k, size = self._cone.n_parameters, self._cone.n_columns, origin.shape[1]
        scratch = np.empty((2, k, k)), np.empty((3, m, m)), np.empty((_MEMORY + 1, 2, size))
        entries = self._cone.entries
        _correct(entries, self._history, members, lambdas, basis, origin, model, *scratch)

    def keep(self, moved: Ints | Flags) -> None:
        """Remember the trials of the members that moved to them."""
        self._history[moved, :-1] = self._history[moved, 1:]


@kernel(vectorised=False)
def _correct(
    entries: Ints, histories: Floats, members: Ints, lambdas: Floats, bases: Floats,
    origins: Floats, models: Floats, corners: Floats, maps: Floats, pairs: Floats,
) -> None:  # fmt: skip
    m, k, size = len(entries), bases.shape[1], origins.shape[1]
    outward, inward, modelled, work = maps[0], maps[1], pairs[_MEMORY, 0], pairs[_MEMORY, 1]
    for member in range(len(members)):
        history, hessian, inverse = histories[members[member]], models[member, 1:], corners[1]
        for i in range(k):
            for j in range(k):
                corners[0, i, j], inverse[i, j] = bases[member, i, j], i == j
        fortran("dgesv", (k, k, corners[0], max(k, 1), work, inverse, max(k, 1)))
        congruence_map(outward, bases[member], entries)
        congruence_map(inward, inverse, entries)
        for i in range(size):
            history[_MEMORY, 0, i] = origins[member, i]
            history[_MEMORY, 1, i] = models[member, 0, i] * (i >= m)
        for i in range(m):
            for j in range(m):
                history[_MEMORY, 1, i] += inward[j, i] * models[member, 0, j]
                maps[2, i, j] = outward[j, i]
        product(inverse, lambdas[member], lambdas[member])
        to_vector(history[_MEMORY, 0], inverse, entries)

        # Go back until a step is too long, and then update from the oldest one onwards.
        oldest, usable = _MEMORY, True
        while usable and oldest:
            for part in range(2):
                for i in range(size):
                    work[i] = history[oldest, part, i] - history[oldest - 1, part, i]
                    pairs[oldest - 1, part, i] = work[i]
                times(pairs[oldest - 1, part], maps[1 + part], work)
            for i in range(size):
                usable &= abs(pairs[oldest - 1, 0, i]) < (_LONG if i < m else math.inf)
                usable &= math.isfinite(pairs[oldest - 1, 1, i])
            oldest -= usable
        for pair in range(oldest, _MEMORY):
            step, change = pairs[pair, 0], pairs[pair, 1]
            expected, found = times(modelled, hessian, step), 0.0
            for i in range(size):
                found += change[i] * step[i]
            # Powell's damping keeps the matrix positive definite.
            damped = max(found, 0.2 * expected)
            for i in range(size if damped > found else 0):
                change[i] += (modelled[i] - change[i]) * (damped - found) / (expected - found)
            for i in range(size if expected > 1e-12 else 0):
                plus, minus = change[i] / damped, modelled[i] / expected
                for j in range(size):
                    hessian[i, j] += plus * change[j] - minus * modelled[j]
