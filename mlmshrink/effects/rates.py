"""Each level's mean response in a generalized model, averaged over the level's own rows."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.errors import RandomPart
from mlmshrink.effects.joint import coefficient_errors, joint_errors
from mlmshrink.effects.quantities import (
    Predictors,
    Quantity,
    gradient_of,
    mean_response,
    quantity_of,
)
from mlmshrink.effects.response_scale import back_transformed
from mlmshrink.effects.shrinkage import own_effects, shrinkage
from mlmshrink.engine.families.links import LINKS
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting import working
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.generalized import GeneralizedFit

_MAX_ITERATIONS = 200
# A row with less than this share of its level's slope is separated, and has no say.
_NO_SAY = 1e-9
# A level's own fit moves its predictor no further than this at a time, in the response's units.
_LONGEST_STEP = 4
# A shift that has come so far stands for an infinite one.
_FAR = 50


def mean_shrinkage(fit: GeneralizedFit, factor: str, term: str, alpha: float) -> pd.DataFrame:
    """The shrinkage table on the response's scale: means for an intercept, ratios for a slope."""
    f, _ = fit.design.effect_position(factor, term)
    if term == "Intercept":
        return _rate_shrinkage(fit, f, alpha)
    return as_ratios(fit, f, shrinkage(fit, factor, term, alpha))


def as_ratios(fit: GeneralizedFit, f: int, table: pd.DataFrame) -> pd.DataFrame:
    """The shrinkage table of one of a factor's slopes, on the response's scale."""
    link = fit.family.link if fit.design.groups[f].role == "mean" else LINKS["log"]
    if link is LINKS["probit"]:
        raise ValueError("A difference of probits is no ratio of anything. Use which='linear'.")
    link = IDENTITY if link is IDENTITY else LINKS["log"]
    return back_transformed(table, link, "shrunk", ["unpooled", "pooled"])


class LevelRows:
    """A quantity's averages over each level's rows: for each trial, or each unit of exposure."""

    def __init__(self, fit: GeneralizedFit, f: int) -> None:
        group, outcome = fit.design.groups[f], fit.outcome
        if group.membership:
            fit.require_groups("which='mean'", "Use which='linear', or predict some rows.", f)
        self.fit, self.role, self.codes = fit, group.role, fit.rows.codes[group.name]
        self.count = len(group.levels)
        self.factors = fit.design.same_levels(f) if group.role == "mean" else [f]
        self.quantity: Quantity
        weights: Floats
        if self.role == "mean":
            self.quantity, weights = mean_response(fit), outcome.weights * outcome.trials
        else:
            self.quantity, weights = quantity_of(fit, self.role), outcome.weights
        is_rate = self.role == "mean" and fit.family.link_name == "log"
        exposure = np.exp(fit.rows.offset(fit.design)) if is_rate else 1
        self.shares = weights / np.bincount(self.codes, weights * exposure)[self.codes]

    def average(self, values: Floats) -> Floats:
        """Along the last axis."""
        flat = values.reshape(-1, len(self.codes))
        sums = [np.bincount(self.codes, self.shares * row, self.count) for row in flat]
        return np.reshape(sums, (*values.shape[:-1], self.count))

    def rates(self, predictors: Predictors, shifts: Floats | None = None) -> Floats:
        """The average, once each level's shift is added to the factor's own predictor."""
        if shifts is not None:
            predictors = {**predictors, self.role: predictors[self.role] + shifts[self.codes]}
        return self.average(self.quantity.values(predictors)[0])

    def unpooled(self, own: Predictors, with_others: Predictors, raw: Floats) -> Floats:
        """Without the other factors' effects, at the shifts that give the raw means with them."""
        if all(np.array_equal(own[role], with_others[role]) for role in own):
            return raw
        unit = self.fit.outcome.unit if self.role == "mean" else 1.0
        shifts, gaps = np.zeros(len(raw)), raw - self.rates(with_others)
        lower, upper = np.full((2, len(raw)), [[-np.inf], [np.inf]])
        for _ in range(_MAX_ITERATIONS):
            # Newton's method inside a bracket. A raw mean that is out of reach is kept as it is.
            slopes = (self.rates(with_others, shifts + 1e-6 * unit) - raw + gaps) / 1e-6
            step = (
                np.clip(np.nan_to_num(gaps / np.abs(slopes)), -_LONGEST_STEP, _LONGEST_STEP) * unit
            )
            step[np.abs(shifts) > _FAR * unit] = 0
            if np.abs(step).max() < 1e-10 * unit:
                break
            lower, upper = np.where(step > 0, shifts, lower), np.where(step < 0, shifts, upper)
            inside = np.abs(step) < np.where(step > 0, upper - shifts, shifts - lower)
            shifts = np.where(inside | (step == 0), shifts + step, (lower + upper) / 2)
            gaps = raw - self.rates(with_others, shifts)
        moved = self.rates(own, shifts) - self.rates(with_others, shifts)
        return raw + moved * (np.abs(shifts) <= _FAR * unit)


@np.errstate(all="ignore")
def unpooled_means(fit: GeneralizedFit, f: int, levels: LevelRows) -> Floats:
    """What each level's own rows say of its mean."""
    rows, group = fit.rows, fit.design.groups[f]
    own = fit.predictors(rows, factors := levels.factors)
    # The effects of the groups inside a level are part of its own, and the others are not.
    with_others = fit.predictors(
        rows, factors + np.flatnonzero(~fit.problem.nesting[:, f]).tolist()
    )
    if group.role == "mean":
        unpooled = levels.unpooled(own, with_others, levels.average(fit.scored(rows)))
    elif group.role == "zero" and fit.family.model.hurdle:
        unpooled = levels.unpooled(
            own, with_others, levels.average(1.0 * (fit.observed(rows) == 0))
        )
    else:
        column = group.columns.index("Intercept")
        shifts = own_effects(fit, f, column, fit.solution.beta) - fit.solution.effects[f][column]
        unpooled = levels.rates(own, shifts)
    return unpooled


@single_threaded_blas()
@np.errstate(all="ignore")
def _rate_shrinkage(fit: GeneralizedFit, f: int, alpha: float) -> pd.DataFrame:
    """Each level's mean, with its own effects, none, or its BLUPs in every formula.

    The interval is that of the linear predictor, averaged with the weights that the mean gives it.
    """
    rows, levels, group = fit.rows, LevelRows(fit, f), fit.design.groups[f]
    own = fit.predictors(rows, factors := levels.factors)
    reliability, se, lower, upper = _errors(fit, levels, own, f, factors, alpha)
    columns = {
        "n": fit.problem.counts[f],
        "unpooled": unpooled_means(fit, f, levels),
        "pooled": levels.rates(fit.predictors(rows, [])),
        "shrunk": levels.rates(own),
        "reliability": reliability,
    }
    columns |= {"se": se, "lower": lower, "upper": upper}
    return without_empty_levels(pd.DataFrame(columns, group.levels.copy()))


def without_empty_levels(table: pd.DataFrame) -> pd.DataFrame:
    """With NaN for the related levels that have no rows to average over."""
    return table.where(table["n"] > 0, axis=0).assign(n=table["n"])


def _errors(
    fit: GeneralizedFit,
    levels: LevelRows,
    own: Predictors,
    f: int,
    factors: list[int],
    alpha: float,
) -> tuple[Floats, Floats, Floats, Floats]:
    """The reliability, the standard error and the interval's ends."""
    rows, whole, quantity, role = fit.rows, slice(0, len(fit.rows)), levels.quantity, levels.role
    if quantity.role is None:
        of_roles, shapes = quantity.slopes(own)
        slopes, shapes = {name: each[0] for name, each in of_roles.items()}, shapes[:, 0]
    else:
        slopes, shapes = {role: quantity.link.slope(own[role])}, np.zeros((0, len(rows)))
    slopes[role] = np.maximum(slopes[role], 1e-300)
    # Errors are in units of the factor's own predictor.
    steepness = np.where(fit.problem.counts[f], levels.average(slopes[role]), 1)
    slopes = {name: each / steepness[levels.codes] for name, each in slopes.items()}
    typical = np.bincount(levels.codes, slopes[role], levels.count) / fit.problem.counts[f]
    slopes[role] *= slopes[role] > _NO_SAY * typical[levels.codes]

    x = levels.average(rows.build(fit.design.of_role(role).fixed, whole) * slopes[role])
    x, z = x[fit.basis(role).kept], rows.build(fit.design.groups[f], whole) * slopes[role]
    errors, reliability = coefficient_errors(fit, x, f, levels.average(z))
    if quantity.role is None:
        fixed = {
            r: levels.average(working.fixed_columns(fit, rows, whole, r) * s)
            for r, s in slopes.items()
        }
        random = []
        for g in factors:
            z = working.random_columns(fit, rows, whole, g) * slopes[fit.design.groups[g].role]
            random.append(RandomPart(g, np.arange(len(steepness)), levels.average(z)))
        gradient = gradient_of(fit, fixed, levels.average(shapes) / steepness)
        errors = joint_errors(fit, gradient, random, {})
    limits = fit.solution.coefficients.estimate(fit.listed(x.T, role))
    finite = np.where(np.isfinite(limits), 1, np.nan)
    ends = np.array(errors.interval(alpha)) * finite
    if role == "mean" and "zero" in own:
        # No shift of the mean's predictor may stand for the error of the zeros.
        centre = quantity.link.of_mean(levels.rates(own))
        lower, upper = quantity.link.mean(centre + ends * steepness / quantity.link.slope(centre))
    else:
        lower, upper = (levels.rates(own, end) for end in ends)
    return reliability, errors.se * steepness * finite, lower, upper
