"""Each level's probability or rate in a generalized model, averaged over the level's own rows."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.uncertainty import level_errors
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.generalized import GeneralizedFit

_MAX_ITERATIONS = 200
# A row with less than this share of its level's slope is separated, and has no say.
_NO_SAY = 1e-9


class _Levels:
    """Averages over each level's rows: for each trial, or for each unit of exposure."""

    def __init__(self, fit: GeneralizedFit, factor: str) -> None:
        self.codes, self.link, outcome = fit.rows.codes[factor], fit.family.link, fit.outcome
        exposure = np.exp(fit.rows.offset(fit.design)) if fit.family.link_name == "log" else 1
        totals = np.bincount(self.codes, outcome.weights * outcome.trials * exposure)
        self.shares = outcome.weights * outcome.trials / totals[self.codes]
        self.raw = self.average(outcome.y[0] / outcome.trials)
        signs = outcome.response.distribution.bounds(outcome.y[0], outcome.trials)
        self.never, self.always = (self.average(signs != side) == 0 for side in (-1, 1))

    def average(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self.codes, self.shares * values), float)

    def rates(self, eta: Floats, shifts: Floats) -> Floats:
        """The average mean, once each level's shift is added to the linear predictor."""
        return self.average(self.link.mean(eta + shifts[self.codes]))

    def own_shifts(self, eta: Floats) -> Floats:
        """The shifts that give each level its raw rate, by Newton's method inside a bracket."""
        shifts, wanted = np.zeros(len(self.raw)), self.link.of_mean(self.raw)
        lower, upper = np.full((2, len(shifts)), [[-np.inf], [np.inf]])
        for _ in range(_MAX_ITERATIONS):
            reached = self.link.of_mean(self.rates(eta, shifts))
            slopes = self.average(self.link.slope(eta + shifts[self.codes]))
            ratio = np.nan_to_num(self.link.slope(reached) / slopes, nan=1) + 1e-9
            step = np.clip(np.nan_to_num((wanted - reached) * ratio), -4, 4)
            step[self.never | self.always] = 0
            if np.abs(step).max() < 1e-10:
                break
            lower, upper = np.where(step > 0, shifts, lower), np.where(step < 0, shifts, upper)
            inside = np.abs(step) < np.where(step > 0, upper - shifts, shifts - lower)
            shifts = np.where(inside | (step == 0), shifts + step, (lower + upper) / 2)
        return np.select([self.never, self.always], [-np.inf, np.inf], shifts)


@single_threaded_blas()
@np.errstate(all="ignore")
def rate_shrinkage(fit: GeneralizedFit, factor: str, alpha: float) -> pd.DataFrame:
    """The shrinkage table of each level's mean, with its own effects, none, or its BLUPs.

    The interval is that of the linear predictor, averaged with the weights that the mean gives it.
    """
    f, rows, levels = fit.design.group_number(factor), fit.rows, _Levels(fit, factor)
    group, none = fit.design.groups[f], np.zeros(len(levels.raw))
    fixed, eta = fit.linear_predictor(rows, []), fit.linear_predictor(rows, [f])
    # The effects of the groups inside a level are part of its own, and the others are not.
    others = fit.linear_predictor(rows, np.flatnonzero(~fit.problem.nesting[:, f]).tolist()) - fixed

    slopes = np.maximum(fit.family.link.slope(eta), 1e-300)
    steepness = levels.average(slopes)
    slopes /= steepness[levels.codes]
    slopes *= (
        slopes
        > _NO_SAY
        * np.bincount(levels.codes, slopes)[levels.codes]
        / fit.problem.counts[f][levels.codes]
    )
    x, z = (
        np.array(
            [levels.average(column * slopes) for column in rows.build(part, slice(0, len(rows)))]
        )
        for part in (fit.design.fixed, group)
    )
    x = x.reshape(-1, len(none))[fit.problem.kept]
    errors, reliability = level_errors(fit, x, f, z)
    finite = np.where(np.isfinite(fit.solution.estimate(x.T)), 1, np.nan)
    lower, upper = (levels.rates(eta, end * finite) for end in errors.interval(alpha))
    columns = {
        "n": fit.problem.counts[f],
        "unpooled": levels.rates(eta, levels.own_shifts(eta + others)),
        "pooled": levels.rates(fixed, none),
        "shrunk": levels.rates(eta, none),
        "reliability": reliability,
        "se": errors.se * steepness * finite,
    }
    return pd.DataFrame(columns | {"lower": lower, "upper": upper}, group.levels.copy())
