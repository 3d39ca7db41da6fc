"""A generalized model's predictions on the scale of its response."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.effects.predict import Random, Target
from mlmshrink.effects.quantities import Predictors, Quantity, quantity_of
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.state import Fitted

# In standard deviations. The normal tails beyond hold 3e-12.
_REACH = 7.0
_ROWS_AT_A_TIME = 200
# A predictor that is infinite in the limit has a stand-in beyond this.
_FAR = 4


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


def predictors_of(fit: GeneralizedFit, target: Target, which: str) -> dict[str, Floats]:
    """Each formula's predictor in some rows, which is infinite where the fit is best at a limit."""
    found = {role: target.predictor(fit, role) for role in fit.family.formulas}
    rows = target.rows
    if which == "linear":
        found["mean"] -= fit.solution.beta[~fit.reported].sum()
    for role, values in found.items() if fit.separated else ():
        for chunk in rows.chunks(len(fit.params)):
            x = rows.build(fit.design.of_role(role).fixed, chunk)[fit.basis(role).kept].T
            values[chunk] = in_the_limit(fit, role, x, values[chunk], which)
    return found


def in_the_limit(fit: Fitted, role: str, x: Floats, near: Floats, which: str) -> Floats:
    """A formula's predictor for some rows of its X, from its values ``near`` the limit."""
    if role == "mean" and which != "linear":
        # Where cut points run off with η, only the stand-ins say what is between them.
        with_cuts = fit.family.categories and any(n.startswith("cut(") for n in fit.separated)
        limit = near if with_cuts else fit.solution.in_the_limit(x, near)
    else:
        limit = fit.solution.coefficients.in_the_limit(fit.listed(x, role), near)
    if role == "mean":
        return np.where(np.isnan(near), near, limit)
    # These limits are found by the search, and so hold only where it has gone far.
    found = np.where(near * np.sign(limit) > _FAR, limit, near)
    if (
        role == "zero"
        and not np.isfinite(fit.params[fit.listed(np.ones_like(x[:1]), role).any(0)]).any()
    ):
        # Where the data says nothing of extra zeros, there are none.
        found[np.isnan(limit) & ~np.isnan(near)] = -np.inf
    return found


def by_row(fit: GeneralizedFit, target: Target, values: Floats) -> Any:
    """Columns × rows as a Series, or as a table with each of the response's categories."""
    if len(values) == 1:
        return target.spread(values[0])
    table = np.column_stack([target.spread(column) for column in values])
    used, columns = fit.design.variables[fit.design.response].levels, fit.categories
    # A category that no row has gets the probability zero, in the rows that have any.
    whole = np.repeat(0 * table[:, :1], len(columns), axis=1)
    whole[:, columns.get_indexer(used)] = table
    return pd.DataFrame(whole, target.table.index, columns, copy=False)


def predict(fit: GeneralizedFit, new: Any, random: Random, which: str, average: bool) -> Any:
    """A quantity in some rows, which may be averaged over the effects that they lack."""
    quantity, target = quantity_of(fit, which), Target.of(fit, new, random, all_slopes=average)
    predictors = predictors_of(fit, target, which)
    if average and which != "linear":
        values = _averaged(quantity, predictors, _lacking_sds(fit, target))
    else:
        values = quantity.values(predictors)
    target.report_unknown(fit, values[0])
    return by_row(fit, target, values)


def _lacking_sds(fit: GeneralizedFit, target: Target) -> dict[str, Floats]:
    """By role, the sd of what the effects that are left out or unseen would add to each row."""
    rows, variances = (
        target.rows,
        {role: np.zeros(len(target.rows)) for role in fit.family.formulas},
    )
    for f, group in enumerate(fit.design.groups):
        root = fit.problem.layout.corner(fit.solution.root, f)
        lacking = rows.unseen_sd(group, slice(None)) ** 2 if f in target.factors else group.unit
        loads = root.T @ rows.build(group, slice(0, len(rows)))
        variances[group.role] += (loads**2).sum(axis=0) * lacking
    return {role: np.sqrt(variance) for role, variance in variances.items()}


def _averaged(quantity: Quantity, predictors: Predictors, sds: Predictors) -> Floats:
    """The mean over the formulas' effects, which are independent of each other."""
    values = quantity.values(predictors)
    if "zero" in predictors and quantity.role != "zero":
        # Each quantity is linear in the probability of an extra zero.
        chance = Quantity(quantity.solution, lambda at: at.extra, LINKS["logit"], "zero")
        predictors = {**predictors, "zero": special.logit(_averaged(chance, predictors, sds)[0])}
        sds = {role: sd for role, sd in sds.items() if role != "zero"}
        values = quantity.values(predictors)
    moved = {r: quantity.values({**predictors, r: predictors[r] + sd}) for r, sd in sds.items()}
    sds = {r: sd for r, sd in sds.items() if not np.array_equal(moved[r], values, equal_nan=True)}
    order = np.argsort(sum(sds.values(), np.zeros(values.shape[1])))
    for first in range(0, len(order), _ROWS_AT_A_TIME):
        rows = order[first : first + _ROWS_AT_A_TIME]
        nodes, weights = {role: eta[None, rows] for role, eta in predictors.items()}, np.ones(1)
        for role, sd in sds.items():
            points, masses = _trapezoid(sd[rows].max())
            nodes = {name: eta.repeat(len(points), axis=0) for name, eta in nodes.items()}
            nodes[role] += np.tile(points, len(weights))[:, None] * sd[rows]
            weights = np.outer(weights, masses).ravel()
        values[:, rows] = weights @ quantity.values(nodes)
    return values


def _trapezoid(sd: float) -> tuple[Floats, Floats]:
    """Standard normal points and their weights. A large sd defeats Gauss-Hermite, but not these."""
    # The exponential moves the weight up by sd. The spacing keeps eight digits of any link.
    upper = _REACH + min(sd, 15)
    points = np.linspace(-_REACH, upper, int(np.clip(2.2 * sd, 1.5, 200) * (_REACH + upper)) + 1)
    weights = np.exp(-(points**2) / 2)
    return points, weights / weights.sum()
