"""How much single rows and whole groups move a fit."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints, offsets
from mlmshrink.effects.errors import Combination, errors_at
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.linear import LinearFit
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Group
from mlmshrink.notices import examples, warn
from mlmshrink.progress import in_parallel

_GROUPS_PER_TASK = 20


@single_threaded_blas()
def leverage(fit: Fitted) -> pd.Series:
    """The diagonal of the matrix that takes y to the fitted values."""
    rows, values = fit.rows, np.empty(len(fit.rows))
    if (whitened := fit.whitened_leverages()) is not None:
        return pd.Series(whitened, rows.index, copy=False)
    whole = [(rows, np.ones(len(rows)))]
    for chunk in rows.chunks((len(fit.names) + 1) * max(fit.problem.layout.widths)):
        fitted = Combination.of_rows(fit, whole, chunk, fit.problem.layout.factors)
        values[chunk] = errors_at(fit.problem, fit.solution.final, fitted).variances[0]
    return pd.Series(values * rows.precisions / fit.solution.scale, rows.index, copy=False)


def influence(
    fit: LinearFit, factor: str, levels: Sequence[Any] | None, n_jobs: int
) -> pd.DataFrame:
    """Cook's distance and each coefficient's standardised change, for leaving out each level."""
    group, codes = _groups(fit, factor)
    index, chosen = group.levels, group.positions(levels)
    counts = np.bincount(codes, minlength=len(index))
    chosen = chosen[counts[chosen] > 0]
    order, starts = np.argsort(codes, kind="stable"), offsets(counts)
    groups = [order[starts[level] : starts[level + 1]] for level in chosen]
    jobs = [
        groups[first : first + _GROUPS_PER_TASK]
        for first in range(0, len(groups), _GROUPS_PER_TASK)
    ]
    parts = in_parallel("Leaving out", partial(_changes, fit), jobs, list(map(len, jobs)), n_jobs)

    changes, root = np.vstack(parts), fit.solution.cov_root
    if (lost := np.isnan(changes).any(axis=1)).any():
        warn(
            f"Without {examples(index[chosen][lost].tolist())}, the model cannot be "
            "estimated, so that row is NaN."
        )
    table = pd.DataFrame(
        changes @ root / np.linalg.norm(root, axis=0),
        index[chosen],
        [f"dfbetas({n})" for n in fit.names],
    )
    table.insert(0, "cooks_d", (changes**2).sum(axis=1) / max(len(fit.names), 1))
    table.insert(0, "n", counts[chosen])
    return table


@single_threaded_blas()
@np.errstate(all="ignore")
def _changes(fit: LinearFit, groups: list[Ints]) -> Floats:
    """β less its estimate without each set of rows, in units that make Cov(β) the identity."""
    final, changes = fit.solution.final, np.full((len(groups), len(fit.names)), np.nan)
    for change, positions in zip(changes, groups, strict=True):
        if (beta := fit.beta_without(positions)) is not None:
            change[:] = np.linalg.solve(final.cov_root[0].T, final.beta[0] - beta)
    return changes


def _groups(fit: Fitted, factor: str) -> tuple[Group, Ints]:
    """A grouping factor or else the residuals' series, and each row's level of it."""
    series = fit.residual_cov.series_levels
    if series is not None and factor not in fit.rows.codes:
        if factor == (name := ":".join(series.names)):
            return Group(name, [], series, []), fit.residual_cov.series(fit.rows)
        raise ValueError(
            f"There is no grouping factor {factor!r}. Choose from {[*fit.rows.codes, name]}."
        )
    return fit.design.groups[fit.design.group_number(factor)], fit.rows.codes[factor]
