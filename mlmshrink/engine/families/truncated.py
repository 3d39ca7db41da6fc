"""Counts that are seen only if they are positive."""

from collections.abc import Iterator

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Invalid
from mlmshrink.engine.families.negative_binomial import NegativeBinomial
from mlmshrink.engine.families.poisson import Poisson
from mlmshrink.engine.symbolic.expression import ZERO, Expression
from mlmshrink.engine.symbolic.functions import log1mexp, maximum


class _Truncated(Poisson):
    """Stands before a family of counts. μ stays that family's mean, with its zeros."""

    has_zeros, least_mean = False, 1.0

    def log_density(self, y: Expression, at: At) -> Expression:
        """The count's, given that it is not zero."""
        # By then the count is one for certain.
        at = At(**vars(at) | {"eta": maximum(at.eta, -40)})
        return super().log_density(y, at) - log1mexp(super().log_density(ZERO, at))

    def _above(self, y: Floats | float, at: At) -> Floats:
        law, *arguments = self.law(at)
        return np.maximum(law.sf(y, *arguments), 1e-300)

    def mean(self, at: At) -> Floats:
        """μ over the probability of a positive count."""
        return np.maximum(at.mu / self._above(0, at), 1)

    def variance(self, at: At) -> Floats:
        """From the second moment, which truncation only rescales."""
        mean, dispersion = self.mean(at), super().variance(at) / np.maximum(at.mu, 1e-300)
        return np.maximum(mean * (dispersion + at.mu - mean), 0)

    def cdf(self, y: Floats, at: At) -> Floats:
        """The probability of y or less."""
        return np.where(y < 1, 0, 1 - self._above(y, at) / self._above(0, at))

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """Inverting the distribution is slow, so it only replaces the zeros."""
        draws, (law, *arguments) = super().draw(at, generator), self.law(at)
        some = [np.broadcast_to(argument, draws.shape)[draws == 0] for argument in arguments]
        tails = (1 - generator.random(len(some[0]))) * law.sf(0, *some)
        draws[draws == 0] = np.fmax(law.isf(np.maximum(tails, 1e-12), *some), 1)
        return draws

    def invalid(self, y: Floats) -> Iterator[Invalid]:
        """Zeros."""
        whole = "negative_binomial" if self.shapes else "poisson"
        yield Invalid(y == 0, "zero", f"Add zero='~ 1' for a hurdle, or use family={whole!r}.")

    def bounds(self, y: Floats, trials: Floats) -> Floats:
        """Counts of one."""
        return -1.0 * (y == 1)

    def latent_variance(self, at: At) -> Floats:
        """That of the counts before truncation."""
        return np.log1p(super().variance(at) / at.mu**2)


class TruncatedPoisson(_Truncated):
    """The Poisson without its zeros."""


class TruncatedNegativeBinomial(_Truncated, NegativeBinomial):
    """The negative binomial without its zeros."""

    limit = "truncated_poisson"
