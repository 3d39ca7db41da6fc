"""Finding the best optimum of a criterion."""

from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.faults import PerfectFit
from mlmshrink.engine.identify import require_identified, require_replicates
from mlmshrink.engine.newton import Report, descend, leftover
from mlmshrink.engine.paths import Descent
from mlmshrink.engine.problem import Problem
from mlmshrink.engine.starts import Starts

# Criteria closer than this are taken to be one optimum.
SAME_CRITERION = 1e-6
# With less than this share of the response's variation left, r² has three digits or fewer.
_NO_RESIDUAL = 1e-13


@dataclass(frozen=True)
class Optimum:
    """The estimate of Λ in the working basis, and the evidence for it.

    Attributes
    ----------
    lambdas, zero
        The K × K matrix, with small stand-ins in the columns that ``zero`` marks.
    gain
        The fall in the criterion that the last Newton step predicted.
    """

    lambdas: Floats
    zero: Flags
    converged: bool
    gain: float
    iterations: int

    @property
    def exact(self) -> Floats:
        """Λ with its zeros."""
        return self.lambdas * ~self.zero


# A trial point may overflow or lose its factor. It then has a NaN criterion and is rejected.
@np.errstate(all="ignore")
def search(
    problem: Problem, criterion: Criterion, report: Report, pilot: Floats | None = None
) -> tuple[Optimum, Evaluation]:
    """The best optimum, and the criterion evaluated there.

    ``pilot`` is the estimate from a part of the rows, which also shows the model to be identified.
    """
    if criterion.scale is None:
        require_replicates(problem.layout, problem.counts)
    starts = Starts(problem, criterion)

    def first() -> Evaluation:
        if pilot is not None:
            return criterion.at(pilot[None])
        start = criterion.at(starts.first())
        require_identified(start)
        return start

    descent = descend(first(), report, hasty=not starts.many)
    optimum, final = best_end(criterion, descent)
    if not starts.many and not _fell_as_predicted(descent, final):
        optimum, final = best_end(criterion, descend(criterion.at(descent.lambdas), report))

    more = starts.more(final, optimum.lambdas, optimum.zero, optimum.iterations)
    rounds = [more] if starts.many and len(more) else list(more[:, None])
    for batch in rounds:
        descent = descend(criterion.at(batch), report, to_beat=final.value[0])
        if descent.value.min() < final.value[0] - SAME_CRITERION:
            optimum, final = best_end(criterion, descent)
            if starts.many and batch is more:
                rounds.append(starts.third_round(optimum.lambdas, optimum.zero))
    if criterion.scale is None and not final.rss[0] > _NO_RESIDUAL * problem.products.fixed[-1, -1]:
        raise PerfectFit("random")
    return optimum, final


def best_member(descent: Descent) -> int:
    """Among starts that reached one optimum, the best is one that knows it."""
    return int(np.argmin(descent.value + SAME_CRITERION * ~descent.converged))


def descent_end(descent: Descent, member: int) -> Optimum:
    """Where one member ended."""
    return Optimum(
        lambdas=descent.lambdas[member],
        zero=descent.zero[member],
        converged=bool(descent.converged[member]),
        gain=float(descent.gain[member]),
        iterations=descent.iterations,
    )


def best_end(criterion: Criterion, descent: Descent) -> tuple[Optimum, Evaluation]:
    """The best member's optimum, and the criterion evaluated there."""
    optimum = descent_end(descent, best_member(descent))
    return optimum, criterion.at(optimum.exact[None])


def _fell_as_predicted(descent: Descent, final: Evaluation) -> bool:
    """If a step falls by ρ times its predicted gain, (1 - ρ)² of that gain is left."""
    gain, miss = descent.gain[0], abs(descent.value[0] - final.value[0] - descent.gain[0])
    allowed = leftover(final.criterion)
    return bool(gain < allowed or max(miss - final.rounding[0], 0) ** 2 < allowed * gain)
