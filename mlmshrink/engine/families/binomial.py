"""Successes among trials. Each link has a concave log-likelihood, so W is never negative."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import special, stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.outcome import Outcome, Terms


def _logit_terms(eta: Floats, successes: Floats, trials: Floats) -> Terms:
    # Both tails keep their digits, which a separated fit needs.
    odds = np.exp(np.minimum(eta, 300))
    total = 1 + odds
    failure = 1 / total
    success = odds * failure
    expected = trials * success
    weight = expected * failure
    loglik = successes * np.minimum(eta, 300) - trials * np.log(total)
    return Terms(loglik, successes - expected, weight, weight * (failure - success))


def _probit_terms(eta: Floats, successes: Floats, trials: Floats) -> Terms:
    def side(x: Floats, count: Floats) -> tuple[Floats, ...]:
        log_chance = special.log_ndtr(x)
        hazard = np.exp(-(x**2) / 2 - log_chance) / np.sqrt(2 * np.pi)
        weight = np.clip(hazard * (hazard + x), 0, 1)
        weight_slope = hazard - weight * (2 * hazard + x)
        return count * log_chance, count * hazard, count * weight, count * weight_slope

    up, down = side(eta, successes), side(-eta, trials - successes)
    return Terms(up[0] + down[0], up[1] - down[1], up[2] + down[2], up[3] - down[3])


def _cloglog_terms(eta: Floats, successes: Floats, trials: Floats) -> Terms:
    rate = np.exp(np.clip(eta, -700, 100))
    chance, failures = -np.expm1(-rate), (trials - successes) * rate
    score = rate * np.exp(-rate) / chance
    weight = np.maximum(score * (rate + score - 1), 0)
    weight_slope = weight * (1 - rate - 2 * score) + score * rate
    return Terms(
        successes * np.log(chance) - failures,
        successes * score - failures,
        successes * weight + failures,
        successes * weight_slope + failures,
    )


_TERMS = {"logit": _logit_terms, "probit": _probit_terms, "cloglog": _cloglog_terms}


class Binomial(Outcome):
    """ℓ = y log μ + (n - y) log(1 - μ), plus the logarithm of the binomial coefficient."""

    links = tuple(_TERMS)
    bounded = True

    def terms(self, eta: Floats, alpha: Floats) -> Terms:
        """Each row's log-likelihood, and its derivatives in the linear predictor."""
        return _TERMS[self.link_name](eta, *self.weighted)

    def constant(self, alpha: Floats) -> Floats:
        """The sum of the logarithms of the binomial coefficients."""
        return self._log_coefficients

    @cached_property
    def _log_coefficients(self) -> Floats:
        if (self.trials == 1).all():
            return np.zeros(1)
        ways = special.betaln(self.counts + 1, self.trials - self.counts + 1)
        return -(ways + np.log1p(self.trials)) @ self.weights

    def first_guess(self) -> Floats:
        """The link of each row's rate, with half a success and half a failure added."""
        return self.link.of_mean((self.counts + 0.5) / (self.trials + 1))

    def variance(self, mean: Floats, alpha: Floats | float) -> Floats:
        """The variance of one trial."""
        return mean * (1 - mean)

    def distribution(self, mean: Floats, alpha: float) -> Any:
        """SciPy's distribution of each row's successes."""
        return stats.binom(np.rint(self.trials).astype(int), mean)

    def draw(self, mean: Floats, alpha: float, generator: np.random.Generator) -> Floats:
        """New numbers of successes."""
        return 1.0 * generator.binomial(np.rint(self.trials).astype(int), mean)
