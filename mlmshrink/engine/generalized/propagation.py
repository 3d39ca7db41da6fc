"""The linear model whose posterior has the means and variances of a generalized model's.

A quadratic at the mode misjudges a level with few binary rows, whose posterior is skewed, and with
it the evidence for the variances. Expectation propagation (Minka 2001) instead picks each row's
weight and working response so that its linear predictor gets the right first two moments.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.solution import GeneralizedSolution
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.variances.posterior import Likelihood, VariancePosterior

_POINTS, _WEIGHTS = special.roots_hermitenorm(13)
# All rows move at once, which overshoots if they go the whole way.
_DAMPING = 0.8
# In posterior sds: a sweep that moves no row's mean further than this is the last.
_SETTLED = 0.02
_MAX_SWEEPS = 30


def match_moments(
    posterior: VariancePosterior, solution: GeneralizedSolution, model: Model, linear: Linearised
) -> None:
    """Give a posterior of the variances the linear model that matches at its own peak.

    ``model`` has the weight zero in separated rows, and ``linear`` is its quadratic at the fit.
    """
    beta, unseen = solution.working_beta, np.zeros_like(solution.problem.products.fixed)
    if solution.limits.directions.size:
        # No row informs the separated coefficients, so a prior holds them where they are.
        held = np.linalg.solve(solution.fixed_map, solution.limits.directions)
        sizes = solution.problem.fixed_squares.diagonal()[:, None]
        unseen[:-1, :-1] = held * sizes / ((held**2 * sizes).sum(axis=0)) @ (held * sizes).T
    for sweep in range(_MAX_SWEEPS):
        products = model.products(linear, beta)
        products = replace(products, fixed=products.fixed + unseen)
        criterion = replace(solution.criterion, products=products, reml=True)
        posterior.likelihood = Likelihood(criterion)
        mean, sd = _marginals(model, criterion.at(posterior.lambdas(posterior.climb()[None])), beta)
        if sweep and not (np.abs(mean - linear.eta) > _SETTLED * sd).any():
            return
        linear = _matched(model, linear, solution.alpha, mean, sd)


def _marginals(model: Model, point: Evaluation, beta: Floats) -> tuple[Floats, Floats]:
    """The posterior mean and sd of each row's η, in a linear model of its change from Xβ."""
    layout, lambdas, cholesky = model.layout, point.lambdas, point.cholesky
    effects = layout.multiply(lambdas, np.r_[point.modes, -point.loadings[0, :-1]])
    both = model.z_times(effects, np.r_[beta + point.beta, point.cov_root[0]] @ model.fixed)
    spread = cholesky.selected_inverse.sandwiched(layout, transposed(lambdas))
    variance = model.refill.forms(spread, model.random, model.random) + (both[1:] ** 2).sum(axis=0)
    return both[:1] + model.offset, np.sqrt(variance)


def _matched(
    model: Model, linear: Linearised, alpha: float, mean: Floats, sd: Floats
) -> Linearised:
    """Put each row's likelihood in the place of its quadratic, and match the moments of that."""
    slope, dispersion = linear.weighted_response - linear.weight * mean, np.full((1, 1), alpha)
    at_mean, sums = model.outcome.terms(mean, dispersion).loglik, np.zeros((3, mean.size))
    for point, weight in zip(_POINTS, _WEIGHTS, strict=True):
        step = point * sd
        quadratic = step * (slope - linear.weight * step / 2)
        ratio = np.exp(model.outcome.terms(mean + step, dispersion).loglik - at_mean - quadratic)
        sums += weight * point ** np.arange(3)[:, None] * ratio
    shift = sums[1] / sums[0]
    variance = sums[2] / sums[0] - shift**2
    sound = np.isfinite(shift / variance / sd) & (model.outcome.weights > 0)
    weight = linear.weight + _DAMPING * np.where(sound, (1 / variance - 1) / sd**2, 0)
    weight = np.maximum(weight, linear.weight / 10)
    slope += _DAMPING * np.where(sound, shift / variance / sd, 0)
    return Linearised(
        mean, weight, slope + weight * mean, model.refill.blocks(model.random, weight)
    )
