"""Hamiltonian steps in u, for levels that cannot move one by one since they are linked."""

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.solver import Solver

_TRAJECTORIES = 8


def moved_effects(
    model: Model, solver: Solver, lambdas: Floats, fixed: Floats, u: Floats,
    generator: np.random.Generator,
) -> tuple[Floats, Floats]:  # fmt: skip
    """A draw of u and its predictors, from a start near the posterior, whose precision is C."""
    layout = model.layout

    def at(u: Floats) -> tuple[Floats, Floats, float, Floats]:
        """With the log density, and its gradient in coordinates where C is the identity."""
        eta = model.z_times(layout.multiply(lambdas, u), fixed[:, : model.n_random].copy())
        terms = model.outcome.terms(eta, fixed)
        scores = layout.multiply(lambdas, model.z_transposed_times(terms.score), transpose=True)
        solver.half_solve(gradient := (scores - u)[:, None])
        return u, eta, float(terms.loglik.sum() - np.vdot(u, u) / 2), gradient

    state, step = at(u), layout.n_effects**-0.25
    for _ in range(_TRAJECTORIES):
        momentum = generator.standard_normal(state[3].shape)
        end, before = state, state[2] - np.vdot(momentum, momentum) / 2
        for _ in range(int(min(1.5 / step, 40)) + 1):
            momentum += step / 2 * end[3]
            end = at(end[0] + step * solver.finish_solve(momentum.copy())[:, 0])
            momentum += step / 2 * end[3]
        if end[2] - np.vdot(momentum, momentum) / 2 - before > -generator.exponential():
            state = end
        else:
            step /= 2
    return state[0], state[1]
