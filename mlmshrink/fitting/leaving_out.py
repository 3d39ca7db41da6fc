"""A linear model without some of its rows."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Ints
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.rows.crossproducts import CrossProducts, Incidence, cross_products
from mlmshrink.engine.rows.linked import weighted_products
from mlmshrink.fitting import working
from mlmshrink.fitting.responses import Responses
from mlmshrink.fitting.state import Fitted

# A combination of X's columns that keeps less of its square than this was only in those rows.
_VANISHED = 1e-9


def estimable(fit: Fitted, rest: Criterion) -> bool:
    """Whether the rows that are left say something of every combination of the coefficients."""
    unit = inverse_cholesky(fit.problem.products.fixed[None, :-1, :-1])[0]
    left = unit @ rest.products.fixed[:-1, :-1] @ unit.T
    return bool(np.linalg.eigvalsh(left).min(initial=1) >= _VANISHED)


def criterion_without(fit: Fitted, positions: Ints) -> Criterion:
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
