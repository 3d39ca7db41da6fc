"""What the two models share in estimating how far the groups' true values spread.

The mixed-model engine can fit the normal model, but it climbs from a few starts, and can end
on the lower of two peaks. In one dimension the whole range can be scanned.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from mlmshrink.arrays import Floats

# SciPy has no distribution without spread, so a prior at this reliability stands in for one.
STAND_IN_RELIABILITY = 1e-8
# In reliabilities of the most precise group: a peak below the first counts as zero, and up to
# the second the likelihood is nearly a parabola, which cannot turn twice.
_NEGLIGIBLE, _PARABOLIC = 1e-6, 1e-2
# A group's term takes about two decades of spread to rise and fall.
_STEPS_PER_DECADE = 6
# Near zero the prior density of the groups' sd rises as this power. A posterior that keeps its
# estimate at the centre needs more than a mixed model's, whose intervals may lean to one side.
_PRIOR_POWER = 0.5
# The posterior is taken on a grid of this many points, out to where its log has fallen this far.
_POINTS, _FALL = 25, 12.0


def highest_peak(
    height: Callable[[float], float], slope: Callable[[float], float], noise: float, most: float
) -> float:
    """The spread, possibly zero, with the highest profile likelihood.

    Parameters
    ----------
    height, slope
        The profile log-likelihood at a spread, and its derivative in the spread's logarithm.
    noise
        The spread at which the most precise group has a reliability of one half.
    most
        A spread beyond which the likelihood only falls.
    """
    start, stop = _PARABOLIC * noise, 2 * max(most, noise)
    count = math.ceil(_STEPS_PER_DECADE * math.log10(stop / start)) + 1
    grid = np.log([_NEGLIGIBLE * noise, *np.geomspace(start, stop, count)])

    def slope_at(log_spread: float) -> float:
        return slope(math.exp(log_spread))

    rising = np.array([slope_at(point) > 0 for point in grid])
    peaks = [] if rising[0] else [0.0]
    for step in np.flatnonzero(rising[:-1] & ~rising[1:]):
        peaks.append(math.exp(optimize.brentq(slope_at, grid[step], grid[step + 1], xtol=1e-11)))
    return max(peaks, key=height)


def spread_posterior(
    restricted: Callable[[float], float], noise: float, total: float
) -> tuple[Floats, Floats]:
    """Spreads that stand for the posterior, and their weights.

    Parameters
    ----------
    restricted
        The log-likelihood at a spread, with the prior's mean integrated out.
    noise, total
        The variance of the most precise group's error, and that of one observation, in the units of
        the spread. The latter is the scale of the groups' sd's prior, about a half-Student-t(3).
    """
    low, high = math.log(_NEGLIGIBLE * noise), math.log(1e4 * total)
    while True:
        grid = np.linspace(low, high, _POINTS)
        heights = np.array([restricted(spread) for spread in np.exp(grid).tolist()])
        heights += (1 + _PRIOR_POWER) / 2 * grid
        heights -= (2 + _PRIOR_POWER / 2) * np.logaddexp(0, grid - math.log(3 * total))
        first, last = np.flatnonzero(heights > heights.max() - _FALL)[[0, -1]]
        if last - first > _POINTS // 2:
            return np.exp(grid[first : last + 1]), special.softmax(heights[first : last + 1])
        low, high = grid[max(first - 1, 0)], grid[min(last + 1, _POINTS - 1)]


def weight_between(weights: Floats) -> float:
    """Σw − Σw²/Σw, the spread's coefficient in the expected weighted sum of squares.

    It is summed over pairs, because the difference cancels when one weight dominates.
    """
    running = np.cumsum(weights)
    return float(2 * weights[1:] @ running[:-1] / running[-1])
