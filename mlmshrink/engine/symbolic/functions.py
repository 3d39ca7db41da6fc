"""Special functions as expressions. Each keeps its digits, and its derivatives', in both tails."""

import math
from collections.abc import Iterable
from functools import cache, reduce
from operator import mul
from typing import Any

import numpy as np
from scipy import special

from mlmshrink.engine.symbolic.expression import (
    Expression,
    Function,
    Term,
    exp,
    log,
    number,
    where,
)

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
# Stirling's series has thirteen digits once its argument is moved up by this much.
_SHIFT = 6
_STIRLING = special.bernoulli(14)[2::2] / (np.arange(2, 15, 2) * np.arange(1, 14, 2))


def polynomial(x: Expression, coefficients: Iterable[float]) -> Expression:
    """By Horner's rule, with the constant term first."""
    return reduce(lambda total, c: total * x + float(c), list(coefficients)[::-1], number(0))


def maximum(x: Expression, lowest: Term) -> Expression:
    """The larger of two values."""
    return where(x < lowest, lowest, x)


def _expit(x: Expression) -> Expression:
    """1 / (1 + exp(-x))."""
    small = exp(-abs(x))
    return where(x < 0, small, 1) * (1 / (1 + small))


def _softplus(x: Expression) -> Expression:
    """log(1 + exp(x))."""
    return (x + abs(x)) / 2 + log(1 + exp(-abs(x)))


expit: Function = Function(_expit, lambda x: expit(x) * expit(-x))
softplus = Function(_softplus, expit)


@Function
def log1p_ratio(x: Expression) -> Expression:
    """log(1 + x) / x, which is one at zero."""
    return where(abs(x) < 0.03, polynomial(-x, 1 / np.arange(1, 13)), log(1 + x) / x)


def log1p(x: Expression) -> Expression:
    """log(1 + x)."""
    return x * log1p_ratio(x)


def _one_less_exp(x: Expression) -> Expression:
    return where(x > -0.03, -x * polynomial(x, 1 / special.factorial(range(1, 9))), 1 - exp(x))


def _log1mexp(x: Expression) -> Expression:
    """log(1 - exp(x)), for a negative x."""
    return log(_one_less_exp(x))


_odds: Function = Function(lambda x: exp(x) / _one_less_exp(x), lambda x: _odds(x) * (1 + _odds(x)))
log1mexp = Function(_log1mexp, lambda x: -_odds(x))


@cache
def _mills_coefficients() -> list[float]:
    """With t = 2 / (2 + z), the logarithm of erfcx(z) / t is smooth in 2t - 1 for all z ≥ 0."""

    def smooth(s: Any) -> Any:
        return np.log(special.erfcx(4 / (s + 1) - 2) * 2 / (s + 1))

    chebyshev = np.polynomial.chebyshev
    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, 25)))


def _scaled_tail(x: Expression) -> Expression:
    """Φ(-|x|) exp(x² / 2)."""
    t = 2 / (2 + abs(x) / 2**0.5)
    return t / 2 * exp(polynomial(2 * t - 1, _mills_coefficients()))


def _log_ndtr(x: Expression) -> Expression:
    """The logarithm of the normal distribution function."""
    tail, exponent = _scaled_tail(x), -0.5 * (abs(x) * abs(x))
    return log(where(x < 0, tail, 1 - tail * exp(exponent))) + where(x < 0, exponent, 0)


def _normal_hazard(x: Expression) -> Expression:
    tail, bell = _scaled_tail(x), exp(-0.5 * (abs(x) * abs(x)))
    return where(x < 0, 1, bell) / where(x < 0, tail, 1 - tail * bell) / (2 * math.pi) ** 0.5


_hazard: Function = Function(_normal_hazard, lambda x: -_hazard(x) * (_hazard(x) + x))
log_ndtr = Function(_log_ndtr, _hazard)


def _stirling_rest(inverse: Expression) -> Expression:
    return inverse * polynomial(inverse * inverse, _STIRLING)


def _lgamma(x: Expression) -> Expression:
    """The logarithm of the gamma function."""
    moved, skipped = x + _SHIFT, reduce(mul, (x + j for j in range(_SHIFT)))
    rest = _stirling_rest(1 / moved) - log(skipped)
    return (moved - 0.5) * log(moved) - moved + HALF_LOG_TWO_PI + rest


def _digamma(x: Expression) -> Expression:
    inverse = 1 / (x + _SHIFT)
    rest = inverse * polynomial(inverse * inverse, _STIRLING * np.arange(1, 14, 2))
    return log(x + _SHIFT) - inverse * (0.5 + rest) - sum(1 / (x + j) for j in range(_SHIFT))


lgamma = Function(_lgamma, _digamma)


@Function
def log_rising(a: Expression, count: Expression) -> Expression:
    """The sum of log(1 + ja) over j < count, or log Γ(count + 1/a) - log Γ(1/a) + count log a.

    The second form cancels as a goes to zero, where a dispersed family meets its plain one.
    """
    skipped = sum(log(1 + j * a) - log(1 + (count + j) * a) for j in range(_SHIFT))
    b = a / (1 + _SHIFT * a)
    x = count * b
    series = (count + (count - 0.5) * x) * log1p_ratio(x) - count
    series += _stirling_rest(b / (1 + x)) - _stirling_rest(b)
    return skipped + count * log1p(_SHIFT * a) + series


def log_choose(trials: Expression, y: Expression) -> Expression:
    """The logarithm of the binomial coefficient."""
    return lgamma(trials + 1) - lgamma(y + 1) - lgamma(trials - y + 1)
