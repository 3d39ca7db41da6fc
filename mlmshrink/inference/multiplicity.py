"""Adjusting a family of t tests and their intervals for the number of them.

Tukey's and Dunnett's methods refer each test to the largest of the family's statistics. Its tail
is tabulated once for a known variance, and averaged over the estimate of that for each test.
SciPy integrates each value adaptively instead, in 10 ms.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy import interpolate, special, stats
from statsmodels.stats.multitest import multipletests

from mlmshrink.arrays import Floats, probe_generator

ADJUSTMENTS = ("tukey", "dunnett", "sidak", "holm", "bonferroni", "fdr", "none")

# The tables run to where a normal tail underflows.
_BOUNDS = np.linspace(0, 37, 741)
_LARGEST, _SHARES = np.linspace(-7, 8, 76), np.linspace(0, 1, 150)
_AT_A_TIME = 200
# Dunnett's tail is simulated at these bounds, from at most so many points and values.
_SIMULATED = np.r_[np.linspace(0, 5, 21), 5.5, 6, 7, 8, 10, 14, 22, 37]
_POINTS, _VALUES = 2**15, 2**20

# The logarithm of the chance that some normal statistic of a family exceeds z in size, plus z²/2.
Tail = Callable[[Floats], Floats]


def adjusted(
    adjust: str, t: Floats, df: Floats, spread: Floats, alpha: float
) -> tuple[Floats, Floats]:
    """The p-values and critical values of estimates with the covariance ``spread @ spread.T``.

    Holm's method and the false discovery rate have no intervals, so they get Bonferroni's.
    """
    count, p = len(t), 2 * special.stdtr(df, -np.abs(t))
    if adjust == "tukey":
        tail = range_tail((1 + (1 + 8 * count) ** 0.5) / 2)
    elif adjust == "dunnett":
        tail = correlated_tail(spread)
    else:
        each = -np.expm1(np.log1p(-alpha) / count) if adjust == "sidak" else alpha / count
        with np.errstate(divide="ignore"):
            p = multipletests(p, method="fdr_bh" if adjust == "fdr" else adjust)[1]
        return p, -special.stdtrit(df, each / 2)
    bounded = np.clip(largest_sf(tail, np.abs(t), df), p, np.minimum(count * p, 1))
    return bounded, largest_isf(tail, alpha, count, df)


@lru_cache(maxsize=8)
def range_tail(means: float) -> Tail:
    """For all differences of independent means, by trapezoids over the largest of these."""
    reach = 2**0.5 * _BOUNDS[:, None]
    z = _LARGEST + reach / 2
    below = special.ndtr(z)
    with np.errstate(divide="ignore"):
        some_further = -np.expm1((means - 1) * np.log1p(-special.ndtr(z - reach) / below))
    terms = np.exp((reach**2 / 2 - z**2) / 2) * below ** (means - 1) * some_further
    area = terms.sum(axis=1) * means * (_LARGEST[1] - _LARGEST[0]) / np.sqrt(2 * np.pi)
    return interpolate.CubicSpline(_BOUNDS, np.log(area))


def correlated_tail(spread: Floats) -> Tail:
    """For any correlations, to about three digits however small the chance.

    The chance of a union is the sum of its events' chances, times the mean of one over the number
    that occur given that a random one does (Owen, Maximov and Chertkov 2019). The points are
    quasi-random, and always the same.
    """
    unit = spread / np.linalg.norm(spread, axis=1, keepdims=True)
    axes, sizes, _ = np.linalg.svd(unit, full_matrices=False)
    unit, count = (axes * sizes)[:, sizes > 1e-8], len(unit)
    power = int(np.log2(np.clip(_VALUES / count, 1024, _POINTS)))
    points = stats.qmc.Sobol(unit.shape[1] + 2, scramble=False).random_base2(power)
    points = (points + probe_generator().random(points.shape[1])) % 1
    given, normal = unit[(points[:, 0] * count).astype(int)], special.ndtri(points[:, 2:])
    loads = unit @ given.T
    rest = unit @ normal.T - loads * (normal * given).sum(axis=1)
    shares = []
    for bound in _SIMULATED:
        beyond = -special.ndtri(points[:, 1] * special.ndtr(-bound))
        occurring = np.count_nonzero(np.abs(rest + loads * beyond) > bound, axis=0)
        shares.append((1 / np.maximum(occurring, 1)).mean())
    logs = interpolate.PchipInterpolator(_SIMULATED, np.log(shares))(_BOUNDS)
    logs = np.minimum(logs + np.log(2 * count) + special.log_ndtr(-_BOUNDS), 0)
    return interpolate.CubicSpline(_BOUNDS, logs + _BOUNDS**2 / 2)


def largest_sf(tail: Tail, t: Floats, df: Floats) -> Floats:
    """The chance that the largest statistic exceeds t, if they share an estimated sd."""
    runs = [slice(first, first + _AT_A_TIME) for first in range(0, len(t), _AT_A_TIME)]
    return np.concatenate([_averaged(tail, t[run, None], df[run, None]) for run in runs])


def _averaged(tail: Tail, t: Floats, df: Floats) -> Floats:
    """Trapezoids over the logarithm of the estimate, around the integrand's peak."""
    df = np.minimum(df, 1e7)
    half, width = df / 2, np.sqrt(2 * df)
    left, right = np.maximum(8 / width, 20 / df), np.minimum(9 / width, 3.5)
    log_s = np.log(df / (df + t**2)) / 2 - left + (left + right) * _SHARES
    s = np.exp(log_s)
    log_density = np.log(2) + half * (np.log(half) + 2 * log_s - s**2) - special.gammaln(half)
    log_tail = tail(np.minimum(t * s, _BOUNDS[-1])) - (t * s) ** 2 / 2
    return np.exp(log_density + log_tail).sum(axis=1) * (left + right)[:, 0] * _SHARES[1]


def largest_isf(tail: Tail, alpha: float, count: int, df: Floats) -> Floats:
    """The critical values, by the secant method between those of one test and Bonferroni's."""
    distinct, which = np.unique(df.round(6), return_inverse=True)
    old, new = (-special.stdtrit(distinct, alpha / (2 * n)) for n in (1, count))
    old_miss = np.log(largest_sf(tail, old, distinct) / alpha)
    while np.abs(new / old - 1).max() > 1e-7:
        miss = np.log(largest_sf(tail, new, distinct) / alpha)
        slope = np.where(miss == old_miss, np.inf, miss - old_miss)
        old, old_miss, new = new, miss, new * (old / new) ** (miss / slope)
    return new[which]
