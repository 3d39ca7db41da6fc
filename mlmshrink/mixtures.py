"""Intervals from a posterior that is a mixture of normal distributions."""

from typing import NamedTuple

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.confidence import require_alpha

# After a step of this many sds, Newton's method has about its square left to go.
_ARRIVED = 0.01
_MAX_ITERATIONS = 60


class NormalMixture(NamedTuple):
    """The posterior of the errors of some estimates.

    Attributes
    ----------
    weights
        Those of the components, which sum to one.
    means, variances
        Components × estimates: of the true value less its estimate.
    df
        The degrees of freedom of a scale that all components share, for each estimate or for all.
    """

    weights: Floats
    means: Floats
    variances: Floats
    df: Floats | float = np.inf

    @property
    def se(self) -> Floats:
        """The root of each estimate's mean squared error."""
        return np.sqrt(self.weights @ (self.variances + self.means**2))

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        """What to add to the estimates for the ends of their equal-tailed intervals."""
        require_alpha(alpha)
        z = -special.ndtri(alpha / 2)
        # Widened so, a normal distribution has the interval of Student's.
        sds = np.sqrt(self.variances) * (-special.stdtrit(self.df, alpha / 2) / z)
        if len(self.weights) == 1:
            return self.means[0] - z * sds[0], self.means[0] + z * sds[0]
        return self._lower(self.means, sds, z), -self._lower(-self.means, sds, z)

    @np.errstate(all="ignore")
    def _lower(self, means: Floats, sds: Floats, z: float) -> Floats:
        """Newton's method on the probit of the cdf, which is nearly a line, inside a bracket."""
        each = means - z * sds
        low, high, centre = each.min(axis=0), each.max(axis=0), self.weights @ means
        spread = np.sqrt(self.weights @ (sds**2 + (means - centre) ** 2))
        ends, going = np.clip(centre - z * spread, low, high), np.flatnonzero(low < high)
        for _ in range(_MAX_ITERATIONS):
            if not len(going):
                break
            unsettled = slice(None) if len(going) == len(ends) else going
            x, precisions = ends[unsettled], 1 / sds[:, unsettled]
            deviates = (x - means[:, unsettled]) * precisions
            probit = special.ndtri(self.weights @ special.ndtr(deviates))
            slope = self.weights @ (np.exp((probit**2 - deviates**2) / 2) * precisions)
            low[unsettled], high[unsettled] = np.where(
                probit < -z, [x, high[unsettled]], [low[unsettled], x]
            )
            newton = x - (probit + z) / slope
            inside = (low[unsettled] <= newton) & (newton <= high[unsettled])
            arrived = inside & (np.abs(probit + z) < _ARRIVED)
            ends[unsettled] = np.where(inside, newton, (low[unsettled] + high[unsettled]) / 2)
            going = going[~arrived]
        return ends
