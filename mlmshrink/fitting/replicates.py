"""Drawing responses from a fit and fitting them in batches: what every kind of model offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.fitting.state import Fitted
from mlmshrink.limits import require_count

# The most replicates, and simulated values, in one batch.
_REPLICATES, _VALUES = 500, 1_000_000


class Batch(NamedTuple):
    """Some replicates and their own stream of random numbers."""

    size: int
    generator: np.random.Generator


class Refits(NamedTuple):
    """The estimates of a batch of replicates.

    Attributes
    ----------
    beta, roots, scales
        The user's β, roots of the working covariance, and σ².
    residual
        The mean residual variance of a row.
    whole
        Gives one member as a fit with its own rows.
    """

    beta: Floats
    roots: Floats
    scales: Floats
    residual_params: Floats
    residual: Floats
    values: Floats
    converged: Flags
    whole: Callable[[int], Fitted]


class Simulator(ABC):
    """Simulates a fit. Its draws are rows × replicates, in the form that `refit` takes.

    ``batch_size`` is how many replicates it pays to fit at once.
    """

    def __init__(self, fit: Fitted, batch_size: int) -> None:
        self.fit, self.batch_size = fit, batch_size

    @abstractmethod
    def draw(self, batch: Batch) -> Floats:
        """With new random effects."""

    @abstractmethod
    def responses(self, draws: Floats) -> Floats:
        """The draws on the scale of the formula's left side."""

    @abstractmethod
    def refit(self, draws: Floats) -> Refits:
        """Fit the model to each of the draws, of this model or of one nested in it."""

    def batches(self, count: int, seed: Any) -> list[Batch]:
        """Cut ``count`` replicates into batches that depend only on the design."""
        require_count("The number of replicates", count)
        size = max(min(_REPLICATES, self.batch_size, _VALUES // self.fit.problem.nobs), 1)
        sizes = [min(size, count - first) for first in range(0, count, size)]
        return list(map(Batch, sizes, streams(seed, len(sizes))))


def streams(seed: Any, count: int) -> list[np.random.Generator]:
    """Independent generators, also from a seed that cannot spawn them itself."""
    return np.random.default_rng(np.random.default_rng(seed).integers(2**62, size=2)).spawn(count)
