"""The errors of estimates that depend on several of a generalized model's formulas."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.effects.errors import Combination, RandomPart, errors_at
from mlmshrink.effects.quantities import gradient_of
from mlmshrink.effects.uncertainty import averaged, level_errors
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.lasting import nodes_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.mixtures import NormalMixture


def coefficient_errors(
    fit: Fitted, fixed: Floats | None, f: int, columns: Floats
) -> tuple[NormalMixture, Floats]:
    """`level_errors`, where c is for the coefficients of the factor's own formula, or is None."""
    role = fit.design.groups[f].role
    of_mean = fixed if role == "mean" and fixed is not None else np.zeros((len(fit.names), 1))
    mixture, reliability = level_errors(fit, of_mean, f, columns)
    if fit.family.latent:
        fit, to_user = cast("GeneralizedFit", fit), fit.problem.random_map
        parts = {} if fixed is None else {role: fit.basis(role).fixed_map.T @ fixed}
        gradient = gradient_of(fit, parts, np.zeros((0, fit.problem.layout.levels[f])))
        random = RandomPart(f, None, fit.problem.layout.corner(to_user, f).T @ columns)
        mixture = _with_other_parameters(fit, mixture, gradient, [random])
    return mixture, reliability


def joint_errors(
    fit: GeneralizedFit, gradient: Floats, random: list[RandomPart], unseen: Mapping[int, Floats]
) -> NormalMixture:
    """The posterior of the errors of g'θ + z'b, for all the auxiliary parameters θ.

    ``unseen`` has, by factor, the working columns that multiply a new level's effects.
    """
    solution, layout = fit.solution, fit.problem.layout
    estimates = Combination(gradient[solution.parameters.places["mean"]], random)
    if random and (nodes := nodes_of(fit)) is not None:
        mixture = averaged(fit, nodes, estimates, dict(unseen))
    else:
        variances = errors_at(fit.problem, solution.final, estimates).variances
        for f, columns in unseen.items():
            variances += ((layout.corner(solution.optimum.exact, f).T @ columns) ** 2).sum(axis=0)
        mixture = NormalMixture(np.ones(1), np.zeros((1, 1)), variances)
    return _with_other_parameters(fit, mixture, gradient, random)


def _with_other_parameters(
    fit: GeneralizedFit, mixture: NormalMixture, gradient: Floats, random: list[RandomPart]
) -> NormalMixture:
    """Add what the working linear model leaves out: the errors of all but the mean's β."""
    solution, layout = fit.solution, fit.problem.layout
    mean, root = solution.parameters.places["mean"], solution.estimates.cov_root
    if not mean.start:
        return mixture
    estimates = Combination(gradient[mean], random)
    errors = errors_at(fit.problem, solution.final, estimates)
    others, other_loadings = gradient[: mean.start], layout.to_levels(solution.other_loadings)
    for part in random:
        load = layout.corner(solution.optimum.exact, part.factor).T @ part.columns
        loadings = part.of_levels(layout.of_factor(other_loadings, part.factor))
        others = others - (loadings * load).sum(axis=1)
    spread = root[:, : mean.start] @ others
    spread[mean] += errors.through_fixed[0]
    whole = (spread**2).sum(axis=0) + errors.conditional[0]
    if len(mixture.weights) == 1:
        return mixture._replace(variances=whole[None])
    # The components are those of linear models in which the other parameters are known.
    with np.errstate(all="ignore"):
        known = errors_at(
            fit.problem, solution.criterion.at(solution.optimum.exact[None]), estimates
        )
    held = np.where(np.isfinite(known.variances), known.variances, errors.variances)
    return mixture._replace(variances=mixture.variances + np.maximum(whole - held, 0))
