"""What the engine asks of a known covariance between levels."""

from abc import ABC, abstractmethod
from typing import Any

from mlmshrink.arrays import Floats


class Relation(ABC):
    """K = TT', for a square and regular T. The methods take a stack of vectors × levels.

    Attributes
    ----------
    variances
        The diagonal of K.
    """

    variances: Floats

    @abstractmethod
    def to_levels(self, vectors: Floats) -> Floats:
        """T times each vector."""

    @abstractmethod
    def from_levels(self, vectors: Floats) -> Floats:
        """T' times each vector."""

    @abstractmethod
    def level_scores(self, vectors: Floats) -> Floats:
        """The inverse of `from_levels`, for sums over rows."""

    @abstractmethod
    def arrays(self) -> dict[str, Any]:
        """The arguments that make it again."""
