"""Newton's method with backtracking, for a batch of starting points at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.criterion import Evaluation
from mlmshrink.engine.step import move, newton_step

_MAX_ITERATIONS = 200
# A last step with this gain starts a ten-thousandth of a standard error from the optimum.
_TOLERANCE = 1e-8
# What may be left of the criterion after a last step that was predicted, not observed.
LEFTOVER = 1e-7
_SMALL_GAIN = 1e-3
# Within this gain of the optimum, the observed information is the better model.
_NEAR = 1.0
_SUFFICIENT_FALL, _BACKTRACK, _SHORTEST = 1e-4, 0.25, 1e-6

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


def descend(point: Evaluation, report: Report, *, hasty: bool = False) -> Descent:
    """Minimise from each member of ``point``, reporting the best value after each iteration.

    With ``hasty``, stop when the rate of convergence so far leaves less than ``LEFTOVER`` after
    the next step. That saves a gradient, and the caller must check the step's fall.
    """
    criterion, count = point.criterion, len(point.lambdas)
    basis, origin, change = np.zeros((3, *point.lambdas.shape))
    value, gain, rate = np.full((3, count), np.inf)
    slope, length = np.zeros(count), np.ones(count)
    active, iterations = np.arange(count), 0
    while True:
        step = newton_step(point, gain[active] < _NEAR)
        wanted = value[active] + _SUFFICIENT_FALL * (length * slope)[active] + point.rounding
        better = step.value < wanted
        del point
        moved = active[better]
        length[active] *= _BACKTRACK
        length[moved] = 1
        if iterations:
            rate[moved] = step.gain[better] / gain[moved]
        for kept, new in zip((basis, origin, change, value, slope, gain), step, strict=True):
            kept[moved] = new[better]
        iterations += 1
        report(value.min())

        converged = gain < _TOLERANCE
        if hasty:
            converged |= (gain < _SMALL_GAIN) & (gain * rate < LEFTOVER)
        searching = ~converged & (length > _SHORTEST) & (value < np.inf)
        searching &= iterations < _MAX_ITERATIONS
        taken = length * (converged | searching)
        lambdas, zero = move(criterion.layout, basis, origin + taken[:, None, None] * change)
        if not searching.any():
            return Descent(lambdas, zero, value, gain, converged, iterations)
        active = np.flatnonzero(searching)
        point = criterion.at(lambdas[active])
