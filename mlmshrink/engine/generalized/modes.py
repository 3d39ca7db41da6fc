"""The conditional modes of u, by penalised iteratively reweighted least squares."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.outcome import Terms
from mlmshrink.engine.generalized.model import Linearised, Model, weighted
from mlmshrink.engine.solver import Solver

_MAX_ITERATIONS, _MAX_BACKTRACKS = 100, 15
# A quadratic says little about an η that is further away than this.
_TRUSTED = 6.0
ROUNDING = 32 * np.finfo(float).eps
# The decrements that a step needs, and that differences of the gradient need.
EXACT, POLISHED = 1e-12, 1e-18


class Trial(NamedTuple):
    """Some u, its η and terms, and -2ℓ + u'u."""

    u: Floats
    eta: Floats
    terms: Terms
    value: Floats


class Modes(NamedTuple):
    """The last trial and the Newton step that remains, which solves C step = residual.

    A member that was not found has a NaN residual.
    """

    trial: Trial
    linear: Linearised
    solver: Solver
    residual: Floats
    step: Floats
    rounding: Floats


def find_modes(
    model: Model,
    lambdas: Floats,
    fixed: Floats,
    near: Linearised | Floats,
    tolerance: Floats | float,
) -> Modes:
    """Stop at a Newton decrement of ``tolerance``. ``near`` is u, or a model with its optimum."""
    layout, without_effects = model.layout, fixed[:, : model.n_random]

    def attempt(u: Floats) -> Trial:
        eta = model.z_times(layout.multiply(lambdas, u), without_effects.copy())
        terms = model.outcome.terms(eta, fixed)
        return Trial(u, eta, terms, np.vecdot(u, u) - 2 * terms.loglik.sum(axis=1))

    if isinstance(near, Linearised):
        left = near.weighted_response - weighted(near.weight, without_effects)
        right_side = layout.multiply(lambdas, model.z_transposed_times(left), transpose=True)
        trial = attempt(model.plan.solver(near.blocks, lambdas).inverse_times(right_side))
        if not (np.abs(trial.eta - near.eta) < _TRUSTED * model.units).all():
            better = trial.value < attempt(np.zeros_like(right_side)).value
            trial = trial if better.all() else attempt(np.where(better[:, None], trial.u, 0))
    else:
        trial = attempt(near)

    stuck, decrement = np.zeros(len(lambdas), bool), np.full(len(lambdas), np.inf)
    for iteration in range(_MAX_ITERATIONS + 1):
        blocks = model.refill.blocks(model.random, weight := trial.terms.weight)
        solver = model.plan.solver(blocks, lambdas)
        if (indefinite := np.isnan(solver.log_determinant)).any():
            # Mixtures and heavy tails curve the wrong way far from a mode.
            upright = np.abs(weight) * np.eye(model.n_random)[:, :, None]
            upright = np.where(indefinite[:, None, None, None], upright, weight)
            solver = model.plan.solver(model.refill.blocks(model.random, upright), lambdas)
        scores = model.z_transposed_times(trial.terms.score)
        residual = layout.multiply(lambdas, scores, transpose=True) - trial.u
        step = solver.inverse_times(residual)
        rounding = ROUNDING * (np.abs(trial.value) + model.outcome.magnitude)
        # A tolerance below EXACT may be below rounding error too, so it gets only one more step.
        before, decrement = decrement, np.vecdot(residual, step)
        going = (decrement > tolerance * ~indefinite) & (np.maximum(before, decrement) > EXACT)
        if not (going & ~stuck).any() or iteration == _MAX_ITERATIONS:
            break
        length, finite = 1.0 * (going & ~stuck), np.where(np.isfinite(step), step, 0)
        for _ in range(_MAX_BACKTRACKS):
            following = attempt(trial.u + length[:, None] * finite)
            if not (stuck := ~(following.value <= trial.value + rounding) & (length > 0)).any():
                break
            length[stuck] /= 4
        trial = following
    residual[going | indefinite] = np.nan
    linear = Linearised(trial.eta, weight, weighted(weight, trial.eta) + trial.terms.score, blocks)
    return Modes(trial, linear, solver, residual, step, rounding)
