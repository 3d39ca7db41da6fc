"""Counts whose variance is their mean."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import special, stats

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.families.outcome import Outcome, Terms


class Poisson(Outcome):
    """ℓ = y log μ - μ - log y!, with the log link."""

    links = ("log",)

    def terms(self, eta: Floats, alpha: Floats) -> Terms:
        """Each row's log-likelihood, and its derivatives in the linear predictor."""
        counts, weights = self.weighted
        expected = weights * np.exp(eta)
        return Terms(counts * eta - expected, counts - expected, expected, expected)

    def constant(self, alpha: Floats) -> Floats:
        """The sum of -log y!."""
        return -self._log_factorials

    @cached_property
    def _log_factorials(self) -> Floats:
        values, places = self.distinct
        return special.gammaln(values + 1)[places] @ self.weights

    @cached_property
    def distinct(self) -> tuple[Floats, Ints]:
        """A table of counts and each row's place in it, since the gamma function is costly."""
        if (largest := int(self.counts.max())) < self.counts.size:
            return np.arange(largest + 1.0), self.counts.astype(int)
        return self.counts.ravel(), np.arange(self.counts.size).reshape(self.counts.shape)

    def first_guess(self) -> Floats:
        """The logarithm of each count plus a half."""
        return np.log(self.counts + 0.5)

    def variance(self, mean: Floats, alpha: Floats | float) -> Floats:
        """The mean itself."""
        return mean

    def distribution(self, mean: Floats, alpha: float) -> Any:
        """SciPy's distribution of each row's count."""
        return stats.poisson(mean)

    def draw(self, mean: Floats, alpha: float, generator: np.random.Generator) -> Floats:
        """New counts."""
        return 1.0 * generator.poisson(np.minimum(mean, 1e18))
