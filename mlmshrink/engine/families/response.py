"""A family with the predictors that its parameters have, and any extra zeros."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.families.distribution import At, Distribution
from mlmshrink.engine.families.shapes import Shape
from mlmshrink.engine.symbolic.expression import ZERO, Expression, symbol, where
from mlmshrink.engine.symbolic.functions import softplus

CUT_ROLES = ("lower", "upper")


@dataclass(frozen=True)
class Response:
    """The distribution of a row, given its *predictors*. Each predictor is named by its role.

    Attributes
    ----------
    formulas
        The roles that have one: "mean" first, and then "zero" and "dispersion" in any order.
    n_random
        The random effects are in this many of those, from the first on.
    """

    distribution: Distribution
    formulas: tuple[str, ...] = ("mean",)
    n_random: int = 1

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The distribution's parameters that are the same in all rows."""
        return self.distribution.shapes["dispersion" in self.formulas :]

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """Those of all the predictors."""
        cuts = CUT_ROLES if self.distribution.categories else ()
        return (*self.formulas, *(shape.name for shape in self.shapes), *cuts)

    @property
    def hurdle(self) -> bool:
        """Whether all zeros are extra ones."""
        return "zero" in self.formulas and not self.distribution.has_zeros

    def _named(self, predictors: Mapping[str, Any], trials: Any) -> At:
        """What the distribution takes, from arrays or from expressions."""
        named = {**predictors, "eta": predictors["mean"], "trials": trials}
        named |= {shape.symbol: shape.value(predictors[shape.name]) for shape in self.shapes}
        if "dispersion" in predictors:
            first = self.distribution.shapes[0]
            named[first.symbol] = first.of_log(predictors["dispersion"])
        return At(**named)

    def at(self, predictors: Mapping[str, Any], trials: Any = 1.0) -> At:
        """The parameters of some rows. ``extra`` is the probability of an extra zero."""
        at = self._named(predictors, trials)
        at.mu = self.distribution.link.mean(at.eta)
        at.extra = special.expit(predictors.get("zero", -np.inf))
        return at

    def log_density(self) -> Expression:
        """In the symbols "y", "trials" and the roles."""
        y, at = symbol("y"), self._named({r: symbol(r) for r in self.roles}, symbol("trials"))
        density = self.distribution.log_density(y, at)
        if "zero" not in self.formulas:
            return density
        # The log odds of a zero against the rest, but for the rest's own density.
        zero = at.zero
        if not self.hurdle:
            own = self.distribution.log_density(ZERO, at)
            zero = where(own < zero, zero + softplus(own - zero), own + softplus(zero - own))
        return where(abs(y) > 0, density, zero) - softplus(at.zero)

    def mean(self, at: At) -> Floats:
        """For each trial, with the extra zeros."""
        return (1 - at.extra) * self.distribution.mean(at)

    def variance(self, at: At) -> Floats:
        """With the extra zeros, and finite, since residuals are measured by it."""
        variance = self.distribution.finite_variance(at)
        if "zero" not in self.formulas:
            return variance
        return (1 - at.extra) * (
            variance + at.extra * (at.trials * self.distribution.mean(at)) ** 2
        )

    def atoms(self, y: Floats) -> Flags:
        """The values that have a probability, and not a density."""
        return self.distribution.atoms(y) | ((y == 0) & self.hurdle)

    def cdf(self, y: Floats, at: At) -> Floats:
        """The probability of y or less."""
        return at.extra * (y >= 0) + (1 - at.extra) * self.distribution.cdf(y, at)

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """New responses."""
        draws = self.distribution.draw(at, generator)
        if "zero" in self.formulas:
            draws[generator.random(draws.shape) < at.extra] = 0
        return draws
