"""Finding the best optimum: where to start, and when one start is not enough."""

from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.faults import PerfectFit
from mlmshrink.engine.identify import require_identified, require_replicates
from mlmshrink.engine.newton import LEFTOVER, Descent, Report, descend
from mlmshrink.engine.problem import Problem

# Standard deviations, relative to the residual's, of the effects of standardised columns.
_FIRST_START = 0.5
_MORE_STARTS = (0.02, 20.0)
# Up to this work for a factorisation, more members in the batch cost little beside Python.
_CHEAP_WORK = 1e5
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
def search(problem: Problem, criterion: Criterion, report: Report) -> tuple[Optimum, Evaluation]:
    """The best optimum, and the criterion evaluated there."""
    if criterion.scale is None:
        require_replicates(problem.layout, problem.counts)
    typical_weight = np.exp(problem.log_weights / problem.nobs)
    unit = inverse_cholesky(problem.mean_squares[None] * typical_weight)[0].T
    cheap = problem.pattern.work <= _CHEAP_WORK
    sizes = np.array([_FIRST_START, *(_MORE_STARTS if cheap else ())])

    def checked_start() -> Evaluation:
        start = criterion.at(sizes[:, None, None] * unit)
        require_identified(start)
        return start

    descent = descend(checked_start(), report, hasty=not cheap)
    optimum, final = _best(criterion, descent)
    if not cheap and not _fell_as_predicted(descent, final):
        optimum, final = _best(criterion, descend(criterion.at(descent.lambdas), report))
    if criterion.scale is None and not final.rss[0] > _NO_RESIDUAL * problem.products.fixed[-1, -1]:
        raise PerfectFit("random")
    return optimum, final


def _best(criterion: Criterion, descent: Descent) -> tuple[Optimum, Evaluation]:
    # Among starts that reached one optimum, prefer one that knows it.
    best = int(np.argmin(descent.value + 1e-6 * ~descent.converged))
    optimum = Optimum(
        lambdas=descent.lambdas[best],
        zero=descent.zero[best],
        converged=bool(descent.converged[best]),
        gain=float(descent.gain[best]),
        iterations=descent.iterations,
    )
    return optimum, criterion.at(optimum.exact[None])


def _fell_as_predicted(descent: Descent, final: Evaluation) -> bool:
    """If a step falls by ρ times its predicted gain, (1 - ρ)² of that gain is left."""
    gain, miss = descent.gain[0], abs(descent.value[0] - final.value[0] - descent.gain[0])
    return bool(gain < LEFTOVER or max(miss - final.rounding[0], 0) ** 2 < LEFTOVER * gain)
