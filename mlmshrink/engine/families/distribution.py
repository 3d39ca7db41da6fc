"""What a family says of its response."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.engine.families.shapes import Shape
from mlmshrink.engine.symbolic.expression import Expression

# The parameters of some rows: ``eta``, ``trials`` and each shape's symbol. They are expressions for
# the density. Elsewhere they are arrays, with ``mu``, which is eta through the inverse link.
At = SimpleNamespace


class Invalid(NamedTuple):
    """Values of a response that a family cannot give, a word for them, and what to do instead."""

    rows: Flags
    what: str
    remedy: str


@dataclass(frozen=True)
class Distribution(ABC):
    """A family with its link.

    Attributes
    ----------
    links
        The names of the links that the family takes, with its default first.
    shapes
        Its other parameters. The first is the dispersion, which may have a formula.
    form
        The response is "numbers", "counts", "successes" among trials, or "categories".
    has_zeros
        Whether it gives exact zeros. Extra zeros then inflate those, and are otherwise a hurdle.
    least_mean
        What the mean cannot fall below, where the link does not say so.
    limit
        The name of the family that it becomes when its `Vanishing` shape is at zero.
    categories
        Their number, in that form.
    """

    links: ClassVar[tuple[str, ...]]
    shapes: ClassVar[tuple[Shape, ...]] = ()
    form: ClassVar[str] = "numbers"
    has_zeros: ClassVar[bool] = False
    least_mean: ClassVar[float] = 0.0
    limit: ClassVar[str | None] = None

    link_name: str
    categories: int = 0

    @property
    def link(self) -> Link:
        """The link function."""
        return LINKS[self.link_name]

    @property
    def is_share(self) -> bool:
        """Whether the mean lies between zero and one."""
        return "logit" in self.links

    @property
    def mean_is_link(self) -> bool:
        """Whether the mean is the inverse link of η, and nothing more."""
        return type(self).mean is Distribution.mean

    @abstractmethod
    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood, with all its constants."""

    def law(self, at: At) -> tuple[Any, ...]:
        """SciPy's distribution and its arguments. A family without one has the next four."""
        raise NotImplementedError

    def mean(self, at: At) -> Floats:
        """The response's mean, for each trial."""
        return at.mu

    def probabilities(self, at: At) -> Floats:
        """Those of the categories, along a new first axis, in a family of that form."""
        raise NotImplementedError

    def variance(self, at: At) -> Floats:
        """The response's variance."""
        law, *arguments = self.law(at)
        return law.stats(*arguments, moments="v")

    def finite_variance(self, at: At) -> Floats:
        """The same, or the squared scale where the tails make it infinite."""
        return self.variance(at)

    def cdf(self, y: Floats, at: At) -> Floats:
        """The probability of y or less."""
        law, *arguments = self.law(at)
        return law.cdf(y, *arguments)

    def draw(self, at: At, generator: np.random.Generator) -> Floats:
        """New responses."""
        law, *arguments = self.law(at)
        return 1.0 * law.rvs(*arguments, size=at.mu.shape, random_state=generator)

    def atoms(self, y: Floats) -> Flags:
        """The values that have a probability, and not a density."""
        return ((y == 0) & self.has_zeros) | (self.form != "numbers")

    def invalid(self, y: Floats) -> Iterator[Invalid]:
        """What is wrong with a response of the right form."""
        yield from ()

    def collapse(self, shapes: Mapping[str, float]) -> str:
        """Why the likelihood has no maximum, and the remedy, if estimated shapes show that."""
        return ""

    def bounds(self, y: Floats, trials: Floats) -> Floats:
        """±1 where a row's probability tends to one as η goes to ±∞, and elsewhere zero."""
        return -1.0 * (y == 0) * self.has_zeros

    def first_guess(self, y: Floats, trials: Floats) -> Floats:
        """A linear predictor near each row's observed value."""
        return self.link.of_mean(y)

    def starts(self, y: Floats) -> list[list[float]]:
        """Reported values of the shapes to start from, the likeliest first."""
        return [[]]

    def latent_variance(self, at: At) -> Floats:
        """The residual variance on the link's scale (Nakagawa, Johnson and Schielzeth 2017)."""
        return np.log1p(self.variance(at) / at.mu**2)
