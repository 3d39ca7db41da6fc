"""Successes among trials whose probability varies from row to row."""

from typing import Any

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.binomial import Binomial
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.shapes import Vanishing
from mlmshrink.engine.symbolic.expression import Expression, exp
from mlmshrink.engine.symbolic.functions import log_rising, maximum


class BetaBinomial(Binomial):
    """The probability has a beta distribution with the precision φ = 1/α."""

    limit = "binomial"
    shapes = (Vanishing("phi", "alpha", -1, "the successes vary no more than binomial ones do"),)

    def log_density(self, y: Expression, at: At) -> Expression:
        """The binomial's, and what the beta distribution adds."""
        success, failure = self.link.log_chances(at.eta)
        added = log_rising(at.alpha * exp(-maximum(success, -100)), y)
        added += log_rising(at.alpha * exp(-maximum(failure, -100)), at.trials - y)
        return super().log_density(y, at) + added - log_rising(at.alpha, at.trials)

    def law(self, at: At) -> tuple[Any, ...]:
        """The beta-binomial, which at a precision of 1e8 is the binomial to six digits."""
        phi, mu = 1 / np.maximum(at.alpha, 1e-8), np.clip(at.mu, 1e-15, 1 - 1e-15)
        return stats.betabinom, np.rint(at.trials).astype(int), mu * phi, (1 - mu) * phi

    def variance(self, at: At) -> Floats:
        """nμ(1 - μ)(φ + n) / (φ + 1)."""
        return super().variance(at) * (1 + at.alpha * at.trials) / (1 + at.alpha)

    def starts(self, y: Floats) -> list[list[float]]:
        """Trials that are a little correlated."""
        return [[20]]
