"""Responses with heavy tails."""

from typing import Any

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.gaussian import Gaussian
from mlmshrink.engine.families.shapes import Shape, Vanishing
from mlmshrink.engine.symbolic.expression import Expression, log, where
from mlmshrink.engine.symbolic.functions import HALF_LOG_TWO_PI, log1p_ratio, log_rising


class StudentT(Gaussian):
    """σ times Student's t with 1/α degrees of freedom. At α = 0 that is the normal."""

    limit = "gaussian"
    shapes = (Shape("sigma"), Vanishing("df", "alpha", -1, "the tails are no heavier than normal"))

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        square = (y - at.eta) / at.sigma * ((y - at.eta) / at.sigma)
        tail = at.alpha * square
        # Each form keeps its derivatives' digits where the other loses them.
        fall = where(tail < 1, square * log1p_ratio(tail), log(1 + tail) / at.alpha)
        constant = log_rising(2 * at.alpha, 0.5) - log(at.sigma) - HALF_LOG_TWO_PI
        return constant - (1 + at.alpha) / 2 * fall

    def law(self, at: At) -> tuple[Any, ...]:
        """Student's."""
        return stats.t, 1 / np.maximum(at.alpha, 1e-12), at.mu, at.sigma

    def variance(self, at: At) -> Floats:
        """It is infinite with two degrees of freedom or fewer."""
        with np.errstate(divide="ignore"):
            return at.sigma**2 / np.maximum(1 - 2 * at.alpha, 0) + 0 * at.mu

    def finite_variance(self, at: At) -> Floats:
        """The same, or σ²."""
        return np.where(at.alpha < 0.5, self.variance(at), at.sigma**2)

    def starts(self, y: Floats) -> list[list[float]]:
        """Moderate, light and very heavy tails. Outliers say nothing of the scale."""
        spread = np.median(np.abs(y - np.median(y))) or y.std()
        return [[spread, 5], [y.std(), 50], [spread / 4, 1.5]]
