"""New responses, drawn from a fit or given by the user, and what their replicates say."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula import labels
from mlmshrink.formula.table import Table
from mlmshrink.inference.assumptions import on_table, truth_of
from mlmshrink.limits import require_count, require_memory
from mlmshrink.notices import examples, warn


@single_threaded_blas()
def simulate(
    fit: Fitted, count: int, seed: Any, new: Any = None, params: Any = None, weights: Any = None
) -> pd.DataFrame:
    """A column for each new response, with NaN in the rows of ``new`` that lack a value."""
    require_count("The number of replicates", count)
    truth = Truth.of(fit.solution) if params is None else truth_of(fit, params)
    if new is None:
        if weights is not None:
            raise ValueError("weights= is for the rows of new=. The fitted rows have their own.")
        return response_table(fit, _responses(fit, truth, count, seed), fit.rows.index)
    study, kept = on_table(fit, table := Table(new), weights, truth)
    drawn = response_table(fit, _responses(study, truth, count, seed), kept)
    return drawn.reindex(range(len(table))).set_axis(table.index)


def response_table(fit: Fitted, responses: Floats, index: Any) -> pd.DataFrame:
    """Ordered categories get their labels or their numbers back."""
    levels = fit.design.variables[fit.design.response].levels
    if levels is None or not fit.family.categories:
        return pd.DataFrame(responses, index, copy=False)
    columns = (levels.values[codes] for codes in responses.T.astype(int))
    return pd.DataFrame(dict(enumerate(columns)), index, pd.RangeIndex(responses.shape[1]))


def _responses(fit: Fitted, truth: Truth, count: int, seed: Any) -> Floats:
    what = f"Simulating {count:,} responses of {len(fit.rows):,} rows"
    require_memory(16 * count * len(fit.rows), what, "Draw fewer at a time, or use bootstrap().")
    simulator = fit.simulator(truth)
    parts = [simulator.responses(simulator.draw(batch)) for batch in simulator.batches(count, seed)]
    return np.hstack(parts)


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
    if known is not None and (fit.family.categories or column.kind in ("text", "category")):
        codes = labels.look_up(column.values, pd.Index(known.tolist()))
        if codes.min() >= 0:
            return codes.astype(float)
        if fit.family.categories:
            raise ValueError(
                f"In {(codes < 0).sum():,} rows the new response is none of the categories that "
                f"the fit has cut points for ({examples(known.tolist(), 12)}). Fit the model to "
                "the new column instead."
            )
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


def report_failures(reasons: list[str], count: int) -> None:
    """Warn of replicates that are left out."""
    if reasons:
        reason, times = Counter(reasons).most_common(1)[0]
        warn(
            f"{len(reasons):,} of {count:,} replicates failed and are left out; "
            f"{times:,} with: {reason}"
        )


def bootstrap_p(simulated: Floats, observed: float) -> tuple[float, int]:
    """The one-sided p-value, and the replicates behind it. Those that did not converge are NaN."""
    kept = simulated[~np.isnan(simulated)]
    report_failures(["no convergence"] * (len(simulated) - len(kept)), len(simulated))
    return (1 + np.count_nonzero(kept >= observed)) / (1 + len(kept)), len(kept)
