"""A linear model's criterion with one parameter held, and as a surface for charts.

Holding β or σ gives another criterion of the usual kind, which Newton's method minimises.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.linear.newton import descend
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.profiles.charts import Bounds
from mlmshrink.engine.profiles.constrained import Held, Section


def held_columns(solution: Solution, index: int, value: float) -> Floats:
    """The combinations of the working [X y] in which one coefficient has moved into y."""
    # In coordinates where β has unit covariance, the coefficient changes along one direction only.
    root, along = solution.final.cov_root[0], solution.cov_root[:, index]
    others = linalg.null_space(along[None]).T @ root
    beta = solution.final.beta[0] + (value - solution.beta[index]) * along @ root / (along @ along)
    return np.block([[others, np.zeros((len(others), 1))], [-beta, 1]])


class LinearSurface:
    """The one other parameter is the change in log σ, which a known scale bounds."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self._unit = solution, solution.criterion.df**-0.5
        self.bounds: Bounds = [(None, None) if solution.criterion.scale is None else (0, 0)]
        self.rivals: Floats = np.zeros((0, 1))

    def scale(self, others: Floats) -> Floats:
        """σ²."""
        return self.solution.scale * np.exp(self._unit * others[..., 0])

    def residual(self, others: Floats) -> Floats:
        """The mean residual variance of a row, for a batch."""
        return self.scale(others) * self.inverse_weight(others)

    def inverse_weight(self, others: Floats) -> Floats:
        """The mean residual variance of a row over σ²."""
        return np.full(len(others), self.solution.problem.mean_inverse_weight)

    def derivatives(self, root: Floats, others: Floats) -> tuple[float, Floats, Floats]:
        """At a root of the working covariance: the value, and its gradients in E and the others."""
        scale = self.scale(others)
        return self._at_point(
            replace(self.solution.criterion, scale=scale).at(root[None] / scale**0.5)
        )

    def _at_point(self, point: Evaluation) -> tuple[float, Floats, Floats]:
        moments = np.subtract(*point.moments())
        return point.value[0], moments[0], point.scale_slope(moments) * self._unit

    def hold_fixed_effect(self, index: int) -> Section:
        """Fix one coefficient of an ML fit."""
        solution, criterion = self.solution, self.solution.criterion

        def section(value: float, thorough: bool) -> float:
            products = criterion.products.mixed(held_columns(solution, index, value))
            held = replace(criterion, products=products)
            return self._minimum(held, solution.optimum.lambdas, thorough)

        return section

    def hold_residual(self, _number: int) -> Held:
        """Fix σ."""
        solution, estimate = self.solution, self.solution.scale**0.5

        def section(sigma: float, thorough: bool) -> float:
            start = solution.optimum.lambdas * estimate / sigma
            return self._minimum(replace(solution.criterion, scale=sigma**2), start, thorough)

        step = estimate / np.sqrt(2 * solution.problem.nobs)
        return Held(section, estimate, step, (1e-4 * estimate, np.inf))

    def _minimum(self, criterion: Criterion, start: Floats, thorough: bool) -> float:
        others = Starts(self.solution.problem, criterion).first() if thorough else start[None][:0]
        descent = descend(criterion.at(np.concatenate([start[None], others])))
        best = descent.value.argmin()
        return float(descent.value[best] - descent.gain[best] * descent.converged[best])
