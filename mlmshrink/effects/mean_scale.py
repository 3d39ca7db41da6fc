"""From the linear predictor to the response: through the link, or the left side's transform."""

import ast
import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.quantities import gradient_of, in_coefficients, quantity_of
from mlmshrink.effects.response_scale import on_response_scale
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Design

_BASES = {"log": math.e, "log1p": math.e, "log2": 2.0, "log10": 10.0}
_SIGNS: dict[type, int] = {ast.Add: 1, ast.Sub: -1}
_RATIOS = {"logit": "Odds ratio", "log": "Rate ratio", "cloglog": "Hazard ratio"}
_ROOT = Link(np.sqrt, lambda eta: np.maximum(eta, 0) ** 2, lambda eta: 2 * np.maximum(eta, 0), 0)


class MeanScale(NamedTuple):
    """How a fit's linear predictor becomes its response.

    Attributes
    ----------
    response
        The name of what it becomes.
    of_left_side
        Takes the values of the formula's left side there too.
    ratio, log_base
        What the exponential of a difference times ``log_base`` is called, if it is a ratio.
    is_plain
        Whether the mean is the inverse link of the predictor, with no zeros, truncation or cuts.
    categories
        Those of an ordinal response, each of which has its probability for a mean.
    """

    link: Link
    response: str
    of_left_side: Link = IDENTITY
    ratio: str | None = None
    log_base: float = 1.0
    is_plain: bool = True
    categories: pd.Index | None = None


def require_which(fit: Fitted, which: str) -> None:
    """Refuse a quantity that the fit does not have."""
    if fit.family.latent:
        quantity_of(cast("GeneralizedFit", fit), which)
    else:
        on_response_scale(which)


def mean_scale(fit: Fitted) -> MeanScale | None:
    """That of a fit, unless its left side is a transform that cannot be taken back."""
    link, name = fit.family.link, fit.design.response_name
    if link is IDENTITY and fit.family.mean_is_link:
        return _of_left_side(fit.design)
    ratio = next((text for known, text in _RATIOS.items() if LINKS[known] is link), None)
    ratio = "Ratio" if ratio == _RATIOS["log"] and fit.family.form != "counts" else ratio
    levels = fit.design.variables[fit.design.response].levels
    categories = pd.Index(np.asarray(levels), name=name) if fit.family.categories else None
    return MeanScale(link, name, IDENTITY, ratio, 1.0, fit.family.mean_is_link, categories)


def require_mean_scale(fit: Fitted, which: str = "mean") -> MeanScale:
    """The same or an error. ``which`` may be any other quantity of a generalized model."""
    if which in ("zero", "dispersion"):
        link, odds = quantity_of(cast("GeneralizedFit", fit), which).link, which == "zero"
        name = (
            "Probability of an extra zero" if odds else f"Dispersion of {fit.design.response_name}"
        )
        return MeanScale(link, name, ratio="Odds ratio" if odds else "Ratio", is_plain=False)
    if (scale := mean_scale(fit)) is None:
        raise ValueError(
            f"which='mean' takes back a logarithm or a square root, and not "
            f"{fit.design.response_name}. Use which='linear' for the scale of that."
        )
    return scale


def interval_link(fit: Fitted, which: str) -> Link:
    """The link on whose scale a mean has its interval, which then stays in the family's range."""
    scale = require_mean_scale(fit, which)
    return scale.link if scale.is_plain else quantity_of(cast("GeneralizedFit", fit), which).link


@np.errstate(all="ignore")
def to_mean(
    fit: Fitted, which: str, predictors: Mapping[str, Floats], columns: Mapping[str, Floats]
) -> tuple[Floats, Floats]:
    """The mean response and its gradient in the coefficients, from each formula's predictor and X.

    All marginal means, slopes, contrasts and their plots reach the response's scale through this.
    """
    if (scale := require_mean_scale(fit, which)).is_plain:
        eta, gradients = predictors["mean"], np.zeros((len(columns["mean"]), len(fit.params)))
        gradients[:, : len(fit.names)] = scale.link.slope(eta)[:, None] * columns["mean"]
        return scale.link.mean(eta), gradients
    quantity = quantity_of(fit := cast("GeneralizedFit", fit), which)
    values, (slopes, shapes) = quantity.values(predictors).ravel(), quantity.slopes(predictors)
    fixed = {
        role: ((x @ fit.basis(role).fixed_map).T[:, None] * slopes[role]).reshape(-1, len(values))
        for role, x in columns.items()
    }
    gradient = gradient_of(fit, fixed, shapes.reshape(-1, len(values)))
    return values, in_coefficients(fit, gradient)


def _of_left_side(design: Design) -> MeanScale | None:
    """Reads ``log(y)``, ``sqrt(y)`` and their like, also with a number added to y or taken off."""
    expression = design.variables[design.response].expression
    if expression.column is not None:
        return MeanScale(IDENTITY, expression.name)
    call = ast.parse(expression.code, mode="eval").body
    while isinstance(call, ast.Call) and ast.unparse(call.func) == "I":
        call = call.args[0]
    if not isinstance(call, ast.Call) or not call.args or ast.unparse(call.func) in design.captured:
        return None
    function, inner = ast.unparse(call.func).removeprefix("np."), call.args[0]
    options = [_number(node) for node in (*call.args[1:], *(k.value for k in call.keywords))]
    if function not in (*_BASES, "sqrt") or None in options:
        return None
    shift = float(function == "log1p")
    while isinstance(inner, ast.BinOp) and (sign := _SIGNS.get(type(inner.op))):
        if (number := _number(inner.right)) is not None:
            inner, shift = inner.left, shift + sign * number
        elif sign > 0 and (number := _number(inner.left)) is not None:
            inner, shift = inner.right, shift + number
        else:
            break
    name = ast.unparse(inner)
    for alias in sorted(expression.columns, key=len, reverse=True):
        name = name.replace(alias, expression.columns[alias])
    size = math.log(next(iter(options), None) or _BASES.get(function, math.e))
    link = (_ROOT if function == "sqrt" else LINKS["log"]).stretched(size, shift)
    return MeanScale(link, name, link, None if shift or function == "sqrt" else "Ratio", size)


def _number(node: ast.expr) -> float | None:
    is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
    return float(ast.literal_eval(node)) if is_number else None
