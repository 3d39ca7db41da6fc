"""A generalized model's predictions and shrinkage on the scale of its response."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.predict import Random, Target
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.state import Fitted

# In standard deviations. The normal tails beyond hold 3e-12.
_REACH = 7.0
_ROWS_AT_A_TIME = 500


def on_response_scale(which: str) -> bool:
    """Whether ``which`` asks for the mean, as opposed to the linear predictor."""
    if not isinstance(which, str) or which not in ("mean", "linear"):
        raise ValueError(
            f"which must be 'mean', for the response's scale, or 'linear', for the link's, "
            f"not {which!r:.60}."
        )
    return which == "mean"


def back_transformed(
    table: pd.DataFrame, link: Link, centre: str, others: list[str]
) -> pd.DataFrame:
    """Take an estimate, its interval and other columns through the inverse link.

    The standard error follows by the delta method.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        moved = {name: link.mean(table[name]) for name in (centre, "lower", "upper", *others)}
        return table.assign(**moved, se=table["se"] * link.slope(table[centre]))


def predict(fit: GeneralizedFit, new: Any, random: Random, which: str, average: bool) -> pd.Series:
    """The linear predictor or the mean, which may be averaged over the effects that it lacks."""
    target = Target.of(fit, new, random, all_slopes=average)
    eta = target.mean(fit)
    if not on_response_scale(which):
        return target.spread(eta)
    if not average:
        predictors = fit.predictors(target.rows, target.factors) | {"mean": eta}
        return target.spread(fit.family.model.mean(fit.at(predictors))[0])
    variance, whole = np.zeros(len(eta)), slice(0, len(eta))
    for f, group in enumerate(fit.design.groups):
        loads = fit.problem.layout.corner(fit.solution.root, f).T @ target.rows.build(group, whole)
        lacking = target.rows.codes[group.name] < 0 if f in target.factors else True
        variance += (loads**2).sum(axis=0) * lacking
    return target.spread(_averaged(fit.family.link, eta, variance))


def _averaged(link: Link, eta: Floats, variance: Floats) -> Floats:
    """The mean over a normal η. A large variance defeats Gauss-Hermite, but not the trapezoid."""
    if link.mean is np.exp:
        return np.exp(eta + variance / 2)
    result, order = np.empty(len(eta)), np.argsort(variance)
    for first in range(0, len(eta), _ROWS_AT_A_TIME):
        rows = order[first : first + _ROWS_AT_A_TIME]
        sd = np.sqrt(variance[rows])
        # This spacing keeps eight digits of the steepest link.
        points = np.linspace(-_REACH, _REACH, int(np.clip(30 * sd.max(), 19, 3000)))
        weights = np.exp(-(points**2) / 2)
        result[rows] = weights / weights.sum() @ link.mean(eta[rows] + points[:, None] * sd)
    return result


def slope_shrinkage(fit: Fitted, table: pd.DataFrame) -> pd.DataFrame:
    """A slope's shrinkage table as odds, rate or hazard ratios."""
    require_ratios(fit)
    return back_transformed(table, LINKS["log"], "shrunk", ["unpooled", "pooled"])


def require_ratios(fit: Fitted) -> None:
    """Refuse a link on whose scale a difference is not the logarithm of a ratio."""
    if fit.family.link not in (LINKS["logit"], LINKS["log"], LINKS["cloglog"]):
        raise ValueError("A difference of probits is no ratio of anything. Use which='linear'.")
