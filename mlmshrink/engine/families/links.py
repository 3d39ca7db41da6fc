"""The link functions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.symbolic.expression import Expression, exp, log, where
from mlmshrink.engine.symbolic.functions import log1mexp, log_ndtr, softplus


class Link(NamedTuple):
    """The linear predictor η from the mean μ, μ from η, and dμ/dη.

    Attributes
    ----------
    latent_variance
        The variance of the error whose threshold gives a binary response.
    log_chances
        Where the mean is a probability: log μ and log(1 - μ), as expressions in η.
    """

    of_mean: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    latent_variance: float = np.nan
    log_chances: Callable[[Expression], tuple[Expression, Expression]] = lambda eta: (
        log(eta),
        log(1 - eta),
    )

    def stretched(self, size: float, shift: float) -> "Link":
        """The link of the mean plus ``shift``, over ``size``."""
        return Link(
            lambda mean: self.of_mean(mean + shift) / size,
            lambda eta: self.mean(size * eta) - shift,
            lambda eta: size * self.slope(size * eta),
        )


def _normal_density(eta: Floats) -> Floats:
    return np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)


def _cloglog_chances(eta: Expression) -> tuple[Expression, Expression]:
    # Beyond these, the first is η or zero to all digits, and its derivatives would overflow.
    rate = exp(where(eta > 100, 100, eta))
    return where(eta < -40, eta, log1mexp(-rate)), -rate


LINKS = {
    "logit": Link(
        special.logit,
        special.expit,
        lambda eta: special.expit(eta) * special.expit(-eta),
        np.pi**2 / 3,
        lambda eta: (-softplus(-eta), -softplus(eta)),
    ),
    "probit": Link(
        special.ndtri,
        special.ndtr,
        _normal_density,
        1.0,
        lambda eta: (log_ndtr(eta), log_ndtr(-eta)),
    ),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        lambda eta: -np.expm1(-np.exp(np.minimum(eta, 100))),
        lambda eta: np.exp(eta - np.exp(np.minimum(eta, 100))),
        np.pi**2 / 6,
        _cloglog_chances,
    ),
    "log": Link(np.log, np.exp, np.exp),
    "identity": Link(np.positive, np.positive, np.ones_like),
}
