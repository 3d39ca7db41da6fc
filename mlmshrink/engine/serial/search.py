"""Finding ψ. For each ψ, the ordinary engine finds the best Λ, so the gradient in Λ drops out."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine import search as linear
from mlmshrink.engine.criterion import Evaluation
from mlmshrink.engine.newton import Report, descend
from mlmshrink.engine.problem import Problem
from mlmshrink.engine.search import SAME_CRITERION, Optimum
from mlmshrink.engine.serial.whitened import Whitened
from mlmshrink.engine.starts import Starts

# Correlations across a typical gap. A high one competes with a random intercept for a peak.
_SCAN, _SHORT_SCAN = (0.3, 0.0, -0.4, -0.8, 0.6, 0.85, 0.97, 0.999), (0.3, 0.85)
_FEW_ROWS = 5000
# In units of the curvature: the gradient to aim for, and the most that counts as converged.
_AIM, _ENOUGH = 2e-4, 5e-3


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
        bounds[:, 1] *= self.scale is None
        return bounds

    def at(self, psi: Floats, start: Floats, *, others: bool = False) -> Estimate:
        """Descend from one Λ, or with ``others`` from the usual starts as well."""
        problem = self.rows.at(psi)
        criterion, starts = problem.criterion(reml=self.reml, scale=self.scale), start[None]
        if others:
            starts = np.r_[starts, Starts(problem, criterion).first()]
        return Estimate(psi, problem, *linear.best_end(criterion, descend(criterion.at(starts))))

    def searched(self, psi: Floats) -> Estimate:
        """With the ordinary engine's whole search."""
        problem = self.rows.at(psi)
        criterion = problem.criterion(reml=self.reml, scale=self.scale)
        return Estimate(psi, problem, *linear.search(problem, criterion, lambda _: None))

    def minimise(self, start: Estimate, report: Report = lambda _: None) -> Estimate:
        """The nearest minimum, by L-BFGS."""
        units, bounds, best = self.rows.structure.units, self.bounds, start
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
        gain = best.optimum.gain + left**2 / 2
        return best._replace(
            optimum=replace(best.optimum, converged=converged, gain=gain, iterations=outer.nit)
        )

    def at_bounds(self, psi: Floats) -> Flags:
        """The entries that are held, or have run into a bound."""
        return (np.abs(psi - self.bounds) < 1e-9).any(axis=0)


@np.errstate(all="ignore")
def search(profiled: Profiled, report: Report) -> Estimate:
    """The best of the minima that a scan of the correlation leads to."""
    structure = profiled.rows.structure
    typical = [0.0]
    small = len(structure.order) <= _FEW_ROWS
    if structure.correlated:
        # Where most gaps are even, the sign hardly shows in the gradient.
        wanted = (
            _SCAN if small or (structure.regular and structure.typical_gap > 1) else _SHORT_SCAN
        )
        typical = [value for value in wanted if value >= 0 or structure.regular]
    first = profiled.searched(np.r_[structure.coordinate(typical[0]), np.zeros(structure.n_strata)])
    small &= Starts(first.problem, first.final.criterion).many or not first.problem.layout.factors
    scan = [first]
    for value in typical[1:]:
        psi = np.r_[structure.coordinate(value), first.psi[1:]]
        scan.append(profiled.at(psi, first.optimum.lambdas, others=small))
    scan.sort(key=lambda estimate: estimate.psi[0])
    values = np.array([np.inf, *(estimate.value for estimate in scan), np.inf])
    valleys = np.flatnonzero((values[1:-1] <= values[:-2]) & (values[1:-1] < values[2:]))
    best = min((profiled.minimise(scan[v], report) for v in valleys), key=lambda end: end.value)

    if small and (other := profiled.searched(best.psi)).value < best.value - SAME_CRITERION:
        best = profiled.minimise(other, report)
    return _to_bounds(profiled, best, report)


def _to_bounds(profiled: Profiled, best: Estimate, report: Report) -> Estimate:
    """Towards a zero variance or a perfect correlation the criterion flattens, and L-BFGS stops."""
    structure, (lowest, highest) = profiled.rows.structure, profiled.bounds
    extreme = np.r_[
        abs(best.psi[0]) > structure.coordinate(0.99), best.psi[1:] < best.psi[1:].max() - 2
    ]
    for entry in np.flatnonzero(extreme & ~profiled.at_bounds(best.psi)):
        psi = best.psi.copy()
        psi[entry] = highest[0] if entry == 0 and psi[0] > 0 else lowest[entry]
        if (
            trial := profiled.at(psi, best.optimum.lambdas)
        ).value <= best.value + trial.final.rounding[0]:
            best = profiled.minimise(trial, report)
    return best
