"""Counts that vary more than a Poisson's."""

from typing import Any

import numpy as np
from scipy import special, stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.outcome import Terms
from mlmshrink.engine.families.poisson import Poisson


class NegativeBinomial(Poisson):
    """Counts with the variance μ + αμ². The formulas hold down to α = 0, the Poisson."""

    dispersed = True

    def terms(self, eta: Floats, alpha: Floats) -> Terms:
        """Each row's log-likelihood, and its derivatives in the linear predictor."""
        mean, alpha = np.exp(eta), np.maximum(alpha, 1e-100)
        excess, size = alpha * mean, self.weights * (1 + alpha * self.counts)
        share = 1 / (1 + excess)
        weight = size * mean * share**2
        return Terms(
            self.weighted[0] * eta - size / alpha * np.log1p(excess),
            self.weights * (self.counts - mean) * share,
            weight,
            weight * (2 * share - 1),
        )

    def constant(self, alpha: Floats) -> Floats:
        """The sum of what `terms` leaves out of the log-likelihood."""
        return super().constant(alpha) + self._over_rows(_rising(self.distinct[0], alpha)[0])

    def variance(self, mean: Floats, alpha: Floats | float) -> Floats:
        """μ + αμ²."""
        return mean * (1 + alpha * mean)

    def distribution(self, mean: Floats, alpha: float) -> Any:
        """SciPy's distribution of each row's count."""
        return stats.nbinom(1 / alpha, 1 / (1 + alpha * mean)) if alpha else stats.poisson(mean)

    def draw(self, mean: Floats, alpha: float, generator: np.random.Generator) -> Floats:
        """New counts, from rates that have a gamma distribution."""
        rates = generator.gamma(1 / alpha, alpha * mean) if alpha else mean
        return super().draw(rates, alpha, generator)

    def constant_slope(self, alpha: Floats) -> Floats:
        """The derivative of `constant` in α."""
        return self._over_rows(_rising(self.distinct[0], alpha)[1])

    def _over_rows(self, table: Floats) -> Floats:
        return np.take_along_axis(table, self.distinct[1], axis=1) @ self.weights

    def loglik_slope(self, eta: Floats, alpha: Floats) -> Floats:
        """The derivative in α of the log-likelihood of `terms`."""
        mean = np.exp(eta)
        excess = alpha * mean
        return self.weights * mean * (mean * _bend(excess) - self.counts / (1 + excess))

    def slopes(self, eta: Floats, alpha: Floats, terms: Terms) -> tuple[Floats, Floats, Floats]:
        """The derivatives in α of the score and of W, and roughly the information about α."""
        damped = 1 / (np.exp(-eta) + alpha)
        of_weight = terms.weight * (self.counts / (1 + alpha * self.counts) - 2 * damped)
        return -terms.score * damped, of_weight, self.weights * damped**2


def _bend(x: Floats) -> Floats:
    """(log(1 + x) - x / (1 + x)) / x², which tends to a half."""
    safe = np.maximum(x, 1e-4)
    exact = (np.log1p(safe) - safe / (1 + safe)) / safe**2
    return np.where(x < 1e-4, 1 / 2 - x * (2 / 3 - x * 3 / 4), exact)


def _rising(y: Floats, alpha: Floats) -> tuple[Floats, Floats]:
    """The sum of log(1 + jα) over j < y, and its derivative in α.

    For a small α, differences of the gamma function cancel, and Stirling's series takes over.
    """
    theta, x = 1 / np.maximum(alpha, 1e-100), alpha * y
    exact = special.gammaln(y + theta) - special.gammaln(theta) - y * np.log(theta)
    exact_slope = theta * (y - theta * (special.digamma(y + theta) - special.digamma(theta)))
    tail = np.polynomial.Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260])
    series = (y + theta - 0.5) * np.log1p(y / theta) - y + tail(alpha / (1 + x)) - tail(alpha)
    series_slope = (y - 0.5) * y / (1 + x) - y**2 * _bend(x)
    series_slope += tail.deriv()(alpha / (1 + x)) / (1 + x) ** 2 - tail.deriv()(alpha)
    return np.where(theta > 30, series, exact), np.where(theta > 30, series_slope, exact_slope)
