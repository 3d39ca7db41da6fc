"""The bookkeeping of a batch of searches that each backtrack on their own."""

import math
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.optimiser.cone import Cone
from mlmshrink.engine.optimiser.coordinates import FLOOR, principal_roots

# A last step with this gain starts a ten-thousandth of a standard error from the optimum.
_TOLERANCE = 1e-8
# If no step at all lowers the criterion, a gain is rounding error up to the first of these, and up
# to the second if the criterion's own rounding error is as large.
_ROUNDING_GAIN, _MOST_ROUNDING = 1e-5, 1e-3
# Within this gain of the optimum, the observed information is the better model.
NEAR = 1.0
# Within this gain, the quadratic model tells where a member will end.
_ARRIVING = 0.01
# A refused step to a zero variance was mostly right to shrink it, so it is shortened less.
_SUFFICIENT_FALL, _BACKTRACK, _BACKTRACK_FROM_ZERO, _SHORTEST = 1e-4, 0.25, 0.85, 1e-6


class Step(NamedTuple):
    """A Newton step for each member of a batch.

    Attributes
    ----------
    origin, change
        The coordinates of the covariance in ``basis``, followed by any auxiliary parameters.
    value, slope
        The criterion at the origin, and its derivative along the step.
    gain
        The fall that the quadratic model predicts, or NaN if there is no model. It is zero only
        where the gradient vanishes inside the cone and points outwards on its boundary.
    """

    basis: Floats
    origin: Floats
    change: Floats
    value: Floats
    slope: Floats
    gain: Floats


class Paths:
    """Each member's step from its best point so far, and how much of that step to try.

    Attributes
    ----------
    lambdas, zero, auxiliary
        The next trial, or the end: Λ, its columns that stand for zeros, and the other parameters.
    length, rate
        The share of the step to try, and the ratio of its gain to that of the step before.
    """

    def __init__(self, cone: Cone, lambdas: Floats, auxiliary: Floats) -> None:
        count, size = len(lambdas), cone.n_parameters + auxiliary.shape[1]
        self._cone, self.lambdas, self.auxiliary = cone, lambdas, auxiliary
        self.zero = np.zeros((count, cone.n_columns), bool)
        self.converged, self.searching = np.zeros(count, bool), np.ones(count, bool)
        initial = np.array([1, np.inf, 0, _TOLERANCE, np.inf, 0, np.inf])[:, None].repeat(count, 1)
        self.length, self.rate, self._taken, self._tolerance, value, slope, gain = initial
        vectors = np.zeros((2, count, size))
        self.step = Step(np.zeros(lambdas.shape), vectors[0], vectors[1], value, slope, gain)

    def judge(self, members: Ints, found: Step, rounding: Floats) -> Flags:
        """Move the members whose trial was good enough, and shorten the others' steps."""
        better = np.empty(len(members), bool)
        _judge(
            self._cone.entries, *self.step, *found, members, rounding,
            self.zero, self.length, self.rate, self._tolerance, better,
        )  # fmt: skip
        return better

    def settle(self, small_gain: float, leftover: float, to_beat: Floats, last: bool) -> None:
        """Decide which members have converged, and which go on.

        A step with under ``small_gain`` is the last if, at the rate so far, it leaves less than
        ``leftover``. The members compete in runs of one length, one for each of ``to_beat``.
        """
        _settle(
            self.step.value, self.step.gain, self.length, self.rate, small_gain, leftover,
            self._tolerance, to_beat, last, self.converged, self.searching, self._taken,
        )  # fmt: skip

    def crawling(self, slow: float) -> Flags:
        """The members that go on, and have just moved near the optimum at more than this rate."""
        return self.searching & (self.rate > slow) & (self.step.gain < NEAR) & (self.length == 1)

    def aim(self, members: Ints, lambdas: Floats, auxiliary: Floats) -> None:
        """Replace some members' steps by those to points that are known to be better."""
        roots = np.linalg.pinv(self.step.basis[members]) @ lambdas
        target = np.hstack([self._cone.to_vector(roots @ transposed(roots)), auxiliary])
        self.step.change[members] = target - self.step.origin[members]
        self.step.slope[members] = 0

    def advance(self) -> None:
        """Go to each member's next trial, or to its end."""
        places = self.step.origin + self._taken[:, None] * self.step.change
        self.lambdas, self.zero = principal_roots(self._cone, self.step.basis, places)
        self.auxiliary = places[:, self._cone.n_parameters :]


@kernel(vectorised=False)
def _judge(
    entries: Ints,
    basis: Floats, origin: Floats, change: Floats, value: Floats, slope: Floats, gain: Floats,
    new_basis: Floats, new_origin: Floats, new_change: Floats,
    new_value: Floats, new_slope: Floats, new_gain: Floats,
    members: Ints, rounding: Floats, zero: Flags, length: Floats, rate: Floats,
    tolerance: Floats, better: Flags,
) -> None:  # fmt: skip
    for new in range(len(members)):
        old = members[new]
        wanted = value[old] + _SUFFICIENT_FALL * length[old] * slope[old] + rounding[new]
        better[new] = new_value[new] < wanted and math.isfinite(new_gain[new] + new_value[new])
        if not better[new]:
            closed = 0
            for entry in range(len(entries)):
                if entries[entry, 0] == entries[entry, 1]:
                    closed += zero[old, entries[entry, 0]] - (origin[old, entry] < FLOOR)
            length[old] *= _BACKTRACK_FROM_ZERO if closed > 0 and length[old] == 1 else _BACKTRACK
            if length[old] < _SHORTEST:
                tolerance[old] = max(_ROUNDING_GAIN, min(rounding[new], _MOST_ROUNDING))
            continue
        rate[old] = new_gain[new] / gain[old] if gain[old] < math.inf else math.inf
        value[old], slope[old], gain[old] = new_value[new], new_slope[new], new_gain[new]
        length[old] = 1.0
        for i in range(origin.shape[1]):
            origin[old, i], change[old, i] = new_origin[new, i], new_change[new, i]
        for i in range(basis.shape[1]):
            for j in range(basis.shape[1]):
                basis[old, i, j] = new_basis[new, i, j]


@kernel(vectorised=False)
def _settle(
    value: Floats, gain: Floats, length: Floats, rate: Floats, small_gain: float, leftover: float,
    tolerance: Floats, to_beat: Floats, last: bool,
    converged: Flags, searching: Flags, taken: Floats,
) -> None:  # fmt: skip
    size = len(value) // len(to_beat)
    for run in range(len(to_beat)):
        leader = run * size
        for i in range(run * size, (run + 1) * size):
            leader = i if value[i] < value[leader] else leader
        best = min(to_beat[run], value[leader] - gain[leader])
        for i in range(run * size, (run + 1) * size):
            stuck = length[i] < _SHORTEST
            hasty = gain[i] < small_gain and gain[i] * rate[i] < leftover
            converged[i] = gain[i] < tolerance[i] or hasty
            # It is about to arrive at the best known value, or at a worse one.
            outclassed = gain[i] < _ARRIVING and value[i] - best > 0.8 * gain[i]
            outclassed &= i != leader or value[i] > to_beat[run]
            searching[i] = not (converged[i] | stuck | outclassed | last) and value[i] < math.inf
            taken[i] = length[i] * (searching[i] | (converged[i] & (not stuck)))
