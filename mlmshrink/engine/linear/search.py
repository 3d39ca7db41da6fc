"""Finding the best optimum of a linear model's criterion, for one response or for many."""

from collections.abc import Callable

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.faults import PerfectFit
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.linear.identify import require_identified, require_replicates
from mlmshrink.engine.linear.newton import descend, leftover
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.optimiser.minimise import SAME_CRITERION, Descent, Optimum, Report
from mlmshrink.engine.rows.problem import Problem

# With less than this share of the response's variation left, r² has three digits or fewer.
_NO_RESIDUAL = 1e-13


def search(
    problem: Problem,
    criterion: Criterion,
    report: Report | None = None,
    pilot: Floats | None = None,
) -> tuple[Optimum, Evaluation]:
    """One response's best optimum and the criterion there, unless the model has no answer.

    ``pilot`` is the estimate from a part of the rows, which also shows the model to be identified.
    """
    if criterion.scale is None:
        require_replicates(problem.layout, problem.counts)
    starts = Starts(problem, criterion)

    def first() -> Evaluation:
        point = criterion.at(starts.first() if pilot is None else pilot[None])
        if pilot is None:
            require_identified(point)
        return point

    best, final = _search(criterion, starts, first, report)
    if criterion.scale is None and not final.rss[0] > _NO_RESIDUAL * problem.products.fixed[-1, -1]:
        raise PerfectFit("random")
    return best.optimum(0), final


def search_responses(problem: Problem, criterion: Criterion) -> tuple[Descent, Evaluation]:
    """Each response's best optimum, from the starts that its own fit would try."""
    starts = Starts(problem, criterion)
    each = len(lambdas := starts.first()) // criterion.n_responses
    owners = np.arange(criterion.n_responses).repeat(each)
    return _search(criterion, starts, lambda: criterion.members(owners).at(lambdas), None)


@np.errstate(all="ignore")
def search_replicates(
    problem: Problem, criterion: Criterion, truth: Floats
) -> tuple[Descent, Evaluation]:
    """The same for responses that were drawn from the model at Λ = ``truth``.

    The truth is a start that a real fit lacks, so only the members that fail or end on the
    boundary, where a second peak is likely, get another.
    """
    best = descend(criterion.at(truth[None].repeat(criterion.n_responses, axis=0)))
    if len(doubtful := np.flatnonzero(best.zero.any(axis=1) | ~best.converged)):
        _improve(criterion, best, *Starts(problem, criterion).from_afar(doubtful), None)
    return best, criterion.at(best.exact)


# A trial point may overflow or lose its factor. It then has a NaN criterion and is rejected.
@np.errstate(all="ignore")
def _search(
    criterion: Criterion, starts: Starts, first: Callable[[], Evaluation], report: Report | None
) -> tuple[Descent, Evaluation]:
    """``first`` evaluates the first starts, so that nothing here holds on to their factor."""
    count = criterion.n_responses
    found = descend(first(), report, hasty=not starts.many, to_beat=np.full(count, np.inf))
    best = found.members(found.best(count))
    if starts.many:
        for chosen, lambdas in starts.second_rounds(found, best):
            if len(moved := _improve(criterion, best, chosen, lambdas, report)):
                _improve(criterion, best, *starts.third_round(best, moved), report)
        return best, criterion.at(best.exact)

    final = criterion.at(best.exact)
    if len(short := np.flatnonzero(~_fell_as_predicted(best, final))):
        best.put(short, descend(criterion.members(short).at(best.lambdas[short]), report))
        final = criterion.at(best.exact)
    best.value[:] = final.value
    moves = [len(_improve(criterion, best, *rivals, report)) for rivals in starts.rivals(final)]
    return best, criterion.at(best.exact) if any(moves) else final


def best_of_starts(
    criterion: Criterion,
    chosen: Ints,
    starts: Floats,
    to_beat: Floats,
    report: Report | None = None,
) -> Descent:
    """Each chosen member's best end from its row of starts."""
    rows = criterion.members(chosen.repeat(starts.shape[1]))
    found = descend(rows.at(np.concatenate(starts)), report, to_beat=to_beat)
    return found.members(found.best(len(chosen)))


def _improve(
    criterion: Criterion, best: Descent, chosen: Ints, starts: Floats, report: Report | None
) -> Ints:
    """Replace the ends that other starts improve on, and return whose they were."""
    to_beat = best.value[chosen] + np.where(best.converged[chosen], -1, 1) * SAME_CRITERION
    again = best_of_starts(criterion, chosen, starts, to_beat, report)
    if len(better := (again.value < to_beat).nonzero()[0]):
        best.put(chosen[better], again.members(better))
    return chosen[better]


def _fell_as_predicted(descent: Descent, final: Evaluation) -> Flags:
    """If a step falls by ρ times its predicted gain, (1 - ρ)² of that gain is left."""
    gain, allowed = descent.gain, leftover(final.criterion)
    doubt = final.rounding + final.solver.slack(gain)
    miss = np.maximum(np.abs(descent.value - final.value - gain) - doubt, 0)
    return (gain < allowed) | (miss**2 < allowed * gain)
