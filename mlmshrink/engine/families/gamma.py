"""Positive amounts whose sd is a multiple of their mean."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Distribution, Invalid
from mlmshrink.engine.families.shapes import Shape
from mlmshrink.engine.symbolic.expression import Expression, exp, log
from mlmshrink.engine.symbolic.functions import lgamma


class Gamma(Distribution):
    """The variance is μ² / shape."""

    links = ("log",)
    shapes = (Shape("shape"),)

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        gap = log(y) - at.eta
        return at.shape * (gap + 1 - exp(gap)) + (
            at.shape * (log(at.shape) - 1) - lgamma(at.shape) - log(y)
        )

    def law(self, at: At) -> tuple[Any, ...]:
        """The gamma."""
        return stats.gamma, at.shape, 0, at.mu / at.shape

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """New amounts. A small shape would round some to zero."""
        return np.maximum(super().draw(at, generator), 1e-300)

    def invalid(self, y: Floats) -> Iterator[Invalid]:
        """Zeros and negative values."""
        yield Invalid(y < 0, "negative", "Use lmer, or family='student_t'.")
        yield Invalid(y == 0, "zero", "Use family='tweedie', or add zero='~ 1' for a hurdle.")

    def starts(self, y: Floats) -> list[list[float]]:
        """As if the model explained half of the variance."""
        return [[2 / np.log1p(y.var() / y.mean() ** 2)]]
