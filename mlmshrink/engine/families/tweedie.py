"""Amounts that may be exactly zero: sums of a Poisson number of gamma amounts."""

from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np
from scipy import special, stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Distribution, Invalid
from mlmshrink.engine.families.shapes import Power, Shape
from mlmshrink.engine.symbolic.expression import Expression, apply, exp, log, where
from mlmshrink.engine.symbolic.functions import lgamma, maximum

# The density and the distribution function are sums over that number. These many terms around the
# largest hold all of either, if they are spread out where the peak is wide.
_TERMS, _BEFORE_PEAK, _TERMS_PER_SD = 48, 21, 2.8
# Below this power, the amounts in a sum are all the same to a thousandth.
_LATTICE = 1 + 1e-6


class Tweedie(Distribution):
    """The variance is φμᵖ, for a power p between one and two (Dunn and Smyth 2005)."""

    links = ("log",)
    shapes = (Shape("phi"), Power("power"))
    has_zeros = True

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood. Its series does not depend on the mean."""
        low, high = at.power - 1, 2 - at.power
        kernel = -(y * exp(-low * at.eta) / low + exp(high * at.eta) / high) / at.phi
        shape, peak = high / low, exp(high * log(y)) / (high * at.phi)
        step = apply("held", maximum(exp(log(peak * low) / 2) / _TERMS_PER_SD, 1))
        first = maximum(apply("floor", peak / step) - _BEFORE_PEAK, 1)
        rate = shape * log(y / (low * at.phi)) - log(high * at.phi)

        def log_term(count: Expression) -> Expression:
            return count * rate - lgamma(count + 1) - lgamma(count * shape)

        logs = [log_term(step * (first + j)) for j in range(_TERMS)]
        largest = apply("held", reduce(maximum, logs))
        series = largest + log(sum(exp(term - largest) for term in logs) * step / y)
        return kernel + where(y > 0, series, 0)

    def _parts(self, at: At) -> tuple[Floats, Floats, Floats]:
        """The mean number of amounts, and each one's shape and scale."""
        low, high = np.maximum(at.power - 1, 1e-12), np.maximum(2 - at.power, 1e-12)
        return at.mu**high / (high * at.phi), high / low, at.phi * low * at.mu**low

    def variance(self, at: At) -> Floats:
        """φμᵖ."""
        return at.phi * at.mu**at.power

    def cdf(self, y: Floats, at: At) -> Floats:
        """The probability of y or less."""
        rate, shape, scale = self._parts(at)
        step = np.ceil(np.sqrt(rate * (at.power - 1)) / _TERMS_PER_SD + 1e-9)
        first, reach = np.maximum(rate - 8 * rate**0.5, 0) // step, 16 * rate**0.5 + 12
        total = np.zeros(np.broadcast(y, rate).shape)
        for j in range(int((reach / step).max()) + 1):
            count = step * (first + j)
            below = np.where(count, special.gammainc(count * shape, np.abs(y) / scale), 1)
            total += step * stats.poisson.pmf(count, rate) * below
        return np.where(y < 0, 0, np.minimum(total, 1))

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """New amounts."""
        rate, shape, scale = self._parts(at)
        return generator.gamma(generator.poisson(np.minimum(rate, 1e18)) * shape, scale)

    def invalid(self, y: Floats) -> Iterator[Invalid]:
        """Negative values."""
        yield Invalid(y < 0, "negative", "Use lmer, or family='student_t'.")

    def collapse(self, shapes: Mapping[str, float]) -> str:
        """At a power of one the density is infinite on the multiples of φ."""
        if shapes["power"] > _LATTICE:
            return ""
        return (
            "the power runs to 1. If the values are multiples of one amount, count them in that, "
            "and use family='poisson' or 'negative_binomial1'. Otherwise simplify the model."
        )

    def first_guess(self, y: Floats, trials: Floats) -> Floats:
        """The logarithm of each amount plus a part of their mean."""
        return np.log(y + y.mean() / 5)

    def starts(self, y: Floats) -> list[list[float]]:
        """As if the model explained half of the variance."""
        return [[y.var() / y.mean() ** 1.5 / 2, 1.5]]
