"""The link functions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats


class Link(NamedTuple):
    """The linear predictor η from the mean μ, μ from η, and dμ/dη.

    Attributes
    ----------
    latent_variance
        The variance of the error whose threshold gives a binary response.
    """

    of_mean: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    latent_variance: float


def _normal_density(eta: Floats) -> Floats:
    return np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)


LINKS = {
    "logit": Link(
        special.logit,
        special.expit,
        lambda eta: special.expit(eta) * special.expit(-eta),
        np.pi**2 / 3,
    ),
    "probit": Link(special.ndtri, special.ndtr, _normal_density, 1.0),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        lambda eta: -np.expm1(-np.exp(np.minimum(eta, 100))),
        lambda eta: np.exp(eta - np.exp(np.minimum(eta, 100))),
        np.pi**2 / 6,
    ),
    "log": Link(np.log, np.exp, np.exp, np.nan),
}
