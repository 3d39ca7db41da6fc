"""Fitted values and predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import new_rows
from mlmshrink.formula.design import Rows
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples, warn

Random = bool | str | Sequence[str]


def predict(fit: Fitted, new: Any, random: Random) -> pd.Series:
    """The mean response of a table's rows, or of the fitted ones, with NaN for incomplete rows."""
    factors = _factors(fit, random)
    if new is None:
        return pd.Series(mean_response(fit, fit.rows, factors), fit.rows.index, copy=False)
    table, groups = Table(new), [fit.design.groups[f] for f in factors]
    rows, complete = new_rows(fit.design, table, groups, fixed=True, levels=True)
    values = mean_response(fit, rows, factors)
    if fit.aliased and (unknown := _inestimable(fit, rows)).any():
        values[unknown] = np.nan
        warn(
            f"{unknown.sum():,} predictions are NaN, because they depend on columns that the "
            f"data could not estimate: {examples(fit.aliased)}."
        )
    result = np.full(len(table), np.nan)
    result[complete] = values
    return pd.Series(result, table.index, copy=False)


def residuals(fit: Fitted) -> pd.Series:
    """The response less the fitted values."""
    fitted = mean_response(fit, fit.rows, fit.solution.layout.factors)
    return pd.Series(fit.rows.values[fit.design.response][0] - fitted, fit.rows.index, copy=False)


@single_threaded_blas()
def mean_response(fit: Fitted, rows: Rows, factors: Sequence[int]) -> Floats:
    """Xβ, the offsets, and the BLUPs of some factors."""
    design = fit.design
    beta = np.zeros(len(design.fixed.names))
    beta[fit.problem.kept] = fit.solution.beta
    # The code -1, of a level that was not seen, picks the column of zeros at the end.
    effects = {f: np.pad(fit.solution.effects[f], ((0, 0), (0, 1))) for f in factors}
    result = np.empty(len(rows))
    for chunk in rows.chunks(len(beta) + fit.solution.layout.n_columns):
        result[chunk] = beta @ rows.build(design.fixed, chunk)
        for offset in design.offsets:
            result[chunk] += rows.values[offset][0, chunk]
        for f, padded in effects.items():
            group = design.groups[f]
            own = padded.take(rows.codes[group.name][chunk], axis=1)
            result[chunk] += np.einsum("kr,kr->r", own, rows.build(group, chunk))
    return result


def _factors(fit: Fitted, random: Random) -> list[int]:
    if isinstance(random, bool | np.bool_):
        return list(fit.solution.layout.factors) if random else []
    names = [random] if isinstance(random, str) else random
    return sorted({fit.design.group_number(name) for name in names})


def _inestimable(fit: Fitted, rows: Rows) -> Flags:
    """The rows that break a relation among X's columns which every fitted row obeyed."""
    chunks = rows.chunks(len(fit.design.fixed.names))
    known = [fit.problem.estimable(rows.build(fit.design.fixed, chunk).T) for chunk in chunks]
    return ~np.concatenate([np.ones(0, bool), *known])
