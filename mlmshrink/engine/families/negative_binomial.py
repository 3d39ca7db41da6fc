"""Counts whose variance rises with the square of their mean."""

from typing import Any

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.poisson import Poisson
from mlmshrink.engine.families.shapes import Vanishing
from mlmshrink.engine.symbolic.expression import Expression, exp, log, where
from mlmshrink.engine.symbolic.functions import lgamma, log1p_ratio, log_rising


class NegativeBinomial(Poisson):
    """The variance is μ + αμ², with α = 1/θ. The formulas hold down to α = 0, the Poisson."""

    limit = "poisson"
    shapes = (Vanishing("theta", "alpha", -1, "the counts vary no more than Poisson counts do"),)

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        kernel = y * at.eta - (1 + at.alpha * y) * _rate_of_zeros(at.eta, at.alpha)
        return kernel + log_rising(at.alpha, y) - lgamma(y + 1)

    def excess(self, at: At) -> Floats:
        """The variance over the mean, less one."""
        return at.alpha * at.mu

    def law(self, at: At) -> tuple[Any, ...]:
        """The negative binomial, which at an excess of 1e-8 is the Poisson to seven digits."""
        excess = np.maximum(self.excess(at), 1e-8)
        return stats.nbinom, np.maximum(at.mu, 1e-300) / excess, 1 / (1 + excess)

    def variance(self, at: At) -> Floats:
        """The mean, and the excess."""
        return at.mu * (1 + self.excess(at))

    def starts(self, y: Floats) -> list[list[float]]:
        """A moderate overdispersion."""
        return [[3.0]]


def _rate_of_zeros(eta: Expression, alpha: Expression) -> Expression:
    """log(1 + αμ) / α. Each form keeps its derivatives' digits where the other loses them."""
    excess = alpha * exp(eta)
    return where(excess < 1, exp(eta) * log1p_ratio(excess), log(1 + excess) / alpha)
