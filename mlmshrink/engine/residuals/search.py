"""Where the search over Λ and ψ starts, and when one start is not enough."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.engine.linear import search as linear
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.optimiser.minimise import SAME_CRITERION, Report
from mlmshrink.engine.residuals.newton import STEEP, Estimate, StructuredCriterion

_FEW_ROWS = 5000
# With fewer rows than this for each of its parameters, a correlation may have several peaks.
_ROWS_A_PARAMETER = 10
# Within the first of these of a bound another peak is likely, and within the second the criterion
# may be too flat to lead there.
_NEAR_BOUND, _NEXT_TO_BOUND = 1e-2, 1e-4
# A gradient in ψ below this leaves nothing to gain.
_LEVEL = 1e-3
# A bound whose criterion is further than this above the best is not worth a search.
_WITHIN_REACH = 2.0


@np.errstate(all="ignore")
def search(criterion: StructuredCriterion, report: Report | None = None) -> Estimate:
    """The best of the minima that a scan of the correlation, and its moments, lead to."""
    structure, problem = criterion.rows.structure, criterion.rows.problem
    correlation, small = structure.correlation, problem.nobs <= _FEW_ROWS
    grid = correlation.scan(small)
    try:
        first = _searched(criterion, structure.joined(grid[0]))
    except PerfectFit:
        # What the model with independent residuals can fit, this one can.
        first = _searched(criterion, np.zeros(structure.size))
    starts = Starts(first.white.problem, first.final.criterion)
    psi, lambdas = _by_moments(criterion, first, len(grid) == 1), first.optimum.lambdas

    if len(grid) == 1:
        best = _descend(criterion, psi, lambdas, report)
    else:
        if structure.size > correlation.size + 1:
            # The strata's variances change which correlation is best, so the scan has them right.
            fitted = _descend(criterion, psi, lambdas, report)
            first, grid = fitted if fitted.optimum.converged else first, np.r_[grid[:1], grid]
        more = starts.first() if small and starts.many else lambdas[None][:0]
        valleys = _valleys([first, *_scanned(criterion, grid[1:], first, more)])
        del first
        ends = [_from_valley(criterion, valley, report) for valley in valleys]
        best = min(ends, key=_rank)
        # So few rows may have a further peak at a bound, where the other parameters differ.
        parameters = structure.size + problem.layout.n_parameters
        if problem.layout.factors and problem.nobs < _ROWS_A_PARAMETER * parameters:
            for x in np.setdiff1d(correlation.bounds, [0, best.psi[0]])[:, None]:
                (bound,) = _scanned(criterion, x[None], best, more)
                if bound.optimum.converged and bound.value < best.value + _WITHIN_REACH:
                    end = _from_valley(criterion, bound, report)
                    # Where the criterion still falls steeply, there is a pole and no peak.
                    if abs(end.white.gradient(end.final)[0]) < STEEP:
                        best = min(best, end, key=_rank)

    few = correlation.size > 1 and problem.nobs < _ROWS_A_PARAMETER * correlation.size
    if len(grid) == 1 and (few or not best.optimum.converged):
        for start in structure.joined(grid[0]), structure.joined(grid[0] + 0.5, psi):
            best = min(best, _descend(criterion, start, lambdas, report), key=_rank)
    # With a variance next to zero, the ordinary search's checks of the model no longer hold.
    with suppress(PerfectFit, Unidentified):
        if small and starts.many:
            other = _searched(criterion, best.psi)
            if other.value < best.value - SAME_CRITERION:
                best = min(best, _descend(criterion, other.psi, other.optimum.lambdas), key=_rank)
    return best


@np.errstate(all="ignore")
def search_from(criterion: StructuredCriterion, psi: Floats, lambdas: Floats) -> Estimate:
    """The best minimum, given a good start. Only near a bound is a second peak likely."""
    structure = criterion.rows.structure
    end = _descend(criterion, structure.off_bounds(psi, criterion.known), lambdas)
    extreme = structure.extreme(end.psi, _NEAR_BOUND) | structure.at_bounds(psi, criterion.known)
    if extreme.any() or end.optimum.zero.any() or not end.optimum.converged:
        with suppress(PerfectFit, Unidentified):
            end = min(end, search(criterion), key=_rank)
    return end


def past_limit(criterion: StructuredCriterion, end: Estimate) -> Flags:
    """The entries next to a bound where the criterion still falls, as it does not towards a zero.

    The likelihood then has no maximum. A lone correlation may end at its bound all the same.
    """
    structure = criterion.rows.structure
    past = structure.extreme(end.psi, _NEXT_TO_BOUND if end.optimum.converged else _NEAR_BOUND)
    past[: structure.correlation.size == 1] = False
    past &= structure.at_bounds(end.psi, criterion.known) | (not end.optimum.converged)
    return past & ~(np.abs(end.white.gradient(end.final)) < STEEP) if past.any() else past


def _rank(end: Estimate) -> tuple[bool, float]:
    """A likelihood without bound has no optimum, and any peak that it has comes first."""
    return not end.optimum.converged, end.value - end.final.rounding[0]


def _descend(
    criterion: StructuredCriterion, psi: Floats, lambdas: Floats, report: Report | None = None
) -> Estimate:
    """Towards the bounds of ψ the criterion flattens, and Newton's method stops short of them."""
    structure, end = criterion.rows.structure, criterion.descend(psi, lambdas, report)
    bounds = structure.bounds(structure.reference(end.psi, criterion.known))
    short = structure.extreme(end.psi, _NEXT_TO_BOUND) & ~structure.at_bounds(
        end.psi, criterion.known
    )
    for entry in np.flatnonzero(short):
        psi = end.psi.copy()
        psi[entry] = bounds[np.abs(bounds[:, entry] - psi[entry]).argmin(), entry]
        trial = criterion.at_best(psi, end.optimum.lambdas)
        if trial.value <= end.value + trial.final.rounding[0]:
            end = min(criterion.descend(psi, trial.optimum.lambdas, report), end, key=_rank)
    if past_limit(criterion, end).any():
        return end._replace(optimum=replace(end.optimum, converged=False))
    return end


def _from_valley(
    criterion: StructuredCriterion, start: Estimate, report: Report | None
) -> Estimate:
    """Where random effects leave the residuals no variance, any ψ is best and a step is noise."""
    end = _descend(criterion, start.psi, start.optimum.lambdas, report)
    if _rank(start) < _rank(end) and np.abs(start.white.gradient(start.final)).max() < _LEVEL:
        return start
    return end


def _searched(criterion: StructuredCriterion, psi: Floats) -> Estimate:
    """At one ψ, with the ordinary model's whole search."""
    white = criterion.rows.at(psi)
    return Estimate(white, *linear.search(white.problem, criterion.linear(white)))


def _by_moments(criterion: StructuredCriterion, first: Estimate, correlation_too: bool) -> Floats:
    """A ψ with the mean squares, and if asked the mean products, of a fit's residuals."""
    structure, series = criterion.rows.structure, criterion.rows.series
    if structure.size == structure.correlation.size + 1 and structure.correlation.markov:
        return first.psi
    residuals, strata = (
        first.white.terms(first.final, slice(-1, None))[0][0].own,
        series.positions.strata,
    )
    squares, counts = (
        np.bincount(strata, values, len(structure.log_sds)) @ structure.log_sds * structure.shift
        for values in (residuals[0] ** 2, series.repeats)
    )
    # One row's worth of the mean keeps a small stratum from starting at zero.
    psi = np.log((squares + squares.sum() / counts.sum()) / (counts + 1)) / 2 * structure.shift
    x = first.psi[: structure.correlation.size]
    if correlation_too:
        x = series.guess(residuals / np.sqrt(structure.ratios(psi))[strata])
    reference = structure.main.start if criterion.known else counts.argmax()
    return structure.joined(x, psi - psi[reference] * structure.shift)


def _scanned(
    criterion: StructuredCriterion, grid: Floats, like: Estimate, more: Floats
) -> list[Estimate]:
    """The best Λ at each correlation, from another estimate's and from any ``more`` starts."""
    psis = [criterion.rows.structure.joined(x, like.psi) for x in grid]
    if not len(more):
        return [criterion.at_best(psi, like.optimum.lambdas) for psi in psis]
    each = list(map(criterion.linear, whites := list(map(criterion.rows.at, psis))))
    rows = np.tile(np.r_[like.optimum.lambdas[None], more], (len(grid), 1, 1, 1))
    members, unbeaten = np.arange(len(grid)), np.full(len(grid), np.inf)
    ends = linear.best_of_starts(Criterion.stacked(each), members, rows, unbeaten)
    return [
        Estimate(white, ends.optimum(n), each[n].at(ends.exact[n, None]))
        for n, white in enumerate(whites)
    ]


def _valleys(scan: list[Estimate]) -> list[Estimate]:
    """The estimates that are better than their neighbours along the scan."""
    scan = sorted(scan, key=lambda estimate: estimate.psi[0])
    values = np.array([np.inf, *(estimate.value for estimate in scan), np.inf])
    lowest = np.flatnonzero((values[1:-1] <= values[:-2]) & (values[1:-1] < values[2:]))
    return [scan[n] for n in lowest]
