"""The errors of groups' estimates, with the uncertainty of the variances in them.

An interval that takes the estimated variances for the true ones is too short, and has no width
where one is zero. Given the variances an error is normal, so its posterior is a mixture.
"""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.effects.errors import Combination, RandomPart, errors_at
from mlmshrink.engine.choice import plan_varying
from mlmshrink.engine.linear.solution import Nodes
from mlmshrink.fitting.lasting import KNOWN_DF, nodes_of, variance_df
from mlmshrink.fitting.state import Fitted
from mlmshrink.mixtures import NormalMixture

_VALUES_AT_A_TIME = 500_000


def level_errors(
    fit: Fitted, fixed: Floats, f: int, columns: Floats
) -> tuple[NormalMixture, Floats]:
    """The posterior of the errors of c'β + z'b for each level of a factor, and z'b's reliability.

    ``fixed`` has c and ``columns`` has z, both for the user's columns: a column for each level,
    or one for all.
    """
    solution, problem, layout = fit.solution, fit.problem, fit.problem.layout
    working = layout.corner(problem.random_map, f).T @ columns
    estimates = Combination(solution.fixed_map.T @ fixed, [RandomPart(f, None, working)])
    errors = errors_at(problem, solution.final, estimates)
    variances, prior = errors.variances, ((layout.corner(solution.root, f).T @ columns) ** 2).sum(0)
    prior = prior * layout.level_variances(f)
    reliability = np.clip((prior - errors.conditional[0]) / np.where(prior, prior, 1), 0, 1)

    # The other factors' variances act through the error of β, and have as many df as levels.
    through_fixed = np.mean(1 - errors.conditional / np.where(variances, variances, 1))
    few_df = (
        variance_df(fit, f, reliability.mean()),
        min(layout.levels) / (through_fixed**2 or 1e-9),
    )
    if (min(few_df) < KNOWN_DF or solution.skewed) and (nodes := nodes_of(fit)) is not None:
        return averaged(fit, nodes, estimates, {}), reliability
    return NormalMixture(np.ones(1), np.zeros((1, 1)), variances, _scale_df(fit)), reliability


def averaged(
    fit: Fitted, nodes: Nodes, estimates: Combination, unseen: dict[int, Floats]
) -> NormalMixture:
    """The posterior of some estimates' errors, from Henderson's equations at the nodes.

    ``unseen`` has, by factor, the working columns that multiply a new level's effects.
    """
    at_fit, each = errors_at(fit.problem, fit.solution.final, estimates), []
    room = max(_VALUES_AT_A_TIME // (at_fit.through_fixed.size + at_fit.means.size or 1), 1)
    for products, lambdas in nodes.parts:
        plan = plan_varying(fit.solution.criterion.plan, (lambdas != lambdas[0]).any(axis=(0, 2)))
        criterion = replace(fit.solution.criterion, products=products, plan=plan, reml=True)
        size = min(criterion.batch_size, room)
        for first in range(0, len(lambdas), size):
            point = criterion.at(lambdas[first : first + size])
            errors = errors_at(fit.problem, point, estimates)
            variances = errors.variances
            for f, columns in unseen.items():
                loads = transposed(criterion.layout.corner(point.lambdas, f)) @ columns
                variances += (loads**2).sum(axis=1) * point.scale[:, None]
            each.append((errors.means - at_fit.means, variances))
    means, variances = map(np.concatenate, zip(*each, strict=True))
    return NormalMixture(nodes.weights, means, variances, _scale_df(fit))


def _scale_df(fit: Fitted) -> float:
    """Those of σ. A flat prior on it, as on the other sds, costs one of REML's."""
    return max(fit.problem.nobs - len(fit.names) - 1, 1) if fit.known_scale is None else np.inf
