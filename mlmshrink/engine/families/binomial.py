"""Successes among trials."""

from typing import Any

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Distribution
from mlmshrink.engine.symbolic.expression import Expression
from mlmshrink.engine.symbolic.functions import log_choose, softplus


class Binomial(Distribution):
    """ℓ = y log μ + (n - y) log(1 - μ), plus the logarithm of the binomial coefficient."""

    links = ("logit", "probit", "cloglog")
    form, has_zeros = "successes", True

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        if self.link_name == "logit":
            # The log odds are η itself, which halves the work of the commonest model.
            return y * at.eta - at.trials * softplus(at.eta) + log_choose(at.trials, y)
        success, failure = self.link.log_chances(at.eta)
        return y * success + (at.trials - y) * failure + log_choose(at.trials, y)

    def law(self, at: At) -> tuple[Any, ...]:
        """The binomial."""
        return stats.binom, np.rint(at.trials).astype(int), at.mu

    def variance(self, at: At) -> Floats:
        """nμ(1 - μ)."""
        return at.trials * at.mu * (1 - at.mu)

    def bounds(self, y: Floats, trials: Floats) -> Floats:
        """Rows of only successes, or only failures."""
        return 1.0 * (y == trials) - (y == 0)

    def first_guess(self, y: Floats, trials: Floats) -> Floats:
        """The link of each row's rate, with half a success and half a failure added."""
        return self.link.of_mean((y + 0.5) / (trials + 1))

    def latent_variance(self, at: At) -> Floats:
        """That of the error whose threshold gives a success."""
        return np.full(at.mu.shape, self.link.latent_variance)
