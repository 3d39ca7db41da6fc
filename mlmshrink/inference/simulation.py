"""New responses: drawn from a fit, or given by the user."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula import labels
from mlmshrink.formula.table import Table
from mlmshrink.inference.generalized_replicates import GeneralizedSimulator
from mlmshrink.inference.linear_replicates import LinearSimulator
from mlmshrink.inference.replicates import Simulator
from mlmshrink.inference.serial_replicates import SerialSimulator
from mlmshrink.limits import require_count, require_memory


def simulator_of(fit: Fitted) -> Simulator:
    """The simulator for this kind of model."""
    if fit.design.residuals is not None:
        return SerialSimulator(fit)
    return LinearSimulator(fit) if fit.family is None else GeneralizedSimulator(fit)


@single_threaded_blas()
def simulate(fit: Fitted, count: int, seed: Any) -> pd.DataFrame:
    """A column for each new response."""
    require_count("The number of replicates", count)
    what = f"Simulating {count:,} responses of {len(fit.rows):,} rows"
    require_memory(16 * count * len(fit.rows), what, "Draw fewer at a time, or use bootstrap().")
    simulator = simulator_of(fit)
    parts = [simulator.responses(simulator.draw(batch)) for batch in simulator.batches(count, seed)]
    return pd.DataFrame(np.hstack(parts), fit.rows.index, copy=False)


def new_response(fit: Fitted, values: Any) -> Floats:
    """A response for the fitted rows, given for those or for all rows of the original table."""
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:
        values = values.iloc[:, 0] if isinstance(values, pd.DataFrame) else np.asarray(values)[:, 0]
    if np.ndim(values) == 2:
        raise ValueError("The new response must be one column. For cbind, give the successes.")
    dropped = fit.dropped.positions
    if len(dropped) and np.shape(values) == (len(fit.rows) + len(dropped),):
        values = pd.Series(values).iloc[fit.dropped.others(len(values))]
    column = Table(pd.DataFrame(index=fit.rows.index)).outside_array(values, "The new response")
    known = fit.design.variables[fit.design.response].levels
    if known is not None and column.kind in ("text", "category"):
        codes = labels.look_up(column.values, known)
        if codes.min() >= 0:
            return codes.astype(float)
    if (
        column.kind not in ("number", "boolean")
        or column.missing.any()
        or np.isinf(column.values).any()
    ):
        raise ValueError(
            "The new response must be a finite number in each fitted row. "
            "To drop rows, fit the model to the new column instead."
        )
    return np.asarray(column.values, dtype=float)
