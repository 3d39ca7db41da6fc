"""The studentized range for many values at once. SciPy's integrates each adaptively, in 10 ms."""

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats

_Z, _GRID = np.linspace(-7, 8, 76), np.linspace(0, 1, 150)
_AT_A_TIME = 100


def range_sf(q: Floats, means: float, df: Floats) -> Floats:
    """The chance that the range of some normals exceeds q times an estimate of their sd."""
    parts = [
        _range_sf(q[first : first + _AT_A_TIME, None], means, df[first : first + _AT_A_TIME, None])
        for first in range(0, len(q), _AT_A_TIME)
    ]
    return np.minimum(np.concatenate(parts), 1)


def _range_sf(q: Floats, means: float, df: Floats) -> Floats:
    """Trapezoids over the log of the estimate s and the largest normal z, around their peaks."""
    df = np.minimum(df, 1e7)
    width = np.sqrt(2 * df)
    left, right = np.maximum(8 / width, 20 / df), np.minimum(9 / width, 3.5)
    log_s = np.log(df / (df + q**2 / 2)) / 2 - left + (left + right) * _GRID
    half = df / 2
    log_density = (
        np.log(2) + half * (np.log(half) + 2 * log_s - np.exp(2 * log_s)) - special.gammaln(half)
    )

    reach = (q * np.exp(log_s))[..., None]
    z = _Z + reach / 2
    below = special.ndtr(z)
    with np.errstate(divide="ignore"):
        some_further = -np.expm1((means - 1) * np.log1p(-special.ndtr(z - reach) / below))
    inner = (np.exp(-(z**2) / 2) * below ** (means - 1) * some_further).sum(axis=2)
    inner *= means * (_Z[1] - _Z[0]) / np.sqrt(2 * np.pi)
    return (np.exp(log_density) * inner).sum(axis=1) * (left + right)[:, 0] * _GRID[1]


def range_isf(alpha: float, means: float, df: Floats) -> Floats:
    """The critical values, by the secant method between those of one and of all comparisons."""
    distinct, which = np.unique(df.round(6), return_inverse=True)
    old, new = (
        -np.sqrt(2) * special.stdtrit(distinct, alpha / n) for n in (2, means * (means - 1))
    )
    old_miss = np.log(range_sf(old, means, distinct) / alpha)
    while np.abs(new / old - 1).max() > 1e-7:
        miss = np.log(range_sf(new, means, distinct) / alpha)
        slope = np.where(miss == old_miss, np.inf, miss - old_miss)
        old, old_miss, new = new, miss, new * (old / new) ** (miss / slope)
    return new[which]
