"""The linear model whose posterior has the means and variances of a generalized model's.

A quadratic at the mode misjudges a level with few binary rows, whose posterior is skewed, and with
it the evidence for the variances. Expectation propagation instead picks each row's weight and
working response so that its predictors get the right first two moments, here with β uncertain too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints, transposed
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
# With several random predictors, the quadratics at the modes say too little of the variances, so
# those stay put for the first sweeps.
_HELD_SWEEPS = 3
# The most correlation between two predictors in a level's weights. With groups of three to five
# rows, a higher one lets a variance run off, and a lower one makes the intervals too short.
_MOST_TRADED = 0.6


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
        early = model.n_random > 1 and sweep < _HELD_SWEEPS
        position = posterior.start if early else posterior.climb()
        change, covariance = _marginals(model, criterion.at(posterior.lambdas(position[None])))
        sds = np.sqrt(covariance.diagonal(0, 1, 2).swapaxes(1, 2))
        if (
            sweep
            and not early
            and not (np.abs(offset + change - linear.eta) > _SETTLED * sds).any()
        ):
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
    """With other weights where a level's quadratic is flat, or curves the wrong way.

    Zeros under inflation and outliers can make it so, as can a mean that trades with a dispersion.
    A large variance would then make that level's posterior flat, which looks like overwhelming
    evidence for that variance.
    """
    units, bent = model.units * model.units.T, np.zeros(model.n_rows, bool)
    matrices = np.moveaxis(linear.weight[0], -1, 0) * units
    if model.n_random == 1 and matrices.min() >= 0:
        return linear
    factors = list(zip(map(touches, model.refill.codes), linear.blocks.within, strict=True))
    for each, within in factors:
        for blocks in (_level_sums(matrices, each, within.shape[-1]), within[0].T):
            values = np.linalg.eigvalsh(blocks)
            for codes, _ in each:
                bent |= (values[:, 0] < -1e-9 * values[:, -1])[codes]
    values, axes = np.linalg.eigh(matrices[bent])
    matrices[bent] = axes * np.maximum(values, 0)[:, None] @ transposed(axes)
    across = 1 - np.eye(model.n_random)
    for each, within in factors if model.n_random > 1 else ():
        sums = _level_sums(matrices, each, within.shape[-1])
        sizes = np.sqrt(np.abs(sums.diagonal(0, 1, 2))) + 1e-100
        traded = -np.linalg.eigvalsh(sums * across / sizes[:, None] / sizes[:, :, None])[:, :1]
        traded = np.max([traded[codes] for codes, _ in each], axis=0, initial=_MOST_TRADED)
        matrices *= 1 - across * (1 - _MOST_TRADED / traded[:, None])
    weight = np.ascontiguousarray(np.moveaxis(matrices / units, 0, -1)[None])
    response = linear.weighted_response + weighted(weight - linear.weight, linear.eta)
    return Linearised(linear.eta, weight, response, model.refill.blocks(model.random, weight))


def _level_sums(matrices: Floats, each: Sequence[tuple[Ints, Any]], count: int) -> Floats:
    sums = np.zeros((count, *matrices.shape[1:]))
    for codes, shares in each:
        np.add.at(sums, codes, (matrices.T * shares**2).T)
    return sums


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
