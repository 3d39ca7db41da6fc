"""The criterion of a model with a residual structure, as a surface for charts."""

from collections.abc import Callable
from copy import copy

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.profiles.charts import Surface
from mlmshrink.engine.profiles.constrained import Held, Section, free_chart, hold_others
from mlmshrink.engine.profiles.surfaces import LinearSurface, held_columns
from mlmshrink.engine.serial.solution import SerialSolution
from mlmshrink.engine.serial.structure import correlations
from mlmshrink.engine.serial.whitened import Whitened


class SerialSurface(LinearSurface):
    """After log σ come the changes of ψ, of which the first stratum's is held.

    ``rho`` takes ψ's first entry to the correlation that is reported.
    """

    def __init__(
        self, solution: SerialSolution, rows: Whitened, rho: Callable[[float], float]
    ) -> None:
        super().__init__(solution)
        self._rows, self._psi, self._rho = rows, solution.psi, rho
        self._units, limits = rows.structure.units(self._psi), rows.structure.bounds.copy()
        self._shares, limits[:, 1], limits[:, 2:] = rows.structure.shares, 0, 2 * limits[:, 2:]
        self._limits = np.array(
            [np.minimum(limits[0], self._psi), np.maximum(limits[1], self._psi)]
        )
        self.bounds += [(low, high) for low, high in ((self._limits - self._psi) / self._units).T]
        self.rivals = self._other_correlations()

    def _other_correlations(self) -> Floats:
        """A high correlation can stand in for a random intercept. Neighbours stay as far apart."""
        structure = self._rows.structure
        now = correlations(self._psi[0], np.array([structure.typical_gap]))[0]
        typical = np.array([0.3, 0.95, 0.999] if structure.correlated else [])
        rivals = np.zeros((len(typical), len(self.bounds)))
        rivals[:, 0] = np.log((1 - now) / (1 - typical)) / self._unit
        rivals[:, 1] = [(structure.coordinate(t) - self._psi[0]) / self._units[0] for t in typical]
        return rivals

    def _psi_at(self, others: Floats) -> Floats:
        return self._psi + others[..., 1:] * self._units

    def inverse_weight(self, others: Floats) -> Floats:
        """The mean residual variance of a row over σ²."""
        return np.exp(2 * self._psi_at(others)[:, 1:]) @ self._shares

    def choose_strata(self, strata: Ints) -> None:
        """Mean rows of these strata, of which -1 stands for all, instead of the fitted ones."""
        shares = self._rows.structure.shares
        self._shares = np.r_[np.eye(len(shares)) * shares.sum(), shares[None]][strata].mean(axis=0)

    def derivatives(self, root: Floats, others: Floats) -> tuple[float, Floats, Floats]:
        """At a root of the working covariance: the value, and its gradients in E and the others."""
        psi, scale = np.clip(self._psi_at(others), *self._limits), float(self.scale(others))
        criterion = self._rows.at(psi).criterion(reml=self.solution.criterion.reml, scale=scale)
        point = criterion.at(root[None] / scale**0.5)
        value, moments, in_scale = self._at_point(point)
        return value, moments, np.r_[in_scale, self._rows.gradient(psi, point) * self._units]

    def hold_fixed_effect(self, index: int) -> Section:
        """Fix one coefficient of an ML fit."""

        def surface_at(value: float) -> Surface:
            held = copy(self)
            held._rows = self._rows.with_fixed(held_columns(self.solution, index, value))
            return held

        return free_chart(self.solution, surface_at)

    def hold_residual(self, number: int) -> Held:
        """Fix σ, the correlation or a variance ratio, counting those that are estimated."""
        other = [n for n, (low, high) in enumerate(self.bounds) if low is None or low != high][
            number
        ]
        if other == 0:
            plain = super().hold_residual(0)
            section = hold_others(self, 0, lambda sd: 2 * np.log(sd / plain.estimate) / self._unit)
            return plain._replace(section=section, step=2 * plain.step)
        estimate, unit = self._psi[other - 1], self._units[other - 1]
        low, high = self._limits[:, other - 1]
        section = hold_others(self, other, lambda value: (value - estimate) / unit)

        def shown(value: float) -> float:
            end = {low: -np.inf, high: np.inf}.get(value, value) if value else 0.0
            return self._rho(end) if other == 1 else float(np.exp(2 * end))

        return Held(section, estimate, 2 * unit, (low, high), shown)
