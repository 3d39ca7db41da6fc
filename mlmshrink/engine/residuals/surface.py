"""The criterion of a model with a residual structure, with one quantity held for a profile."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.profiles.constrained import Held, Section
from mlmshrink.engine.profiles.surfaces import LinearSurface, held_columns
from mlmshrink.engine.residuals.newton import Estimate, Spring, StructuredCriterion
from mlmshrink.engine.residuals.solution import StructuredSolution
from mlmshrink.engine.residuals.structure import WIDEST

# A spring starts this many times as stiff as the criterion, and tightens until it adds little.
_STIFFNESS, _LITTLE, _MOST_TIGHTENINGS = 500, 0.01, 6

# Minimises at a held value, from some ψ and Λ, and gives the end and the criterion at that value.
Minimum = Callable[[float, Floats, Floats], tuple[Estimate, float]]


class StructuredSurface(LinearSurface):
    """After log σ come the changes of ψ, of which the first stratum's is held."""

    solution: StructuredSolution

    def __init__(self, solution: StructuredSolution, criterion: StructuredCriterion) -> None:
        super().__init__(solution)
        self._criterion, self._structure, psi = criterion, solution.structure, solution.psi
        self._shares, series = solution.shares, criterion.rows.series
        # Fisher's information in an entry is the mean square of what it does to white noise.
        white, noise = series.at(psi), np.random.default_rng(0).normal(size=(1, len(series.order)))
        squares = [white.changes(unit[None], noise)[0, 0] ** 2 for unit in np.eye(len(psi))]
        self._units = np.maximum([values @ series.repeats for values in squares], 1) ** -0.5
        low, high = self._structure.bounds(self._structure.main.start)
        self._limits = np.array([np.minimum(low, psi), np.maximum(high, psi)])
        self.bounds += [(low, high) for low, high in ((self._limits - psi) / self._units).T]
        others, self._log_scales = self._structure.correlation.rivals(
            psi[: self._structure.main.start]
        )
        self._rivals = np.reshape([self._structure.joined(x, psi) for x in others], (-1, len(psi)))
        self.rivals = np.c_[self._log_scales / self._unit, (self._rivals - psi) / self._units]

    def _psi_at(self, others: Floats) -> Floats:
        return self.solution.psi + others[..., 1:] * self._units

    def inverse_weight(self, others: Floats) -> Floats:
        """The mean residual variance of a row over σ²."""
        return self._structure.ratios(self._psi_at(others)) @ self._shares

    def choose_strata(self, strata: Ints) -> None:
        """Mean rows of these strata, of which -1 stands for all, instead of the fitted ones."""
        shares = self.solution.shares
        self._shares = np.r_[np.eye(len(shares)) * shares.sum(), shares[None]][strata].mean(axis=0)

    def derivatives(self, root: Floats, others: Floats) -> tuple[float, Floats, Floats]:
        """At a root of the working covariance: the value, and its gradients in E and the others."""
        white = self._criterion.rows.at(np.clip(self._psi_at(others), *self._limits))
        scale = float(self.scale(others))
        point = replace(self._criterion, scale=scale).linear(white).at(root[None] / scale**0.5)
        value, moments, in_scale = self._at_point(point)
        return value, moments, np.r_[in_scale, white.gradient(point) * self._units]

    def hold_fixed_effect(self, index: int) -> Section:
        """Fix one coefficient of an ML fit."""

        def minimum(value: float, psi: Floats, lambdas: Floats) -> tuple[Estimate, float]:
            rows = self._criterion.rows.with_fixed(held_columns(self.solution, index, value))
            return (end := replace(self._criterion, rows=rows).descend(psi, lambdas)), end.value

        return self._section(minimum)

    def hold_residual(self, number: int) -> Held:
        """Fix σ, a parameter of the correlation or a variance ratio, counting from the first."""
        structure, first = self._structure, self._structure.main.start
        if (number := number - (not self._criterion.known)) < 0:
            return super().hold_residual(0)._replace(section=self._section(self._at_sigma))
        entry, correlation = number + (number >= first), structure.correlation
        low, high = correlation.bounds[:, entry] if entry < first else (-WIDEST, WIDEST)

        def held(psi: Floats) -> Floats:
            if entry < first:
                return correlation.profiled(psi[:, :first])[:, entry]
            return psi[:, entry] - psi[:, first] * structure.shift[entry]

        def minimum(value: float, psi: Floats, lambdas: Floats) -> tuple[Estimate, float]:
            for power in range(_MOST_TIGHTENINGS):
                spring = Spring(held, value, _STIFFNESS * 10**power / step**2)
                end = self._criterion.descend(psi, lambdas, None, spring)
                psi, lambdas = end.psi, end.optimum.lambdas
                if spring.penalty(psi) < _LITTLE:
                    break
            # The spring's pull is the profile's slope, which carries it the rest of the way.
            return end, end.value + 2 * spring.penalty(psi)

        def shown(value: float) -> float:
            end = {low: -np.inf, high: np.inf}.get(value, value) if value else 0.0
            with np.errstate(all="ignore"):
                return correlation.from_profiled(end) if entry < first else float(np.exp(2 * end))

        estimate = float(np.clip(held(self.solution.psi[None])[0], low, high))
        step = min(2 * self._units[entry], 0.5)
        return Held(self._section(minimum), estimate, step, (low, high), shown)

    def _at_sigma(self, sigma: float, psi: Floats, lambdas: Floats) -> tuple[Estimate, float]:
        psi, lambdas = self._structure.rescaled(psi, lambdas, self._structure.main.start)
        return (end := replace(self._criterion, scale=sigma**2).descend(psi, lambdas)), end.value

    def _section(self, minimum: Minimum) -> Section:
        """Search from the end at the nearest held value, and if ``thorough`` from afar."""
        solution, known = self.solution, self._criterion.known
        ends = {np.inf: (solution.psi, solution.optimum.lambdas)}

        def section(value: float, thorough: bool) -> float:
            psi, lambdas = ends[min(ends, key=lambda held: abs(held - value))]
            starts = [(self._structure.off_bounds(psi, known), lambdas)]
            if thorough:
                starts += [
                    (psi, other) for other in Starts(solution.problem, solution.criterion).first()
                ]
                shrunk = solution.optimum.lambdas * np.exp(-self._log_scales / 2)[:, None, None]
                starts += zip(self._rivals, shrunk, strict=True)
            end, found = min((minimum(value, *start) for start in starts), key=lambda pair: pair[1])
            if np.isfinite(found):
                ends[value] = end.psi, end.optimum.lambdas
            return min(found, solution.value + 1e6)

        return section
