"""Proportions that may be exactly zero or one (Kubinec 2023)."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.families.beta import Beta
from mlmshrink.engine.families.distribution import At, Invalid
from mlmshrink.engine.families.shapes import Cut, Shape
from mlmshrink.engine.symbolic.expression import Expression, where
from mlmshrink.engine.symbolic.functions import log1mexp, softplus


class OrderedBeta(Beta):
    """η and two cut points decide between zero, one, and a beta distribution between them."""

    links = ("logit",)
    shapes = (Shape("phi"), Cut("zero_cut"), Cut("one_cut"))
    has_zeros = True

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        over, under = at.eta - at.zero_cut, at.one_cut - at.eta
        inside = log1mexp(at.zero_cut - at.one_cut) - softplus(-over) - softplus(-under)
        positive = where(y < 1, inside + super().log_density(y, at), -softplus(under))
        return where(y > 0, positive, -softplus(over))

    def _chances(self, at: At) -> tuple[Floats, Floats, Floats]:
        """Those of zero, of a value between, and of one."""
        zero, one = special.expit(at.zero_cut - at.eta), special.expit(at.eta - at.one_cut)
        return zero, 1 - zero - one, one

    def mean(self, at: At) -> Floats:
        """With the zeros and the ones."""
        _, between, one = self._chances(at)
        return between * at.mu + one

    def variance(self, at: At) -> Floats:
        """With the zeros and the ones."""
        _, between, one = self._chances(at)
        return between * (super().variance(at) + at.mu**2) + one - self.mean(at) ** 2

    def cdf(self, y: Floats, at: At) -> Floats:
        """The probability of y or less."""
        zero, between, one = self._chances(at)
        return zero * (y >= 0) + between * super().cdf(y, at) + one * (y >= 1)

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """New proportions."""
        (zero, _, one), uniform = self._chances(at), generator.random(at.mu.shape)
        return np.select([uniform < zero, uniform > 1 - one], [0, 1], super().draw(at, generator))

    def atoms(self, y: Floats) -> Flags:
        """Both ends."""
        return (y == 0) | (y == 1)

    def invalid(self, y: Floats) -> Iterator[Invalid]:
        """Values outside the closed interval, and a response with none inside."""
        yield next(super().invalid(y))
        ends = (y == 0) | (y == 1)
        yield Invalid(ends & ends.all(), "0 or 1", "Use family='binomial'.")

    def bounds(self, y: Floats, trials: Floats) -> Floats:
        """Ones and zeros."""
        return 1.0 * (y == 1) - (y == 0)

    def starts(self, y: Floats) -> list[list[float]]:
        """The cut points that give the zeros and ones their shares."""
        zeros, ones = (special.logit(((y == end).sum() + 0.5) / (len(y) + 2)) for end in (0, 1))
        centre = special.logit(y.mean())
        return [[*super().starts(y)[0], centre + zeros, centre - ones]]
