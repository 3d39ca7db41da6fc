"""Proportions strictly between zero and one."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from scipy import special, stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Distribution, Invalid
from mlmshrink.engine.families.shapes import Shape
from mlmshrink.engine.symbolic.expression import Expression, exp, log
from mlmshrink.engine.symbolic.functions import lgamma


class Beta(Distribution):
    """The variance is μ(1 - μ) / (1 + φ)."""

    links: ClassVar[tuple[str, ...]] = ("logit", "probit", "cloglog")
    shapes: ClassVar[tuple[Shape, ...]] = (Shape("phi"),)

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        a, b = (at.phi * exp(chance) for chance in self.link.log_chances(at.eta))
        return (a - 1) * log(y) + (b - 1) * log(1 - y) - lgamma(a) - lgamma(b) + lgamma(at.phi)

    def law(self, at: At) -> tuple[Any, ...]:
        """The beta."""
        mu = np.clip(at.mu, 1e-15, 1 - 1e-15)
        return stats.beta, mu * at.phi, (1 - mu) * at.phi

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """New proportions. A small precision would round some to zero or one."""
        return np.clip(super().draw(at, generator), 1e-300, 1 - 2**-53)

    def invalid(self, y: Floats) -> Iterator[Invalid]:
        """Values outside the open interval."""
        remedy = "Divide a percentage by 100. For amounts, use family='gamma' or 'gaussian'."
        yield Invalid((y < 0) | (y > 1), "outside 0 to 1", remedy)
        yield Invalid((y == 0) | (y == 1), "0 or 1", "Use family='ordered_beta'.")

    def first_guess(self, y: Floats, trials: Floats) -> Floats:
        """The link of each proportion, moved a little towards their mean."""
        return self.link.of_mean(0.9 * y + 0.1 * y.mean())

    def starts(self, y: Floats) -> list[list[float]]:
        """As if the model explained half of the variance."""
        return [[2 * y.mean() * (1 - y.mean()) / y.var() - 1]]

    def latent_variance(self, at: At) -> Floats:
        """That of the logit of the response, taken to the link's scale by the delta method."""
        _, a, b = self.law(at)
        stretch = at.mu * (1 - at.mu) / self.link.slope(at.eta)
        return (special.polygamma(1, a) + special.polygamma(1, b)) * stretch**2
