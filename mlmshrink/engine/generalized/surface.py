"""A generalized model's criterion as a surface for charts."""

from copy import copy

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.generalized.solution import GeneralizedSolution, latent_variance
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.profiles.charts import Bounds
from mlmshrink.engine.profiles.constrained import Held, Section, hold_others

# A shape's coordinate is followed this far from its estimate, if it has no bound.
_REACH = 30.0


class GeneralizedSurface:
    """The other parameters are the auxiliary ones, less their estimates and over their errors.

    ``point`` is at the estimates. Its integral may be finer than the fit's, for larger variances.
    """

    def __init__(self, solution: GeneralizedSolution, point: Point) -> None:
        self.solution: Solution = solution
        self._parameters, self._estimate = solution.parameters, solution.auxiliary
        self._point, self._near = point, point.linear
        self._level = solution.value - point.value_at_zeros
        model, first, estimate = point.model, solution.parameters.n_bounded, solution.auxiliary
        # A separated coefficient has no error to speak of, so its unit is one in its predictor.
        precision = point.information.matrix[0].copy()
        for j, (place, (matrix, _)) in enumerate(model.predictors):
            precision[place, place] += (
                matrix @ matrix.T / model.n_rows / model.outcome.unit ** (2 * (not j))
            )
        steps = 1 / np.sqrt(precision.diagonal()[:first]) + estimate[:first] / 10
        root = inverse_cholesky(precision[None, first:, first:])[0]
        self._units = linalg.block_diag(np.diag(steps), root)
        self.bounds: Bounds = [(lowest, None) for lowest in -estimate[:first] / steps]
        self.bounds += [(None, None)] * len(root)
        self.rivals: Floats = np.zeros((0, len(estimate)))

    def _auxiliary(self, others: Floats) -> Floats:
        moved = self._estimate + np.atleast_2d(others) @ self._units
        return self._parameters.feasible(moved)

    def residual(self, others: Floats) -> Floats:
        """The latent residual variance, for a batch."""
        return latent_variance(self._point.model, self._auxiliary(others))

    def derivatives(self, root: Floats, others: Floats) -> tuple[float, Floats, Floats]:
        """At a root of the working covariance: the value, and its gradients in E and the others."""
        model, integral = self._point.model, self._point.integral
        point = integral.at(model, root[None], self._auxiliary(others), self._near, 1e-10)
        if np.isfinite(point.value[0]):
            self._near = point.linear
        return point.value[0] + self._level, point.gradient_in_e[0], self._units @ point.gradient[0]

    def hold_fixed_effect(self, index: int) -> Section:
        """Fix one of the reported coefficients."""
        parameters = self._parameters
        return self._hold(parameters.listed[index] @ parameters.to_user)

    def _hold(self, contrast: Floats) -> Section:
        """Turn the units so that only the first of the unbounded ones moves the contrast."""
        turned, first = copy(self), self._parameters.n_bounded
        axes, size = linalg.qr((self._units[first:] @ contrast)[:, None])
        units = turned._units = linalg.block_diag(np.eye(first), axes.T) @ self._units
        units[:first] -= np.outer(units[:first] @ contrast / size[0, 0], units[first])
        estimate = contrast @ self._estimate
        return hold_others(turned, first, lambda value: (value - estimate) / size[0, 0])

    def hold_residual(self, number: int) -> Held:
        """Fix the coordinate of one of the ``residual_params``."""
        shape = self._parameters.unlisted[number]
        place = self._parameters.places[shape.name].start
        estimate, step = (
            self._estimate[place],
            float(np.linalg.norm(self._units[:, place])),
        )

        def shown(coordinate: float) -> float:
            return float(shape.shown(coordinate))

        if shape.bounded:
            section = hold_others(self, place, lambda value: (value - estimate) / step)
            return Held(section, estimate, step, (0.0, np.inf), shown)
        section = self._hold(np.eye(len(self._units))[place])
        return Held(section, estimate, step, (estimate - _REACH, estimate + _REACH), shown)
