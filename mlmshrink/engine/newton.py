"""Newton's method with backtracking, for a batch of starting points at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.step import FLOOR, Step, exact_newton_point, move, newton_step

_MAX_ITERATIONS = 200
# A last step with this gain starts a ten-thousandth of a standard error from the optimum.
_TOLERANCE = 1e-8
# If no step at all lowers the criterion, a gain up to this is rounding error in the gradient.
_ROUNDING_GAIN = 1e-5
# Only a step with at most this gain may be the last without a gradient to confirm it.
_SMALL_GAIN = 0.05
# Within this gain of the optimum, the observed information is the better model.
_NEAR = 1.0
# Within this gain, the quadratic model tells where a member will end.
_ARRIVING = 0.01
# After this many iterations, a gain that shrinks more slowly than this calls for the exact Hessian.
_PATIENCE, _SLOW = 5, 0.15
# A refused step to a zero variance was mostly right to shrink it, so it is shortened less.
_SUFFICIENT_FALL, _BACKTRACK, _BACKTRACK_FROM_ZERO, _SHORTEST = 1e-4, 0.25, 0.85, 1e-6

Report = Callable[[float], None]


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


def leftover(criterion: Criterion) -> float:
    """What a hasty last step may leave of the criterion, which loses digits as the rows grow."""
    return max(1e-7, 1e-13 * criterion.nobs)


class _Paths:
    """Each member's step from its best point so far, and how much of that step to try."""

    def __init__(self, starts: Floats) -> None:
        count = len(starts)
        basis, origin, change = np.zeros((3, *starts.shape))
        value, gain, self.rate = np.full((3, count), np.inf)
        self.step = Step(basis, origin, change, value, np.zeros(count), gain)
        self.length = np.ones(count)
        self.lambdas, self.zero = starts, np.zeros(starts.shape[:2], bool)

    def judge(self, members: Ints, found: Step, rounding: Floats) -> None:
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

    def use_exact_hessian(self, criterion: Criterion, member: int) -> None:
        """Replace the step of a member that has just moved."""
        own = criterion.members(np.array([member]))
        if (lambdas := exact_newton_point(own, self.lambdas[member])) is not None:
            root = np.linalg.solve(self.step.basis[member], lambdas)
            self.step.change[member] = root @ root.T - self.step.origin[member]
            self.step.slope[member] = 0


def descend(
    point: Evaluation,
    report: Report = lambda _: None,
    *,
    hasty: bool = False,
    to_beat: float = np.inf,
) -> Descent:
    """Minimise from each member of ``point``, reporting the best value after each iteration.

    If all share one response, a member is given up once it is clear that it will not beat
    the best one, or ``to_beat``.
    With ``hasty``, one stops when its rate of convergence leaves less than `leftover` after
    the next step. That saves a gradient, and the caller must check the step's fall.
    """
    criterion, paths = point.criterion, _Paths(point.lambdas)
    step, active = paths.step, np.arange(len(point.lambdas))
    for iteration in range(1, _MAX_ITERATIONS + 1):
        paths.judge(active, newton_step(point, step.gain[active] < _NEAR), point.rounding)
        del point  # Frees its factor before the next is made.
        report(min(float(step.value.min()), to_beat))

        stuck = paths.length < _SHORTEST
        converged = step.gain < np.where(stuck, _ROUNDING_GAIN, _TOLERANCE)
        if hasty:
            converged |= (step.gain < _SMALL_GAIN) & (step.gain * paths.rate < leftover(criterion))
        searching = ~(converged | stuck) & (step.value < np.inf) & (iteration < _MAX_ITERATIONS)
        if searching.any() and criterion.one_response:
            searching &= ~_outclassed(step, to_beat)
        if iteration >= _PATIENCE:
            crawling = (paths.rate > _SLOW) & (step.gain < _NEAR) & (paths.length == 1)
            for member in np.flatnonzero(searching & crawling):
                paths.use_exact_hessian(criterion, int(member))

        taken = paths.length * (searching | (converged & ~stuck))
        covariance = step.origin + taken[:, None, None] * step.change
        paths.lambdas, paths.zero = move(criterion.layout, step.basis, covariance)
        if not len(active := np.flatnonzero(searching)):
            break
        point = criterion.members(active).at(paths.lambdas[active])  # noqa: F841
    return Descent(paths.lambdas, paths.zero, step.value, step.gain, converged, iteration)


def _outclassed(step: Step, to_beat: float) -> Flags:
    """The members that are about to arrive at the best known value, or at a worse one."""
    leader = step.value.argmin()
    best = min(to_beat, step.value[leader] - step.gain[leader])
    outclassed = (step.gain < _ARRIVING) & (step.value - best > 0.8 * step.gain)
    outclassed[leader] &= step.value[leader] > to_beat
    return outclassed
