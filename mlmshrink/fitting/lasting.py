"""What tests and tables need of the rows. It is kept in the solution, and outlasts them."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear.identify import profiled_information
from mlmshrink.engine.linear.solution import Nodes
from mlmshrink.engine.rows.crossproducts import CrossProducts, Incidence, cross_products
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.engine.variances.nodes import posterior_nodes
from mlmshrink.fitting import working
from mlmshrink.fitting.state import Fitted
from mlmshrink.notices import warn

# With this many degrees of freedom, taking a variance as known costs half a point of coverage.
KNOWN_DF = 100


def variance_df(fit: Fitted, f: int, reliability: float) -> float:
    """Roughly the degrees of freedom of a variance whose effects have this mean reliability.

    It is the variance of the levels' own estimates less that of their errors. The latter comes
    from the rows, or the levels of an inner factor, that there are beyond the effects.
    """
    problem, layout = fit.problem, fit.problem.layout
    if layout.linked:
        return _df_by_information(fit, f)
    spare: list[float] = [
        layout.levels[g] - layout.levels[f] for g in np.flatnonzero(problem.nesting[:, f])
    ]
    rows = np.maximum(problem.counts[f] - layout.widths[f], 0).sum() or 1
    spare.append(rows * fit.residual_cov.df_per_row)
    of_errors = (1 - reliability) ** 2 / min((count for count in spare if count), default=np.inf)
    return float(reliability**2 / (1 / layout.levels[f] + of_errors))


@np.errstate(all="ignore")
def _df_by_information(fit: Fitted, f: int) -> float:
    """The least df of a factor's variances, where counting levels and rows says nothing of them."""
    point, layout = fit.solution.near_final, fit.problem.layout
    information = profiled_information(point, point.modes, point.rss / point.scale)
    spread = (inverse_cholesky(information)[0] ** 2).sum(axis=0)
    owners = np.repeat(layout.factors, layout.widths)[layout.cone.entries[:, 0]]
    return float(np.nan_to_num(1 / spread[owners == f].max()))


def uncertain_columns(fit: Fitted) -> Flags:
    """The columns of the blocks that have a variance, in any direction, with few df."""
    layout, uncertain = fit.problem.layout, np.zeros(fit.problem.layout.n_columns, bool)
    reliabilities = fit.solution.near_final.moments()[0][0] / layout.column_levels
    owners = np.repeat(layout.factors, layout.widths)
    for block in layout.blocks:
        least = np.linalg.eigvalsh(reliabilities[block, block])[0]
        uncertain[block] = variance_df(fit, owners[block.start], least) < KNOWN_DF
    return uncertain


@single_threaded_blas()
@np.errstate(all="ignore")
def nodes_of(fit: Fitted) -> Nodes | None:
    """The posterior of the variances, unless intervals at their estimates are as good."""
    solution = fit.solution
    if solution.nodes is not None:
        return solution.nodes
    if not (varied := uncertain_columns(fit)).any() and not solution.skewed:
        return None
    if fit.kept_rows is None and fit.needs_rows:
        warn(
            "This fit was saved without its rows by a release that took the variances as known, "
            "so its groups' intervals are too short. Fit it again."
        )
        return None
    solution.nodes = posterior_nodes(fit.variance_posterior(varied))
    return solution.nodes


def level_products(fit: Fitted, role: str = "mean") -> tuple[CrossProducts, Floats]:
    """Cross-products in which every row counts and each keeps to its own levels, and their X'X.

    Only those of the mean's formula outlast the rows.
    """
    if role != "mean":
        return (products := _plain_products(fit, role)), products.fixed[:-1, :-1]
    solution, products, rows = fit.solution, fit.problem.products, fit.kept_rows
    # Far out on a latent scale, the working weights of all of a level's rows can underflow.
    lost = fit.family.latent and not all(sums.any(axis=(0, 1)).all() for sums in products.within)
    unfit = (
        not solution.positive_weights
        or lost
        or fit.separated
        or any(f == g and f not in solution.layout.linked for f, g in products.edges)
    )
    if unfit and solution.plain_products is None and rows is not None:
        solution.plain_products = _plain_products(fit, role)
    products = solution.plain_products or products
    return products, products.fixed[:-1, :-1]


def _plain_products(fit: Fitted, role: str) -> CrossProducts:
    # Nothing is read of a linked factor, so any one of a row's levels will do.
    incidence = Incidence(
        [touches(fit.rows.codes[g.name])[0][0] for g in fit.design.groups], {}, {}
    )
    chunks = [(slice(None), working.all_columns(fit, fit.rows, role))]
    return cross_products(chunks, incidence, fit.solution.layout, len(fit.basis(role).kept) + 1)


def without_rows(fit: Fitted) -> Fitted:
    """The fit, once what its tests and tables need of the rows has been taken from them."""
    fit.residual_errors()
    if fit.reml and fit.kept_rows is not None:
        fit.covariance_inflation()
    if fit.kept_rows is not None and fit.design.groups and fit.needs_rows:
        nodes_of(fit)
        level_products(fit)
    sandwich = fit.sandwich and replace(fit.sandwich, codes=None)
    return replace(fit, kept_rows=None, partitions=None, sandwich=sandwich)
