"""Finding ψ. For each ψ, the ordinary engine finds the best Λ, so the gradient in Λ drops out."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.engine.linear import search as linear
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.linear.newton import descend
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.optimiser.minimise import SAME_CRITERION, Optimum, Report
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.serial.structure import WIDEST, Structure
from mlmshrink.engine.serial.whitened import Whitened

# Correlations across a typical gap. A high one competes with a random intercept for a peak.
_SCAN, _SHORT_SCAN = (0.3, 0.6, 0.85, 0.97, 0.999), (0.3, 0.85)
# Below those, where only the closest rows are correlated, ψ is scanned in steps of this size.
_SPACING = 0.3
_FEW_ROWS = 5000
# In units of the curvature: the gradient to aim for, and the most that counts as converged.
_AIM, _ENOUGH = 2e-4, 5e-3
_STEEP = 0.1


class Estimate(NamedTuple):
    """The best Λ at some ψ."""

    psi: Floats
    problem: Problem
    optimum: Optimum
    final: Evaluation

    @property
    def value(self) -> float:
        """The criterion, which is infinite where it could not be computed."""
        return float(np.nan_to_num(self.final.value[0], nan=np.inf, posinf=np.inf))


@dataclass(frozen=True)
class Profiled:
    """The criterion as a function of ψ alone."""

    rows: Whitened
    reml: bool
    scale: float | None

    @property
    def bounds(self) -> Floats:
        """Those of ψ. A known scale is the first stratum's."""
        bounds = self.rows.structure.bounds.copy()
        if self.scale is not None:
            bounds[:, 1], bounds[:, 2:] = 0, 2 * bounds[:, 2:]
        return bounds

    def at(self, psi: Floats, start: Floats) -> Estimate:
        """Descend from one Λ."""
        problem = self.rows.at(psi)
        criterion = problem.criterion(reml=self.reml, scale=self.scale)
        end = descend(criterion.at(start[None]))
        return Estimate(psi, problem, end.optimum(0), criterion.at(end.exact))

    def scanned(self, psis: Floats, starts: Floats) -> list[Estimate]:
        """Descend from several Λ at each ψ, all in one batch."""
        problems = [self.rows.at(psi) for psi in psis]
        each = [problem.criterion(reml=self.reml, scale=self.scale) for problem in problems]
        members, rows = np.arange(len(psis)), np.tile(starts, (len(psis), 1, 1, 1))
        ends = linear.best_of_starts(
            Criterion.stacked(each), members, rows, np.full(len(psis), np.inf)
        )
        return [
            Estimate(
                psi, problem, ends.optimum(int(member)), criterion.at(ends.exact[member, None])
            )
            for psi, problem, criterion, member in zip(psis, problems, each, members, strict=True)
        ]

    def searched(self, psi: Floats) -> Estimate:
        """With the ordinary engine's whole search."""
        problem = self.rows.at(psi)
        criterion = problem.criterion(reml=self.reml, scale=self.scale)
        return Estimate(psi, problem, *linear.search(problem, criterion))

    def minimise(self, start: Estimate, report: Report = lambda _: None) -> Estimate:
        """The nearest minimum, by L-BFGS."""
        units, bounds, best = self.rows.structure.units(start.psi), self.bounds, start
        slopes = np.full(len(units), np.inf)

        def objective(scaled: Floats) -> tuple[float, Floats]:
            nonlocal best, slopes
            psi = np.clip(start.psi + scaled * units, *bounds)
            found = self.at(psi, best.optimum.lambdas) if scaled.any() else start
            gradient = self.rows.gradient(psi, found.final) * units
            if not np.isfinite(found.value + gradient.sum()):
                return best.value + 1e3, np.zeros_like(scaled)
            if found.value <= best.value + found.final.rounding[0]:
                best, slopes = found, np.clip(psi - gradient * units, *bounds) - psi
            report(best.value)
            return found.value, gradient

        options = {"ftol": 1e-15, "gtol": _AIM, "maxcor": 30}
        outer = optimize.minimize(
            objective, np.zeros(len(units)), method="L-BFGS-B", jac=True,
            bounds=((bounds - start.psi) / units).T, options=options,
        )  # fmt: skip
        left = float(np.abs(slopes / units).max())
        converged = best.optimum.converged and left**2 < _ENOUGH**2 + 10 * best.final.rounding[0]
        converged = converged and not self.past_limit(best).any()
        gain = best.optimum.gain + left**2 / 2
        return best._replace(
            optimum=replace(best.optimum, converged=converged, gain=gain, iterations=outer.nit)
        )

    def extremes(self, psi: Floats) -> Flags:
        """The entries that are where the criterion flattens, on the way to a bound."""
        structure = self.rows.structure
        weak = structure.correlated and not structure.regular and psi[0] < _SPACING
        return np.r_[weak or abs(psi[0]) > structure.coordinate(0.99), psi[1:] < psi[1:].max() - 2]

    def at_bounds(self, psi: Floats) -> Flags:
        """The entries that are held, or have run into a bound."""
        ends = np.abs(psi - self.bounds).min(axis=0) < 1e-9
        if self.scale is None and len(psi) > 2:
            # Only the differences of the sds matter.
            ends[1:] = psi[1:] < psi[1:].max() - WIDEST + 1e-6
        return ends

    def past_limit(self, end: Estimate) -> Flags:
        """The strata at a bound where the criterion still falls, as it does not towards a zero."""
        strata = self.at_bounds(end.psi)[1:] & (np.ptp(self.bounds, axis=0)[1:] > 0)
        if strata.any():
            slopes = self.rows.gradient(end.psi, end.final) * self.rows.structure.units(end.psi)
            strata &= np.abs(slopes[1:]) > _STEEP
        return strata


def rescaled(psi: Floats, lambdas: Floats, log_sd: float) -> tuple[Floats, Floats]:
    """The same model with σ as the sd that had this logarithm."""
    return np.r_[psi[0], psi[1:] - log_sd], lambdas / np.exp(log_sd)


def rank(end: Estimate) -> tuple[bool, float]:
    """A small stratum that can be fitted exactly has a likelihood without bound, and no optimum."""
    return not end.optimum.converged, end.value - end.final.rounding[0]


def _grid(structure: Structure, small: bool) -> Floats:
    """The values of ψ's first entry to scan, starting with a moderate one."""
    if not structure.correlated:
        return np.zeros(1)
    usual = np.array([structure.coordinate(value) for value in (_SCAN if small else _SHORT_SCAN)])
    if not small and structure.typical_gap == 1:
        return usual
    # Without many gaps of one step, the criterion is flat at zero and no search gets across.
    grid = np.r_[usual, np.arange(_SPACING / 3, usual[0] - _SPACING / 3, _SPACING)]
    return np.r_[grid, -grid[grid < structure.coordinate(0.9)]] if structure.regular else grid


@np.errstate(all="ignore")
def search(profiled: Profiled, report: Report) -> Estimate:
    """The best of the minima that a scan of the correlation leads to."""
    structure = profiled.rows.structure
    small = len(structure.order) <= _FEW_ROWS
    grid = _grid(structure, small)
    first = profiled.searched(np.r_[grid[0], np.zeros(structure.n_strata)])
    starts = Starts(first.problem, first.final.criterion)
    small &= starts.many
    scan = [first]
    if structure.n_strata > 1 and len(grid) > 1:
        # The strata's variances change which correlation is best, so the scan has them right.
        fitted = profiled.minimise(first, report)
        scan = [first := fitted if fitted.optimum.converged else first]
        grid = np.r_[0, grid]
    psis = np.c_[grid[1:], np.tile(first.psi[1:], (len(grid) - 1, 1))]
    if small and len(psis):
        scan += profiled.scanned(psis, np.r_[first.optimum.lambdas[None], starts.first()])
    else:
        scan += [profiled.at(psi, first.optimum.lambdas) for psi in psis]
    scan.sort(key=lambda estimate: estimate.psi[0])
    values = np.array([np.inf, *(estimate.value for estimate in scan), np.inf])
    valleys = np.flatnonzero((values[1:-1] <= values[:-2]) & (values[1:-1] < values[2:]))
    best = min((profiled.minimise(scan[v], report) for v in valleys), key=rank)

    if (
        not 0.3 < structure.units(best.psi)[0] / structure.units(scan[valleys[0]].psi)[0] < 3
        or not best.optimum.converged
    ):
        best = profiled.minimise(best, report)
    # With a variance next to zero, the search's own checks of the model no longer hold.
    with suppress(PerfectFit, Unidentified):
        if small and (other := profiled.searched(best.psi)).value < best.value - SAME_CRITERION:
            best = min(best, profiled.minimise(other, report), key=rank)
    return _to_bounds(profiled, best, report)


def _to_bounds(profiled: Profiled, best: Estimate, report: Report) -> Estimate:
    """Towards the bounds of ψ the criterion flattens, and L-BFGS stops short of them."""
    lowest, highest = profiled.bounds
    for entry in np.flatnonzero(profiled.extremes(best.psi) & ~profiled.at_bounds(best.psi)):
        spare = (highest[1] - best.psi[1:].max()) * (entry > 0 and profiled.scale is None)
        psi, lambdas = rescaled(best.psi, best.optimum.lambdas, -spare)
        psi[entry] = highest[0] if entry == 0 and psi[0] > _SPACING else lowest[entry]
        if (trial := profiled.at(psi, lambdas)).value <= best.value + trial.final.rounding[0]:
            best = min(profiled.minimise(trial, report), best, key=rank)
    return best
