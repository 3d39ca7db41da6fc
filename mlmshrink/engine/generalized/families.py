"""The distributions of a response, each bound to its observed values."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special, stats

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.generalized.links import LINKS, Link, Terms


@dataclass(frozen=True)
class Outcome:
    """A response. The dispersion α is passed as a column, with a row for each member.

    Attributes
    ----------
    counts
        Responses × rows: one response for all members of a batch, or one for each.
    trials
        The most that each count can be, if it is binomial, and otherwise one.
    weights
        Multipliers of each row's log-likelihood.
    """

    links: ClassVar[tuple[str, ...]] = ("log",)
    dispersed: ClassVar[bool] = False
    bounded: ClassVar[bool] = False

    link_name: str
    counts: Floats
    trials: Floats
    weights: Floats

    @property
    def link(self) -> Link:
        """The link function."""
        return LINKS[self.link_name]

    def members(self, chosen: Ints) -> Self:
        """Some members' responses."""
        return self if len(self.counts) == 1 else replace(self, counts=self.counts[chosen])

    @cached_property
    def _weighted(self) -> tuple[Floats, Floats]:
        return self.counts * self.weights, self.trials * self.weights

    @cached_property
    def magnitude(self) -> Floats:
        """The size of the terms that cancel in ℓ, to which its rounding error is proportional."""
        return self._weighted[0].sum(axis=1) * 4 + self._weighted[1].sum()

    def terms(self, eta: Floats, alpha: Floats) -> Terms:
        """ℓ and its derivatives."""
        return self.link.terms(eta, *self._weighted)

    def first_guess(self) -> Floats:
        """An η near each row's own value."""
        return self.link.of_mean((self.counts + 0.5) / (self.trials + self.bounded))

    def constant(self, alpha: Floats) -> Floats:
        """The sum of what `terms` leaves out of ℓ."""
        return self._constant

    @cached_property
    def _constant(self) -> Floats:
        values, places = self._distinct
        return -special.gammaln(values + 1)[places] @ self.weights

    @cached_property
    def _distinct(self) -> tuple[Floats, Ints]:
        """Counts repeat, and the gamma function costs more than all else in a row."""
        if (largest := int(self.counts.max())) < self.counts.size:
            return np.arange(largest + 1.0), self.counts.astype(int)
        return self.counts.ravel(), np.arange(self.counts.size).reshape(self.counts.shape)

    def distribution(self, mean: Floats, alpha: float) -> Any:
        """SciPy's, for the count of each row."""
        return stats.nbinom(1 / alpha, 1 / (1 + alpha * mean)) if alpha else stats.poisson(mean)

    def draw(self, mean: Floats, alpha: float, generator: np.random.Generator) -> Floats:
        """New counts."""
        if self.bounded:
            return 1.0 * generator.binomial(np.rint(self.trials).astype(int), mean)
        rate = generator.gamma(1 / alpha, alpha * mean) if alpha else mean
        return 1.0 * generator.poisson(np.minimum(rate, 1e18))

    def variance(self, mean: Floats, alpha: Floats | float) -> Floats:
        """That of one trial, or of a count."""
        return mean * (1 + (alpha - self.bounded) * mean)


@dataclass(frozen=True)
class Poisson(Outcome):
    """Counts whose variance is their mean."""


@dataclass(frozen=True)
class Binomial(Outcome):
    """Successes among trials."""

    links = ("logit", "probit", "cloglog")
    bounded = True

    @cached_property
    def _constant(self) -> Floats:
        if (self.trials == 1).all():
            return np.zeros(1)
        ways = special.betaln(self.counts + 1, self.trials - self.counts + 1)
        return -(ways + np.log1p(self.trials)) @ self.weights

    def distribution(self, mean: Floats, alpha: float) -> Any:
        """SciPy's, for the successes of each row."""
        return stats.binom(np.rint(self.trials).astype(int), mean)


@dataclass(frozen=True)
class NegativeBinomial(Outcome):
    """Counts with the variance μ + αμ². The formulas hold down to α = 0, the Poisson."""

    dispersed = True

    def terms(self, eta: Floats, alpha: Floats) -> Terms:
        """ℓ and its derivatives."""
        mean, alpha = np.exp(eta), np.maximum(alpha, 1e-100)
        excess, size = alpha * mean, self.weights * (1 + alpha * self.counts)
        share = 1 / (1 + excess)
        weight = size * mean * share**2
        return Terms(
            self._weighted[0] * eta - size / alpha * np.log1p(excess),
            self.weights * (self.counts - mean) * share,
            weight,
            weight * (2 * share - 1),
        )

    def constant(self, alpha: Floats) -> Floats:
        """The sum of what `terms` leaves out of ℓ."""
        return self._constant + self._over_rows(_rising(self._distinct[0], alpha)[0])

    def constant_slope(self, alpha: Floats) -> Floats:
        """Its derivative in α."""
        return self._over_rows(_rising(self._distinct[0], alpha)[1])

    def _over_rows(self, table: Floats) -> Floats:
        return np.take_along_axis(table, self._distinct[1], axis=1) @ self.weights

    def loglik_slope(self, eta: Floats, alpha: Floats) -> Floats:
        """The derivative in α of the ℓ of `terms`."""
        mean = np.exp(eta)
        excess = alpha * mean
        return self.weights * mean * (mean * _bend(excess) - self.counts / (1 + excess))

    def slopes(self, eta: Floats, alpha: Floats, terms: Terms) -> tuple[Floats, Floats, Floats]:
        """The derivatives in α of the score and of W, and roughly the information about α."""
        damped = 1 / (np.exp(-eta) + alpha)
        of_weight = terms.weight * (self.counts / (1 + alpha * self.counts) - 2 * damped)
        return -terms.score * damped, of_weight, self.weights * damped**2


def _bend(x: Floats) -> Floats:
    """(log(1 + x) - x / (1 + x)) / x², which tends to a half."""
    safe = np.maximum(x, 1e-4)
    exact = (np.log1p(safe) - safe / (1 + safe)) / safe**2
    return np.where(x < 1e-4, 1 / 2 - x * (2 / 3 - x * 3 / 4), exact)


def _rising(y: Floats, alpha: Floats) -> tuple[Floats, Floats]:
    """The sum of log(1 + jα) over j < y, and its derivative in α.

    For a small α, differences of the gamma function cancel, and Stirling's series takes over.
    """
    theta, x = 1 / np.maximum(alpha, 1e-100), alpha * y
    exact = special.gammaln(y + theta) - special.gammaln(theta) - y * np.log(theta)
    exact_slope = theta * (y - theta * (special.digamma(y + theta) - special.digamma(theta)))
    tail = np.polynomial.Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260])
    series = (y + theta - 0.5) * np.log1p(y / theta) - y + tail(alpha / (1 + x)) - tail(alpha)
    series_slope = (y - 0.5) * y / (1 + x) - y**2 * _bend(x)
    series_slope += tail.deriv()(alpha / (1 + x)) / (1 + x) ** 2 - tail.deriv()(alpha)
    return np.where(theta > 30, series, exact), np.where(theta > 30, series_slope, exact_slope)


FAMILIES: dict[str, type[Outcome]] = {
    "binomial": Binomial,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
}
