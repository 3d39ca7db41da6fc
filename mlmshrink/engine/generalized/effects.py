"""One draw of the random effects from their posterior."""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.congruence import congruence
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.solution import GeneralizedSolution

_SWEEPS = 40


@np.errstate(all="ignore")
def draw_eta(model: Model, solution: GeneralizedSolution, generator: np.random.Generator) -> Floats:
    """η for a draw of β and u.

    The normal approximation gives the first. Few rows make a level's posterior skewed, so
    Metropolis steps follow, for all of a factor's levels at once.
    """
    final, layout, lambdas = solution.final, model.layout, solution.optimum.exact
    errors = generator.standard_normal(len(model.fixed)) * (not solution.limits.directions.size)
    u = final.cholesky.solve(generator.standard_normal((1, 1, layout.n_effects)), transpose=True)
    u = u[:, 0] + final.modes - errors @ final.loadings[0, :-1]
    fixed = (solution.working_beta + errors @ final.cov_root[0]) @ model.fixed + model.offset
    eta = model.z_times(layout.multiply(lambdas, u), fixed[None])
    alpha, roots = np.full((1, 1), solution.alpha), []
    for f, width in enumerate(layout.widths):
        first, within = layout.columns[f].start, solution.problem.products.within[f]
        blocks = congruence(lambdas[None], first, first, within)[0].T + np.eye(width)
        roots.append(transposed(inverse_cholesky(blocks)) * 2 / width**0.5)

    loglik = model.outcome.terms(eta, alpha).loglik
    for f in list(layout.factors) * _SWEEPS:
        levels, codes = layout.of_factor(u[0], f), model.refill.codes[f]
        step = np.einsum("lab,bl->al", roots[f], generator.standard_normal(levels.shape))
        change = ((layout.corner(lambdas, f) @ step).take(codes, axis=1) * model.random[f]).sum(
            axis=0
        )
        proposed = model.outcome.terms(eta + change, alpha).loglik
        gain = np.bincount(codes, (proposed - loglik)[0]) - (step * (levels + step / 2)).sum(axis=0)
        accepted = gain > -generator.exponential(size=len(gain))
        levels += step * accepted
        eta, loglik = eta + change * accepted[codes], np.where(accepted[codes], proposed, loglik)
    return eta[0]
