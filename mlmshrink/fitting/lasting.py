"""What the groups' tables need of the rows. It is kept in the solution, and outlasts them."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.crossproducts import CrossProducts, Incidence, cross_products
from mlmshrink.engine.generalized.propagation import match_moments
from mlmshrink.engine.generalized.separation import find_separation
from mlmshrink.engine.nodes import posterior_nodes
from mlmshrink.engine.serial.likelihood import SerialLikelihood
from mlmshrink.engine.solution import Nodes
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.engine.variance_posterior import Likelihood, VariancePosterior
from mlmshrink.fitting import generalized, serial, working
from mlmshrink.fitting.state import Fitted
from mlmshrink.notices import warn

# With this many degrees of freedom, taking a variance as known costs half a point of coverage.
KNOWN_DF = 100
# A serial correlation competes with the groups' variance, and leaves about this share of the rows.
_CORRELATED_SHARE = 0.05
# A level's posterior has about its sd times its reliability for a skewness. Up to this, a normal
# interval around the mode covers 93.5% or more.
_NEARLY_NORMAL = 0.55


def variance_df(fit: Fitted, f: int, reliability: float) -> float:
    """Roughly the degrees of freedom of a variance whose effects have this mean reliability.

    It is the variance of the levels' own estimates less that of their errors. The latter comes
    from the rows, or the levels of an inner factor, that there are beyond the effects.
    """
    problem, layout = fit.problem, fit.problem.layout
    spare: list[float] = [
        layout.levels[g] - layout.levels[f] for g in np.flatnonzero(problem.nesting[:, f])
    ]
    if fit.known_scale is None or fit.design.residuals is not None:
        rows = np.maximum(problem.counts[f] - layout.widths[f], 0).sum() or 1
        spare.append(rows * (_CORRELATED_SHARE if "AR1" in fit.design.structure else 1))
    of_errors = (1 - reliability) ** 2 / min((count for count in spare if count), default=np.inf)
    return float(reliability**2 / (1 / layout.levels[f] + of_errors))


def uncertain_columns(fit: Fitted) -> Flags:
    """The columns of the blocks that have a variance, in any direction, with few df."""
    layout, uncertain = fit.problem.layout, np.zeros(fit.problem.layout.n_columns, bool)
    reliabilities = fit.solution.near_final.moments()[0][0] / layout.column_levels
    owners = np.repeat(layout.factors, layout.widths)
    for block in layout.blocks:
        least = np.linalg.eigvalsh(reliabilities[block, block])[0]
        uncertain[block] = variance_df(fit, owners[block.start], least) < KNOWN_DF
    return uncertain


def skewed(fit: Fitted) -> bool:
    """Whether the levels of a generalized model have posteriors that are far from normal."""
    if fit.family is None:
        return False
    layout, root = fit.problem.layout, fit.solution.optimum.exact
    whole = root.T @ fit.problem.mean_squares @ root
    left = (
        layout.level_sums(fit.solution.final.cholesky.inverse_blocks, 1)[0] / layout.column_levels
    )
    prior, conditional = (
        np.array([layout.corner(matrix, f).trace() for f in layout.factors])
        for matrix in (whole, whole @ left)
    )
    return bool((np.abs(conditional) ** 0.5 * (prior - conditional) > _NEARLY_NORMAL * prior).any())


@single_threaded_blas()
@np.errstate(all="ignore")
def nodes_of(fit: Fitted) -> Nodes | None:
    """The posterior of the variances, unless intervals at their estimates are as good."""
    solution = fit.solution
    if solution.nodes is not None or not ((varied := uncertain_columns(fit)).any() or skewed(fit)):
        return solution.nodes
    if fit.kept_rows is None and needs_rows(fit):
        warn(
            "This fit was saved without its rows by a release that took the variances as known, "
            "so its groups' intervals are too short. Fit it again."
        )
        return None
    likelihood = Likelihood(replace(solution.criterion, reml=True))
    if fit.design.residuals is not None:
        likelihood = SerialLikelihood(serial.profiled_of(fit), fit.serial)
    posterior = VariancePosterior(solution, likelihood, varied)
    if fit.family is not None:
        model = generalized.model_of(fit, 1)
        if fit.separated and (found := find_separation(model.outcome, model.fixed)) is not None:
            weights = model.outcome.weights * (found.signs == 0)
            model = replace(model, outcome=replace(model.outcome, weights=weights))
        linear = generalized.linearised(model, fit.generalized)
        match_moments(posterior, fit.generalized, model, linear)
    solution.nodes = posterior_nodes(posterior)
    return solution.nodes


def needs_rows(fit: Fitted) -> bool:
    """Whether the fit's cross-products hold only at its own variances."""
    return fit.family is not None or fit.design.residuals is not None


def level_products(fit: Fitted) -> tuple[CrossProducts, Floats]:
    """Cross-products in which every row counts and each keeps to its own levels, and their X'X."""
    solution, products, rows = fit.solution, fit.problem.products, fit.kept_rows
    gram = products.fixed[:-1, :-1] if fit.family is None else fit.generalized.estimates.fixed_gram
    unfit = gram is None or fit.separated or any(f == g for f, g in products.edges)
    if unfit and solution.plain_products is None and rows is not None:
        incidence = Incidence([rows.codes[group.name] for group in fit.design.groups], {}, {})
        chunks, width = [(slice(None), working.all_columns(fit, rows))], len(fit.names) + 1
        solution.plain_products = cross_products(chunks, incidence, solution.layout, width)
    if solution.plain_products is not None or gram is None:
        products = solution.plain_products or products
        return products, products.fixed[:-1, :-1]
    return products, gram
