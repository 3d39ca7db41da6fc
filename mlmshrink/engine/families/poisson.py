"""Counts whose variance is their mean."""

from typing import Any

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Distribution
from mlmshrink.engine.symbolic.expression import Expression, exp
from mlmshrink.engine.symbolic.functions import lgamma


class Poisson(Distribution):
    """ℓ = y log μ - μ - log y!, with the log link."""

    links = ("log",)
    form, has_zeros = "counts", True

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        return y * at.eta - exp(at.eta) - lgamma(y + 1)

    def law(self, at: At) -> tuple[Any, ...]:
        """The Poisson, with a mean that NumPy can draw from."""
        return stats.poisson, np.minimum(at.mu, 1e18)

    def variance(self, at: At) -> Floats:
        """The mean itself."""
        return at.mu

    def first_guess(self, y: Floats, trials: Floats) -> Floats:
        """The logarithm of each count plus a half."""
        return np.log(y + 0.5)
