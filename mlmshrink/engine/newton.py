"""Newton's method with backtracking, for a batch of starting points at once."""

from collections.abc import Callable

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.paths import MAX_ITERATIONS, NEAR, Descent, Paths
from mlmshrink.engine.step import exact_newton_points, newton_step

# Only a step with at most this gain may be the last without a gradient to confirm it.
_SMALL_GAIN = 0.05
# After this many iterations, a gain that shrinks more slowly than this calls for the exact Hessian.
_PATIENCE, _SLOW = 5, 0.15

Report = Callable[[float], None]


def leftover(criterion: Criterion) -> float:
    """What a hasty last step may leave of the criterion, which loses digits as the rows grow."""
    return max(1e-7, 1e-13 * criterion.nobs)


def descend(
    point: Evaluation,
    report: Report = lambda _: None,
    *,
    hasty: bool = False,
    to_beat: Floats | float = np.inf,
) -> Descent:
    """Minimise from each member of ``point``, reporting the best value after each iteration.

    If all share one response, a member is given up once it is clear that it will not beat
    the best one, or ``to_beat``. With an array of those, that holds for each run of members.
    With ``hasty``, one stops when its rate of convergence leaves less than `leftover` after
    the next step. That saves a gradient, and the caller must check the step's fall.
    """
    criterion, paths = point.criterion, Paths(point.lambdas)
    step, active = paths.step, np.arange(len(point.lambdas))
    lowest = float(np.min(to_beat))
    rivals = to_beat if criterion.one_response or np.ndim(to_beat) else None
    for iteration in range(1, MAX_ITERATIONS + 1):
        paths.judge(active, newton_step(point, step.gain[active] < NEAR), point.rounding)
        del point  # Frees its factor before the next is made.
        report(min(float(step.value.min()), lowest))

        converged = paths.converged()
        if hasty:
            converged |= (step.gain < _SMALL_GAIN) & (step.gain * paths.rate < leftover(criterion))
        searching = paths.searching(converged, iteration, rivals)
        if iteration >= _PATIENCE and len(
            slow := np.flatnonzero(searching & paths.crawling(_SLOW))
        ):
            lambdas, better = exact_newton_points(criterion.members(slow), paths.lambdas[slow])
            paths.aim(slow[better], lambdas[better])

        paths.advance(criterion.layout, searching, converged)
        if not len(active := np.flatnonzero(searching)):
            break
        point = criterion.members(active).at(paths.lambdas[active])  # noqa: F841
    return paths.descent(converged, iteration)
