"""The bookkeeping of a batch of searches that each backtrack on their own."""

from dataclasses import dataclass, replace

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals, transposed
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.step import FLOOR, Step, move

MAX_ITERATIONS = 200
_OWN = ("lambdas", "zero", "value", "gain", "converged")
# A last step with this gain starts a ten-thousandth of a standard error from the optimum.
_TOLERANCE = 1e-8
# If no step at all lowers the criterion, a gain up to this is rounding error in the gradient.
_ROUNDING_GAIN = 1e-5
# Within this gain of the optimum, the observed information is the better model.
NEAR = 1.0
# Within this gain, the quadratic model tells where a member will end.
_ARRIVING = 0.01
# A refused step to a zero variance was mostly right to shrink it, so it is shortened less.
_SUFFICIENT_FALL, _BACKTRACK, _BACKTRACK_FROM_ZERO, _SHORTEST = 1e-4, 0.25, 0.85, 1e-6


@dataclass(frozen=True)
class Descent:
    """Where each member of a batch ended, one step beyond the last point that was evaluated.

    Attributes
    ----------
    lambdas, zero
        Λ, and which of its columns stand for a zero variance.
    value, gain
        The criterion at the last evaluated point, and the fall predicted from there.
    """

    lambdas: Floats
    zero: Flags
    value: Floats
    gain: Floats
    converged: Flags
    iterations: int

    def members(self, chosen: Ints) -> "Descent":
        """A copy of some members."""
        return replace(self, **{name: getattr(self, name)[chosen] for name in _OWN})

    def put(self, chosen: Ints, other: "Descent") -> None:
        """Replace some members by all of another descent's."""
        for name in _OWN:
            getattr(self, name)[chosen] = getattr(other, name)


class Paths:
    """Each member's step from its best point so far, and how much of that step to try."""

    def __init__(self, starts: Floats) -> None:
        count = len(starts)
        basis, origin, change = np.zeros((3, *starts.shape))
        value, gain, self.rate = np.full((3, count), np.inf)
        self.step = Step(basis, origin, change, value, np.zeros(count), gain)
        self.length = np.ones(count)
        self.lambdas, self.zero = starts, np.zeros(starts.shape[:2], bool)

    def judge(self, members: Ints, found: Step, rounding: Floats) -> Flags:
        """Move the members whose trial was good enough, and shorten the others' steps."""
        old = self.step
        wanted = old.value + _SUFFICIENT_FALL * self.length * old.slope
        better = found.value < wanted[members] + rounding
        if not better.all():
            closed = self.zero.sum(axis=1) > (diagonals(old.origin) < FLOOR).sum(axis=1)
            shorter = np.where(closed & (self.length == 1), _BACKTRACK_FROM_ZERO, _BACKTRACK)
            self.length[members] *= shorter[members]
            members, found = members[better], Step(*(field[better] for field in found))
        before = old.gain[members]
        self.rate[members] = np.where(before < np.inf, found.gain / before, np.inf)
        self.length[members] = 1
        for kept, new in zip(old, found, strict=True):
            kept[members] = new
        return better

    def converged(self) -> Flags:
        """The members whose step predicts no gain."""
        return self.step.gain < np.where(self.length < _SHORTEST, _ROUNDING_GAIN, _TOLERANCE)

    def searching(self, converged: Flags, iteration: int, to_beat: Floats | float | None) -> Flags:
        """The members that go on. They compete in runs, one for each value of ``to_beat``."""
        going = ~converged & (self.length >= _SHORTEST) & (self.step.value < np.inf)
        going &= iteration < MAX_ITERATIONS
        return going & ~self._outclassed(to_beat) if to_beat is not None and going.any() else going

    def crawling(self, slow: float) -> Flags:
        """The members that have just moved, near the optimum, at more than this rate."""
        return (self.rate > slow) & (self.step.gain < NEAR) & (self.length == 1)

    def aim(self, members: Ints, lambdas: Floats) -> None:
        """Replace some members' steps by those to Λ that are known to be better."""
        roots = np.linalg.solve(self.step.basis[members], lambdas)
        self.step.change[members] = roots @ transposed(roots) - self.step.origin[members]
        self.step.slope[members] = 0

    def advance(self, layout: Layout, searching: Flags, converged: Flags) -> Floats:
        """Put Λ at each member's next trial, or its end, and return the share of its step."""
        taken = self.length * (searching | (converged & (self.length >= _SHORTEST)))
        covariance = self.step.origin + taken[:, None, None] * self.step.change
        self.lambdas, self.zero = move(layout, self.step.basis, covariance)
        return taken

    def descent(self, converged: Flags, iterations: int) -> Descent:
        """The ends."""
        step = self.step
        return Descent(self.lambdas, self.zero, step.value, step.gain, converged, iterations)

    def _outclassed(self, to_beat: Floats | float) -> Flags:
        """The members that are about to arrive at the best known value, or at a worse one."""
        value, gain = (
            field.reshape(np.size(to_beat), -1) for field in (self.step.value, self.step.gain)
        )
        leaders = np.arange(len(value)), value.argmin(axis=1)
        best = np.minimum(to_beat, value[leaders] - gain[leaders])[:, None]
        outclassed = (gain < _ARRIVING) & (value - best > 0.8 * gain)
        outclassed[leaders] &= value[leaders] > to_beat
        return outclassed.ravel()
