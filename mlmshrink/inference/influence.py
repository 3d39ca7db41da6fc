"""How much single rows and whole groups move a fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints, offsets
from mlmshrink.effects.errors import Combination, errors_at
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.newton import descend
from mlmshrink.engine.residuals.search import search_from
from mlmshrink.engine.rows.crossproducts import CrossProducts, Incidence, cross_products
from mlmshrink.engine.rows.linked import weighted_products
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting import working
from mlmshrink.fitting.responses import Responses
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.structured import StructuredFit, structured_criterion
from mlmshrink.formula.design import Group
from mlmshrink.notices import examples, warn
from mlmshrink.progress import in_parallel

# A combination of X's columns that keeps less of its square than this was only in that group.
_VANISHED = 1e-9
_GROUPS_PER_TASK = 20


@single_threaded_blas()
def leverage(fit: Fitted) -> pd.Series:
    """The diagonal of the matrix that takes y to the fitted values."""
    rows, values = fit.rows, np.empty(len(fit.rows))
    if isinstance(fit, StructuredFit):
        whole_rows = structured_criterion(fit, condense=False).rows
        values[whole_rows.all.order] = whole_rows.at(fit.solution.psi).leverages(fit.solution.final)
        return pd.Series(values, rows.index, copy=False)
    whole = [(rows, np.ones(len(rows)))]
    for chunk in rows.chunks((len(fit.names) + 1) * max(fit.problem.layout.widths)):
        fitted = Combination.of_rows(fit, whole, chunk, fit.problem.layout.factors)
        values[chunk] = errors_at(fit.problem, fit.solution.final, fitted).variances[0]
    return pd.Series(values * rows.precisions / fit.solution.scale, rows.index, copy=False)


def influence(fit: Fitted, factor: str, levels: Sequence[Any] | None, n_jobs: int) -> pd.DataFrame:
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
def _changes(fit: Fitted, groups: list[Ints]) -> Floats:
    """β less its estimate without each set of rows, in units that make Cov(β) the identity."""
    final, changes = fit.solution.final, np.full((len(groups), len(fit.names)), np.nan)
    unit = inverse_cholesky(fit.problem.products.fixed[None, :-1, :-1])[0]

    def estimable(criterion: Criterion) -> bool:
        left = unit @ criterion.products.fixed[:-1, :-1] @ unit.T
        return bool(np.linalg.eigvalsh(left).min(initial=1) >= _VANISHED)

    refit: Any = _structured_beta if isinstance(fit, StructuredFit) else _beta
    for change, positions in zip(changes, groups, strict=True):
        if (beta := refit(fit, positions, estimable)) is not None:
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


def _beta(fit: Fitted, positions: Ints, estimable: Callable[[Criterion], bool]) -> Floats | None:
    """The working β without some rows, if there is one."""
    if not estimable(criterion := _without(fit, positions)):
        return None
    descent = descend(criterion.at(fit.solution.optimum.lambdas[None]))
    return criterion.at(descent.exact).beta[0] if descent.converged[0] else None


def _structured_beta(
    fit: StructuredFit, positions: Ints, estimable: Callable[[Criterion], bool]
) -> Floats | None:
    """The same where the other rows of their series must be whitened again."""
    criterion, psi = structured_criterion(fit, positions), fit.solution.psi
    if not estimable(criterion.linear(criterion.rows.at(psi))):
        return None
    end = search_from(criterion, psi, fit.solution.optimum.lambdas)
    return end.final.beta[0] if end.optimum.converged else None


def _without(fit: Fitted, positions: Ints) -> Criterion:
    """The criterion with some rows' cross-products subtracted, on the same pattern."""
    rows, problem, whole = fit.rows.take(positions), fit.problem, fit.problem.products
    if problem.layout.linked:
        weights = fit.rows.precisions[None].copy()
        weights[:, positions] = 0
        rest = weighted_products(Responses(fit).refill, working.all_columns(fit, fit.rows), weights)
        return replace(fit.solution.criterion, products=rest, nobs=problem.nobs - len(positions))
    codes = [rows.codes[group.name] for group in fit.design.groups]
    edges = {(f, g): problem.edge_numbers(f, g, codes[f], codes[g]) for f, g in whole.edges}
    columns = working.all_columns(fit, rows) * np.sqrt(rows.precisions)
    part = cross_products(
        [(slice(None), columns)],
        Incidence(codes, whole.edges, edges),
        problem.layout,
        len(whole.fixed),
    )
    rest = CrossProducts(
        whole.fixed - part.fixed,
        whole.random_fixed - part.random_fixed,
        tuple(a - b for a, b in zip(whole.within, part.within, strict=True)),
        whole.edges,
        {pair: blocks - part.between[pair] for pair, blocks in whole.between.items()},
    )
    return replace(fit.solution.criterion, products=rest, nobs=problem.nobs - len(positions))
