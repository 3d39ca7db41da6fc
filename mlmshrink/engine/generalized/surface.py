"""A generalized model's criterion as a surface for charts."""

from copy import copy

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.generalized.solution import GeneralizedSolution, latent_variance
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.profiles.charts import Bounds
from mlmshrink.engine.profiles.constrained import Held, Section, hold_others


class GeneralizedSurface:
    """The other parameters are α and β, less their estimates and over their errors."""

    def __init__(self, solution: GeneralizedSolution, model: Model, near: Linearised) -> None:
        self.solution: Solution = solution
        self._model, self._near, self._first = model, near, int(model.outcome.dispersed)
        alpha, unroot = solution.alpha, np.linalg.inv(solution.final.cov_root[0])
        # A separated coefficient has no error to speak of, so its unit is one in η.
        precision = unroot @ unroot.T + solution.problem.fixed_squares
        information = ((near.weight / (1 + alpha * near.weight)) ** 2).sum()
        step = np.sqrt(2 / (information or 1)) + alpha / 10
        self._estimate = np.r_[[alpha] * self._first, solution.working_beta]
        self._units = linalg.block_diag(*[step] * self._first, inverse_cholesky(precision[None])[0])
        self.bounds: Bounds = [(None, None)] * len(self._estimate)
        self.rivals: Floats = np.zeros((0, len(self._estimate)))
        self.bounds[: self._first] = [(-alpha / step, None)] * self._first

    def _auxiliary(self, others: Floats) -> Floats:
        return self._model.feasible(self._estimate + np.atleast_2d(others) @ self._units)

    def residual(self, others: Floats) -> Floats:
        """The latent residual variance, for a batch."""
        alpha, _ = self._model.split(self._auxiliary(others))
        return latent_variance(self._model.outcome, alpha[:, 0])

    def derivatives(self, root: Floats, others: Floats) -> tuple[float, Floats, Floats]:
        """At a root of the working covariance: the value, and its gradients in E and the others."""
        point = Point(self._model, root[None], self._auxiliary(others), self._near, 1e-10)
        if np.isfinite(point.value[0]):
            self._near = point.linear
        return point.value[0], point.gradient_in_e[0], self._units @ point.gradient[0]

    def hold_fixed_effect(self, index: int) -> Section:
        """Fix one coefficient, after turning the units so that only the first moves it."""
        turned, first = copy(self), self._first
        along = self._units[first:, first:] @ self.solution.fixed_map[index]
        axes, size = linalg.qr(along[:, None])
        turned._units = linalg.block_diag(np.eye(first), axes.T) @ self._units
        return hold_others(turned, first, lambda v: (v - self.solution.beta[index]) / size[0, 0])

    def hold_residual(self, _number: int) -> Held:
        """Fix α, which is shown as θ."""
        alpha, step = self._estimate[0], self._units[0, 0]
        section = hold_others(self, 0, lambda value: (value - alpha) / step)
        return Held(section, alpha, step, (0.0, np.inf), lambda a: 1 / a if a else np.inf)
