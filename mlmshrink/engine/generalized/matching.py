"""The linear model whose posterior has the means and variances of a generalized model's.

A quadratic at the mode misjudges a level with few binary rows, whose posterior is skewed, and with
it the evidence for the variances. Expectation propagation instead picks each row's weight and
working response so that its predictors get the right first two moments, here with β uncertain too.
"""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.generalized.cells import Cells
from mlmshrink.engine.generalized.model import Linearised, Model, weighted
from mlmshrink.engine.generalized.point import Rule
from mlmshrink.engine.generalized.propagation import Propagation
from mlmshrink.engine.generalized.solution import GeneralizedSolution
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.variances.posterior import Likelihood, VariancePosterior

# Those for each row's predictor, by the number of predictors that have random effects.
_NODES = {1: 13, 2: 7, 3: 5}
# All rows move at once, which overshoots if they go the whole way.
_DAMPING = np.array([0.8])
# In posterior sds: a sweep that moves no row's mean further than this is the last.
_SETTLED = 0.02
_MAX_SWEEPS = 30


def match_moments(
    posterior: VariancePosterior, solution: GeneralizedSolution, model: Model, linear: Linearised
) -> None:
    """Give a posterior of the variances the linear model that matches at its own peak.

    ``model`` has the weight zero in separated rows, and ``linear`` is its quadratic at the fit.
    """
    fixed, mean = model.fixed_part(solution.auxiliary[None]), solution.parameters.places["mean"]
    unseen, offset = np.zeros_like(solution.problem.products.fixed), fixed[:, : model.n_random]
    if (directions := solution.limits.directions[mean]).any():
        # No row informs the separated coefficients, so a prior holds them where they are.
        held = np.linalg.solve(solution.fixed_map, directions[:, directions.any(axis=0)])
        sizes = solution.problem.fixed_squares.diagonal()[:, None]
        unseen[:-1, :-1] = held * sizes / ((held**2 * sizes).sum(axis=0)) @ (held * sizes).T
    rows = Propagation(Rule(1, _NODES[model.n_random]), Cells(model, every_predictor=True))
    for sweep in range(_MAX_SWEEPS):
        linear = _upright(model, linear)
        products = model.products(linear, fixed)
        products = replace(products, fixed=products.fixed + unseen)
        criterion = replace(solution.criterion, products=products, reml=True)
        if sweep and not np.isfinite(criterion.at(posterior.lambdas(posterior.start[None])).value):
            return
        posterior.likelihood = Likelihood(criterion)
        change, covariance = _marginals(
            model, criterion.at(posterior.lambdas(posterior.climb()[None]))
        )
        sds = np.sqrt(covariance.diagonal(0, 1, 2).swapaxes(1, 2))
        if sweep and not (np.abs(offset + change - linear.eta) > _SETTLED * sds).any():
            return
        found = rows.sweep(model, fixed, linear, offset, change, covariance)
        sites = rows.corrected(linear, found, _DAMPING)
        sound = np.isfinite(sites.weight.sum(axis=(1, 2))) & (model.outcome.weights > 0)
        # Where the rows curve the right way, no sweep takes away all of one's weight.
        sound &= ~((sites.weight < linear.weight / 10) & (linear.weight > 0)).all(axis=(1, 2))
        weight, response = (
            np.where(sound, new, old) for new, old in zip(sites[1:3], linear[1:3], strict=True)
        )
        linear = Linearised(sites.eta, weight, response, model.refill.blocks(model.random, weight))


def _upright(model: Model, linear: Linearised) -> Linearised:
    """Without the negative curvature of the rows whose level has more of that than of positive.

    Zeros under inflation and outliers can do so. A large variance would then make such a level's
    posterior flat, which looks like overwhelming evidence for that variance.
    """
    matrices, bent = np.moveaxis(linear.weight[0], -1, 0), np.zeros(model.n_rows, bool)
    if model.n_random == 1 and matrices.min() >= 0:
        return linear
    for levels, within in zip(model.refill.codes, linear.blocks.within, strict=True):
        sums, each = np.zeros((within.shape[-1], *matrices.shape[1:])), touches(levels)
        for codes, shares in each:
            np.add.at(sums, codes, (matrices.T * shares**2).T)
        for blocks in (sums, within[0].T):
            values = np.linalg.eigvalsh(blocks)
            for codes, _ in each:
                bent |= (values[:, 0] < -1e-9 * values[:, -1])[codes]
    values, axes = np.linalg.eigh(matrices[bent])
    added = np.zeros_like(linear.weight)
    added[0][..., bent] = np.moveaxis(
        axes * np.maximum(-values, 0)[:, None] @ transposed(axes), 0, -1
    )
    weight, response = linear.weight + added, linear.weighted_response + weighted(added, linear.eta)
    return Linearised(linear.eta, weight, response, model.refill.blocks(model.random, weight))


def _marginals(model: Model, point: Evaluation) -> tuple[Floats, Floats]:
    """The posterior mean and covariance of what β's change and Zb add to each row's predictors."""
    layout, lambdas = model.layout, point.lambdas
    effects = layout.multiply(lambdas, np.r_[point.modes, -point.loadings[0, :-1]])
    both = np.zeros((len(effects), model.n_random, model.n_rows))
    both[:, 0] = np.r_[point.beta, point.cov_root[0]] @ model.fixed
    model.z_times(effects, both)
    spread = point.solver.selected_inverse.sandwiched(layout, transposed(lambdas))
    through_fixed = np.einsum("prn,psn->rsn", both[1:], both[1:])
    return both[:1], model.refill.forms(spread, model.random, model.random) + through_fixed
