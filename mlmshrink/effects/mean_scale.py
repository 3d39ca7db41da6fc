"""From the linear predictor to the response: through the link, or the left side's transform."""

import ast
import math
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Design

_BASES = {"log": math.e, "log1p": math.e, "log2": 2.0, "log10": 10.0}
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
    """

    link: Link
    response: str
    of_left_side: Link = IDENTITY
    ratio: str | None = None
    log_base: float = 1.0


def mean_scale(fit: Fitted) -> MeanScale | None:
    """That of a fit, unless its left side is a transform that cannot be taken back."""
    link, name = fit.family.link, fit.design.response_name
    if link is IDENTITY:
        return _of_left_side(fit.design)
    ratio = next((text for known, text in _RATIOS.items() if LINKS[known] is link), None)
    return MeanScale(link, name, ratio=ratio)


def require_mean_scale(fit: Fitted) -> MeanScale:
    """The same, or an error."""
    if (scale := mean_scale(fit)) is None:
        raise ValueError(
            f"which='mean' takes back a logarithm or a square root, and not "
            f"{fit.design.response_name}. Use which='linear' for the scale of that."
        )
    return scale


@np.errstate(invalid="ignore", over="ignore")
def to_mean(fit: Fitted, eta: Floats) -> tuple[Floats, Floats]:
    """The mean response at a linear predictor, and its derivative in that.

    All marginal means, slopes, contrasts and their plots reach the response's scale through this.
    """
    link = require_mean_scale(fit).link
    return link.mean(eta), link.slope(eta)


def _of_left_side(design: Design) -> MeanScale | None:
    """Reads ``log(y)``, ``sqrt(y)`` and their like, also with a number added to y."""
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
    if isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Add):
        for rest, added in ((inner.left, inner.right), (inner.right, inner.left)):
            if (number := _number(added)) is not None:
                inner, shift = rest, shift + number
    name = ast.unparse(inner)
    for alias in sorted(expression.columns, key=len, reverse=True):
        name = name.replace(alias, expression.columns[alias])
    size = math.log(next(iter(options), None) or _BASES.get(function, math.e))
    link = _stretched(_ROOT if function == "sqrt" else LINKS["log"], size, shift)
    return MeanScale(link, name, link, None if shift or function == "sqrt" else "Ratio", size)


def _number(node: ast.expr) -> float | None:
    is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
    return float(ast.literal_eval(node)) if is_number else None


def _stretched(link: Link, size: float, shift: float) -> Link:
    return Link(
        lambda mean: link.of_mean(mean + shift) / size,
        lambda eta: link.mean(size * eta) - shift,
        lambda eta: size * link.slope(size * eta),
        np.nan,
    )
