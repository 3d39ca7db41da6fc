"""The link functions. Each binomial one has a concave log-likelihood, so W is never negative."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats


class Terms(NamedTuple):
    """For each row: ℓ without its constant, the score, W, and dW/dη."""

    loglik: Floats
    score: Floats
    weight: Floats
    weight_slope: Floats


class Link(NamedTuple):
    """η from μ, μ from η, and dμ/dη.

    Attributes
    ----------
    terms
        Of η, the count and its weight or number of trials.
    latent_variance
        That of the error whose threshold gives a binary response.
    """

    of_mean: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    terms: Callable[[Floats, Floats, Floats], Terms]
    latent_variance: float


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


def _normal_density(eta: Floats) -> Floats:
    return np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)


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


def _poisson_terms(eta: Floats, counts: Floats, weights: Floats) -> Terms:
    expected = weights * np.exp(eta)
    return Terms(counts * eta - expected, counts - expected, expected, expected)


LINKS = {
    "logit": Link(
        special.logit,
        special.expit,
        lambda eta: special.expit(eta) * special.expit(-eta),
        _logit_terms,
        np.pi**2 / 3,
    ),
    "probit": Link(special.ndtri, special.ndtr, _normal_density, _probit_terms, 1.0),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        lambda eta: -np.expm1(-np.exp(np.minimum(eta, 100))),
        lambda eta: np.exp(eta - np.exp(np.minimum(eta, 100))),
        _cloglog_terms,
        np.pi**2 / 6,
    ),
    "log": Link(np.log, np.exp, np.exp, _poisson_terms, np.nan),
}
