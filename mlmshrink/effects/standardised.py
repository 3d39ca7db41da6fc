"""Random effects and residuals beside their own uncertainty."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, diagonals
from mlmshrink.effects.joint import coefficient_errors
from mlmshrink.engine.generalized.effects import draw_effects
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.generalized_rows import model_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.spelling import labels

# Below this share of its whole variance, what is left of an estimate's is rounding error.
_NOTHING_LEFT = 1e-9


@single_threaded_blas()
def effect_intervals(
    fit: Fitted, factor: str, terms: list[str], alpha: float
) -> dict[str, pd.DataFrame]:
    """By term, each level's BLUP with an interval for its true effect."""
    f = fit.design.group_number(factor)
    group, tables = fit.design.groups[f], {}
    for term in terms:
        effect = 1.0 * (np.array(group.columns)[:, None] == term)
        errors, _ = coefficient_errors(fit, None, f, effect)
        blups, (below, above) = fit.solution.effects[f][effect.argmax()], errors.interval(alpha)
        columns = {"estimate": blups, "lower": blups + below, "upper": blups + above}
        tables[term] = pd.DataFrame(columns, group.levels)
    return tables


def standardised_effects(fit: Fitted) -> dict[str, Floats]:
    """By ``term | factor``, each BLUP over its own sd under the model.

    Small groups are shrunk more, so the raw BLUPs of an unbalanced design are not normal.
    """
    solution, scaled = fit.solution, []
    for f in solution.layout.factors:
        whole = solution.covariance(f).diagonal()[:, None]
        error = diagonals(solution.conditional_covariances(f)).T
        error = error + (solution.fixed_loadings(f) ** 2).sum(axis=0)
        scaled.append(standardise(solution.effects[f], whole, error))
    return _by_term(fit, scaled)


@single_threaded_blas()
def drawn_effects(fit: GeneralizedFit, seed: int) -> dict[str, Floats]:
    """The same for one draw of the effects from their posterior, over the model's sd.

    A discrete response has BLUPs that are not normal under the model: all levels with only zeros
    share a few values. The draw is normal, as the true effects are.
    """
    solution, layout, scaled = fit.solution, fit.problem.layout, []
    _, (u,), _ = draw_effects(model_of(fit), solution, np.random.default_rng(seed))
    for f in layout.factors:
        effects = layout.corner(solution.root, f) @ layout.of_factor(u, f)
        scaled.append(standardise(effects, solution.covariance(f).diagonal()[:, None], 0.0))
    return _by_term(fit, scaled)


def _by_term(fit: Fitted, of_factors: list[Floats]) -> dict[str, Floats]:
    return {
        f"{term} | {group.name}": values
        for group, each in zip(fit.design.groups, of_factors, strict=True)
        for term, values in zip(labels(fit.design, group.columns).values(), each, strict=True)
    }


def standardise(values: Floats, whole: Floats | float, lost: Floats | float) -> Floats:
    """Values over the root of what is left of a variance, with NaN where nothing is."""
    left = whole - lost
    return values / np.sqrt(np.where(left > _NOTHING_LEFT * whole, left, np.nan))
