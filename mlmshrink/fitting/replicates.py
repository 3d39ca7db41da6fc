"""Drawing responses from a fit and fitting them in batches: what every kind of model offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.optimiser.minimise import Descent
from mlmshrink.fitting import working
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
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
    linear
        Where the members share one linear criterion, that, their optima and their roots of the
        working Cov(β), from which the tests of all follow at once.
    """

    beta: Floats
    roots: Floats
    scales: Floats
    residual_params: Floats
    residual: Floats
    values: Floats
    converged: Flags
    whole: Callable[[int], Fitted]
    linear: tuple[Criterion, Descent, Floats] | None = None


class Simulator(ABC):
    """Simulates a fit's model. Its draws are rows × replicates, in the form that `refit` takes.

    All parameters come from ``truth``, and none from the fit. To draw, a simulator needs no more
    than the fit's design, rows, layout and working basis, so that it can draw on rows that could
    not be fitted. What only `refit` needs is made when it is first used.

    ``batch_size`` is how many replicates it pays to fit at once.
    """

    def __init__(self, fit: Fitted, truth: Truth | None, batch_size: int) -> None:
        self.fit, self.batch_size = fit, batch_size
        self.truth = truth or Truth.of(fit.solution)

    @cached_property
    def fixed_part(self) -> Floats:
        """Xβ and the offsets."""
        return self.fit.linear_predictor(self.fit.rows, [], self.truth.beta)

    @cached_property
    def _z(self) -> sparse.csr_array:
        return working.random_matrix(self.fit)

    def random_part(self, normal: Floats) -> Floats:
        """Zb over σ as rows × replicates, from replicates × effects of standard normal values."""
        problem, layout = self.fit.problem, self.fit.problem.layout
        return self._z @ layout.to_levels(layout.multiply(self.truth.lambdas(problem), normal)).T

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
