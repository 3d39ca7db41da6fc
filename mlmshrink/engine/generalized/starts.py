"""Where the search of a generalized model starts."""

from dataclasses import replace

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.point import Integral, Point
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.rows.problem import Problem

# Standard deviations on the scale of the link: a usual one, a small and a large.
SIZES = [0.7, 0.05, 3.0]
# An offset that varies widely can put a start's η this far above a row's own value.
_FAR_ABOVE = 10
# The logits of extra zeros that are rare and common, and their change over one sd of a column.
_RARE, _STEEP = -3.0, 3.0
_MOST_RIVALS = 12


def variance_starts(problem: Problem, model: Model) -> Starts:
    """Those of Λ, as in a linear model whose residual sd is a large change of each predictor."""
    if len(model.predictors) > 1:
        problem = replace(problem, mean_squares=model.mean_squares)
    return Starts(problem, problem.criterion(reml=False, scale=None))


def first_points(model: Model, integral: Integral, lambdas: Floats) -> Point:
    """Each start takes the β of the linear model at the rows' own values."""
    outcome, (_, offset) = model.outcome, model.formulas["mean"]
    guess = outcome.response.distribution.first_guess(
        informative_responses(model, True), outcome.trials
    )
    auxiliary, place = _other_parameters(model)[:1], model.parameters.places["mean"]
    fixed = model.fixed_part(auxiliary)
    near = _upright(model, guess, fixed)
    criterion = Criterion(model.products(near, fixed), model.plan, model.n_rows, False, 1.0, 0.0)
    beta = np.nan_to_num(criterion.at(lambdas).beta)
    if np.any(offset) and (beta @ model.fixed + offset - guess).max() > _FAR_ABOVE * outcome.unit:
        # Newton's method comes down an exponential one unit at a time, so start below every row.
        level = np.full(model.n_rows, (guess - offset).min())
        beta[:] = np.linalg.lstsq(model.fixed.T, level)[0]
        near = _upright(model, beta[0] @ model.fixed + offset, fixed)
    auxiliary = auxiliary.repeat(len(lambdas), axis=0)
    auxiliary[:, place] = beta
    return integral.at(model, lambdas, auxiliary, near, 1e-4 * model.n_rows / integral.rule.cost**4)


def informative_responses(model: Model, filled: bool = False) -> Floats:
    """The responses beyond any hurdle. ``filled`` puts their mean in the place of the others."""
    y = model.outcome.y[0]
    if not model.outcome.response.hurdle:
        return y
    return np.where(y != 0, y, y[y != 0].mean()) if filled else y[y != 0]


def _upright(model: Model, mean: Floats, fixed: Floats) -> Linearised:
    """The linear model at a predictor of the mean, with no negative weight."""
    eta = fixed[:, : model.n_random].copy()
    eta[:, 0] = mean
    terms = model.outcome.terms(eta, fixed)
    if len(model.predictors) > 1:
        weight = np.abs(terms.weight) * np.eye(model.n_random)[:, :, None]
        weight[:, 0, 0] += 0.01 * weight[:, 0, 0].mean()
        terms = terms._replace(weight=weight, score=0 * terms.score)
    return model.linearised(eta, terms)


def _level(model: Model, role: str, value: Floats | float) -> Floats:
    """The coefficients that bring a predictor nearest to a value."""
    matrix, offset = model.formulas[role]
    return np.linalg.lstsq(matrix @ matrix.T, matrix @ (np.zeros(model.n_rows) + value - offset))[0]


def _other_parameters(model: Model) -> Floats:
    """A row of all but the mean's coefficients for each of the family's starts."""
    response, places, y = model.outcome.response, model.parameters.places, model.outcome.y[0]
    distribution = response.distribution
    shown = distribution.starts(informative_responses(model))
    found = np.zeros((len(shown), model.parameters.size))
    for shape, values in zip(distribution.shapes, np.transpose(shown), strict=True):
        if shape in response.shapes:
            found[:, places[shape.name]] = shape.coordinate(values)[:, None]
        else:
            found[:, places["dispersion"]] = [
                _level(model, "dispersion", np.log(v)) for v in values
            ]
    if "zero" in places:
        share = ((y == 0).sum() + 0.5) / (len(y) + 1) / (1 if response.hurdle else 3)
        found[:, places["zero"]] = _level(model, "zero", special.logit(share))
    if distribution.categories:
        counts = np.bincount(y.astype(int), minlength=distribution.categories) + 0.1
        cuts = distribution.link.of_mean(counts.cumsum()[:-1] / counts.sum())
        found[:, places["gaps"]] = np.diff(cuts)
    return found


def rivals(model: Model, best: Floats) -> Floats:
    """Auxiliary parameters that may lead to another peak, of heavy tails or of a mixture."""
    places, response = model.parameters.places, model.outcome.response
    found = [*_other_parameters(model)[1:]]
    for start in found:
        start[places["mean"]] = best[places["mean"]]
    if "zero" in places and not response.hurdle:
        matrix = model.formulas["zero"].matrix
        varying = matrix[np.ptp(matrix, axis=1) > 0]
        tilts = (varying - varying.mean(axis=1, keepdims=True)) / varying.std(axis=1, keepdims=True)
        most = special.logit(((model.outcome.y[0] == 0).sum() + 0.5) / (model.n_rows + 1))
        steep = (_RARE + sign * _STEEP * tilt for tilt in tilts for sign in (1, -1))
        for logits in [most, _RARE, *steep][:_MOST_RIVALS]:
            found.append(best.copy())
            found[-1][places["zero"]] = _level(model, "zero", logits)
    return np.reshape(found, (len(found), len(best)))
