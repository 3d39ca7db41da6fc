"""One draw of the random effects from their posterior."""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.congruence import congruence
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.solution import GeneralizedSolution
from mlmshrink.engine.generalized.trajectories import moved_effects

_SWEEPS = 40


@np.errstate(all="ignore")
def draw_effects(
    model: Model,
    solution: GeneralizedSolution,
    generator: np.random.Generator,
    *,
    exact: bool = True,
) -> tuple[Floats, Floats, Floats]:
    """A draw of the auxiliary parameters and of u, and the R predictors that they give.

    The normal approximation gives the first. Few rows make a level's posterior skewed, so an
    ``exact`` draw goes on with Metropolis steps, for all of a factor's levels at once.
    """
    final, layout, lambdas = solution.final, model.layout, solution.optimum.exact
    errors = generator.standard_normal(len(model.fixed)) * (not solution.limits.directions.size)
    u = final.solver.draws(generator.standard_normal((1, 1, layout.n_effects)))
    u = u[:, 0] + final.modes - errors @ final.loadings[0, :-1]
    auxiliary = solution.auxiliary[None].copy()
    auxiliary[:, model.parameters.places["mean"]] += errors @ final.cov_root[0]
    fixed, roots = model.fixed_part(auxiliary), []
    eta = model.z_times(layout.multiply(lambdas, u), fixed[:, : model.n_random].copy())
    if not exact:
        return auxiliary, u, eta
    if layout.linked:
        return auxiliary, *moved_effects(model, final.solver, lambdas, fixed, u, generator)
    for f, width in enumerate(layout.widths):
        first, within = layout.columns[f].start, solution.problem.products.within[f]
        blocks = congruence(lambdas[None], first, first, within)[0].T + np.eye(width)
        roots.append(np.nan_to_num(transposed(inverse_cholesky(blocks))) * 2 / width**0.5)

    loglik = model.outcome.terms(eta, fixed).loglik
    for f in list(layout.factors) * _SWEEPS:
        levels, codes = layout.of_factor(u[0], f), model.refill.codes[f]
        step = np.einsum("lab,bl->al", roots[f], generator.standard_normal(levels.shape))
        moves, change = (layout.corner(lambdas, f) @ step).take(codes, axis=1), np.zeros_like(eta)
        change[0, model.refill.channels[layout.columns[f].start]] = (moves * model.random[f]).sum(0)
        proposed = model.outcome.terms(eta + change, fixed).loglik
        gain = np.bincount(codes, (proposed - loglik)[0]) - (step * (levels + step / 2)).sum(axis=0)
        accepted = gain > -generator.exponential(size=len(gain))
        levels += step * accepted
        eta, loglik = eta + change * accepted[codes], np.where(accepted[codes], proposed, loglik)
    return auxiliary, u, eta
