"""Ordered categories, numbered from zero."""

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Distribution
from mlmshrink.engine.symbolic.expression import Expression, where
from mlmshrink.engine.symbolic.functions import log1mexp

# On the scale of the link, this stands for the infinite cut points at the two ends.
_END = 1000.0


class Ordinal(Distribution):
    """P(y ≤ j) = F(cutⱼ - η). The density gets a row's ``lower`` and ``upper`` cut point.

    Elsewhere ``cuts`` has them all, along its first axis.
    """

    links = ("logit", "probit")
    form = "categories"

    def log_density(self, y: Expression, at: At) -> Expression:
        """The logarithm of a difference of F, taken in the tail where that has its digits."""
        low = where(y < 0.5, -_END, at.lower - at.eta)
        high = where(y > self.categories - 1.5, _END, at.upper - at.eta)
        turned = low + high > 0
        more, _ = self.link.log_chances(where(turned, -low, high))
        less, _ = self.link.log_chances(where(turned, -high, low))
        return more + log1mexp(less - more)

    def probabilities(self, at: At) -> Floats:
        """Those of the categories, along a new first axis."""
        return np.diff(self.link.mean(at.cuts - at.eta), axis=0, prepend=0, append=1)

    def mean(self, at: At) -> Floats:
        """That of the category's number."""
        return self.link.mean(at.eta - at.cuts).sum(axis=0)

    def variance(self, at: At) -> Floats:
        """That of the category's number."""
        squares = np.tensordot(np.arange(self.categories) ** 2, self.probabilities(at), 1)
        return squares - self.mean(at) ** 2

    def cdf(self, y: Floats, at: At) -> Floats:
        """The probability of y or less."""
        return sum((p * (j <= y) for j, p in enumerate(self.probabilities(at))), 0 * y)

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """The cut points below η plus a latent error."""
        latent = at.eta + self.link.of_mean(generator.random(at.eta.shape))
        return 1.0 * (at.cuts < latent).sum(axis=0)

    def bounds(self, y: Floats, trials: Floats) -> Floats:
        """The highest and the lowest category."""
        return 1.0 * (y == self.categories - 1) - (y == 0)

    def first_guess(self, y: Floats, trials: Floats) -> Floats:
        """The link of the middle of each row's category."""
        counts = np.bincount(y.astype(int), minlength=self.categories)
        return self.link.of_mean((counts.cumsum() - counts / 2) / len(y))[y.astype(int)]

    def latent_variance(self, at: At) -> Floats:
        """That of the error whose thresholds give the categories."""
        return np.full(at.mu.shape, self.link.latent_variance)
