"""Whether each predictor of an ordinal model has the same effect at all cut points."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.outcome import Outcome
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.inference.adequacy import simulated_statistics
from mlmshrink.inference.simulation import bootstrap_p
from mlmshrink.inference.wald import term_positions
from mlmshrink.limits import require_memory
from mlmshrink.notices import quietly

# An empty category's probability counts as this, which ties its two cut points together.
_RAREST = 1e-7


def proportional_odds(fit: GeneralizedFit, count: int, seed: Any, n_jobs: int) -> pd.DataFrame:
    """Score statistics given the BLUPs, against their values in a parametric bootstrap.

    Fitted effects and rare categories both take such a statistic away from its chi-squared law.
    """
    if (categories := fit.family.categories) < 3:
        raise ValueError(
            "Proportional odds is an assumption of family='ordinal', with three categories or more."
        )
    terms = {t: own for t, own in term_positions(fit, "mean").items() if fit.reported[own].any()}
    if not terms:
        raise ValueError(
            "The model has no fixed term whose effect could differ between cut points."
        )
    terms["(all terms)"] = np.flatnonzero(fit.reported)
    size = (categories - 1) * len(fit.names)
    require_memory(100 * size**2, f"Testing {size:,} effects at cut points", "Merge categories.")

    x = fit.rows.build(fit.design.fixed, slice(0, len(fit.rows)))[fit.problem.kept]
    x[1:] = (x[1:] - x[1:].mean(axis=1, keepdims=True)) / x[1:].std(axis=1, keepdims=True)
    statistic = partial(_scores, x, list(terms.values()))
    simulated = simulated_statistics(fit.simulator(), statistic, count, seed, n_jobs)
    (observed,) = statistic(
        fit.outcome, fit.at(fit.predictors(fit.rows, fit.problem.layout.factors))
    )
    p = [bootstrap_p(simulated[:, 0], observed[0])[0]]
    with quietly():
        p += [bootstrap_p(*pair)[0] for pair in zip(simulated.T[1:], observed[1:], strict=True)]
    df = [(categories - 2) * len(own) for own in terms.values()]
    return pd.DataFrame({"chi2": observed, "df": df, "p": p}, pd.Index(terms, name="term"))


@single_threaded_blas()
@np.errstate(all="ignore")
def _scores(x: Floats, terms: list[Ints], outcome: Outcome, at: At) -> Floats:
    """Members × terms, for letting a term's coefficients differ between the cut points."""
    distribution, cuts = outcome.response.distribution, len(at.cuts)
    chances = np.maximum(distribution.probabilities(at), _RAREST)
    densities, numbers = distribution.link.slope(at.cuts - at.eta), np.arange(cuts * len(x))
    # The fit's own parameters: each cut point, and each column's common coefficient.
    own = np.c_[np.kron(np.eye(cuts), np.eye(len(x), 1)), np.tile(np.eye(len(x))[:, 1:], (cuts, 1))]
    found = np.full((len(at.eta), len(terms)), np.nan)
    for member, y in enumerate(outcome.y):
        score, information = _information(x, y, chances[:, member], densities[:, member])
        if not np.isfinite(information).all():
            continue
        explained = information @ own @ np.linalg.pinv(own.T @ information @ own, 1e-12) @ own.T
        score, information = score - explained @ score, information - explained @ information
        for number, columns in enumerate(terms):
            free = numbers.reshape(cuts, -1)[1:, columns].ravel()
            solved = np.linalg.lstsq(information[np.ix_(free, free)], score[free], rcond=1e-9)[0]
            found[member, number] = score[free] @ solved
    return found


def _information(x: Floats, y: Floats, chances: Floats, densities: Floats) -> tuple[Floats, Floats]:
    """The score and the expected information, with coefficients of x at each cut point."""
    cuts, seen = len(densities), (y == np.arange(len(chances))[:, None]) / chances
    information = np.zeros((cuts, len(x), cuts, len(x)))
    for j, density in enumerate(densities):
        information[j, :, j] = x * density**2 * (1 / chances[j] + 1 / chances[j + 1]) @ x.T
        if j:
            shared = -x * density * densities[j - 1] / chances[j] @ x.T
            information[j, :, j - 1] = information[j - 1, :, j] = shared
    score = (densities * (seen[:-1] - seen[1:])) @ x.T
    return score.ravel(), information.reshape(score.size, -1)
