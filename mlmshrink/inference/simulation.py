"""Drawing new responses from a fit, and fitting them in batches."""

from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.predict import mean_response
from mlmshrink.engine.criterion import Criterion
from mlmshrink.engine.replicates import Replicates, fit_replicates, with_responses
from mlmshrink.engine.starts import Starts
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting import working
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.table import Table
from mlmshrink.limits import require_memory

# The most replicates, and simulated values, in one batch.
_REPLICATES, _VALUES = 500, 1_000_000


class Batch(NamedTuple):
    """Some replicates and their own stream of random numbers."""

    size: int
    generator: np.random.Generator


def streams(seed: Any, count: int) -> list[np.random.Generator]:
    """Independent generators, also from a seed that cannot spawn them itself."""
    return np.random.default_rng(np.random.default_rng(seed).integers(2**62, size=2)).spawn(count)


class Simulator:
    """Simulates a fit's deviations from Xβ, and fits such deviations.

    Adding Xβ to a response moves only the estimate of β, so the replicates do without it.
    """

    def __init__(self, fit: Fitted) -> None:
        self.fit = fit
        self._z = working.random_matrix(fit)
        self._weights = fit.rows.precisions

    def batches(self, count: int, seed: Any, fitted: Fitted | None = None) -> list[Batch]:
        """Cut ``count`` replicates into batches that depend only on the design that is fitted."""
        require_count(count)
        criterion = (fitted or self.fit).solution.criterion
        size = max(min(_REPLICATES, criterion.batch_size, _VALUES // criterion.nobs), 1)
        sizes = [min(size, count - first) for first in range(0, count, size)]
        return list(map(Batch, sizes, streams(seed, len(sizes))))

    def deviations(self, batch: Batch) -> Floats:
        """Rows × replicates of Zb + ε, with new random effects."""
        solution, layout = self.fit.solution, self.fit.solution.layout
        draws = batch.generator.standard_normal((batch.size, layout.n_effects + len(self._weights)))
        effects = layout.multiply(solution.optimum.exact, draws[:, : layout.n_effects])
        errors = draws[:, layout.n_effects :]
        return (self._z @ effects.T + (errors / np.sqrt(self._weights)).T) * solution.scale**0.5

    @cached_property
    def mean(self) -> Floats:
        """Xβ and the offsets."""
        return mean_response(self.fit, self.fit.rows, [])

    def criterion(self, deviations: Floats) -> Criterion:
        """The model's criterion with each column as one member's response."""
        fit, weighted = self.fit, deviations * self._weights[:, None]
        fixed = np.zeros((len(fit.names), deviations.shape[1]))
        for chunk in fit.rows.chunks(len(fit.names)):
            fixed += working.fixed_columns(fit, fit.rows, chunk) @ weighted[chunk]
        own = np.einsum("ij,ij->j", weighted, deviations)
        return with_responses(fit.solution.criterion, (self._z.T @ weighted).T, fixed.T, own)

    def refit(self, deviations: Floats) -> Replicates:
        """Fit the model to each column."""
        starts = Starts(self.fit.problem, self.fit.solution.criterion)
        return fit_replicates(self.criterion(deviations), self.fit.solution.optimum.lambdas, starts)


@single_threaded_blas()
def simulate(fit: Fitted, count: int, seed: Any) -> pd.DataFrame:
    """A column for each new response."""
    require_count(count)
    what = f"Simulating {count:,} responses of {len(fit.rows):,} rows"
    require_memory(16 * count * len(fit.rows), what, "Draw fewer at a time, or use bootstrap().")
    simulator = Simulator(fit)
    deviations = np.hstack(
        [simulator.deviations(batch) for batch in simulator.batches(count, seed)]
    )
    deviations += simulator.mean[:, None]
    return pd.DataFrame(deviations, fit.rows.index, copy=False)


def require_count(count: int) -> None:
    """Refuse a number of replicates that is not one."""
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"The number of replicates must be a positive integer, not {count!r}.")


def new_response(fit: Fitted, values: Any) -> Floats:
    """A response for the fitted rows, given for those or for all rows of the original table."""
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:
        values = values.iloc[:, 0] if isinstance(values, pd.DataFrame) else np.asarray(values)[:, 0]
    dropped = fit.dropped.positions
    if len(dropped) and np.shape(values) == (len(fit.rows) + len(dropped),):
        values = pd.Series(values).iloc[np.delete(np.arange(len(values)), dropped)]
    column = Table(pd.DataFrame(index=fit.rows.index)).outside_array(values, "The new response")
    if (
        column.kind not in ("number", "boolean")
        or column.missing.any()
        or np.isinf(column.values).any()
    ):
        raise ValueError(
            "The new response must be a finite number in each fitted row. "
            "To drop rows, call lmer with the new column instead."
        )
    return np.asarray(column.values, dtype=float)
