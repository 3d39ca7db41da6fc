"""What the engine needs to know of a response's distribution."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.families.links import LINKS, Link


class Terms(NamedTuple):
    """For each row: the log-likelihood ℓ without its constant, dℓ/dη, W = -d²ℓ/dη², and dW/dη."""

    loglik: Floats
    score: Floats
    weight: Floats
    weight_slope: Floats


@dataclass(frozen=True)
class Outcome(ABC):
    """A family bound to its observed values. α is its dispersion: a column, with a row a member.

    Attributes
    ----------
    links
        The names of the links that the family takes, with its default first.
    dispersed, bounded
        Whether α is estimated, and whether the counts are successes among trials.
    counts
        Responses × rows: one response for all members of a batch, or one for each.
    trials
        The most that each count can be, if it is bounded, and otherwise one.
    weights
        Multipliers of each row's log-likelihood.
    """

    links: ClassVar[tuple[str, ...]]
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
    def weighted(self) -> tuple[Floats, Floats]:
        """The counts and the trials, times the weights."""
        return self.counts * self.weights, self.trials * self.weights

    @cached_property
    def magnitude(self) -> Floats:
        """The size of the terms that cancel in ℓ, to which its rounding error is proportional."""
        return self.weighted[0].sum(axis=1) * 4 + self.weighted[1].sum()

    @abstractmethod
    def terms(self, eta: Floats, alpha: Floats) -> Terms:
        """Each row's log-likelihood, and its derivatives in the linear predictor."""

    @abstractmethod
    def constant(self, alpha: Floats) -> Floats:
        """The sum of what `terms` leaves out of the log-likelihood."""

    @abstractmethod
    def first_guess(self) -> Floats:
        """A linear predictor near each row's observed value."""

    @abstractmethod
    def variance(self, mean: Floats, alpha: Floats | float) -> Floats:
        """The variance of a count, or of one trial."""

    @abstractmethod
    def distribution(self, mean: Floats, alpha: float) -> Any:
        """SciPy's distribution of each row's count."""

    @abstractmethod
    def draw(self, mean: Floats, alpha: float, generator: np.random.Generator) -> Floats:
        """New counts."""

    def constant_slope(self, alpha: Floats) -> Floats:
        """In a dispersed family, the derivative of `constant` in α."""
        raise NotImplementedError

    def loglik_slope(self, eta: Floats, alpha: Floats) -> Floats:
        """In a dispersed family, the derivative in α of the log-likelihood of `terms`."""
        raise NotImplementedError

    def slopes(self, eta: Floats, alpha: Floats, terms: Terms) -> tuple[Floats, Floats, Floats]:
        """In a dispersed family, those of the score and of W, and roughly α's information."""
        raise NotImplementedError
