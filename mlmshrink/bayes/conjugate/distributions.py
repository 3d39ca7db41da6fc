"""Beta and normal distributions, one for each group or one for all.

SciPy's frozen ones cannot be indexed, and find the sd from the variance, which can overflow.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from mlmshrink.arrays import Floats, Ints

# Inverting the incomplete beta function gets slower and less sure as both parameters grow.
# From here on, the Cornish-Fisher expansion is within a millionth of an sd of a 95% limit.
_NEARLY_NORMAL = 1e4
_BISECTIONS = 40


def _pick(parameter: Floats, which: Any) -> Floats:
    return parameter[which] if np.ndim(parameter) else parameter


def _invertible(parameter: Floats) -> Floats:
    """SciPy 1.17 has wrong beta quantiles if a parameter is exactly 1000, but not one bit above."""
    return np.where(parameter == 1000, np.nextafter(1000, 2000), parameter)[()]


@dataclass(frozen=True)
class Normal:
    """Normal distributions."""

    mean: Floats
    sd: Floats
    support = (-np.inf, np.inf)

    def __getitem__(self, which: Any) -> "Normal":
        return Normal(_pick(self.mean, which), _pick(self.sd, which))

    def frozen(self) -> Any:
        """As SciPy's, on its own copy of the parameters."""
        return stats.norm(self.mean.copy()[()], self.sd.copy()[()])

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        """The limits that leave ``alpha / 2`` on each side."""
        reach = -special.ndtri(alpha / 2) * self.sd
        return self.mean - reach, self.mean + reach


@dataclass(frozen=True)
class Beta:
    """Beta distributions."""

    a: Floats
    b: Floats
    support = (0.0, 1.0)

    def __getitem__(self, which: Any) -> "Beta":
        return Beta(_pick(self.a, which), _pick(self.b, which))

    @property
    def mean(self) -> Floats:
        """The means."""
        return self.a / (self.a + self.b)

    @property
    def sd(self) -> Floats:
        """The standard deviations."""
        total = self.a + self.b
        return np.sqrt(self.mean * (self.b / total)) / np.sqrt(total + 1)

    def frozen(self) -> Any:
        """As SciPy's, on its own copy of the parameters."""
        return stats.beta(_invertible(self.a), _invertible(self.b))

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        """The limits that leave ``alpha / 2`` on each side."""
        large = np.minimum(self.a, self.b) > _NEARLY_NORMAL
        lower, upper = np.empty((2, len(large)))
        z = special.ndtri(alpha / 2)
        lower[large], upper[large] = self[large]._expansion(z), self[large]._expansion(-z)
        # Quantiles are costly, and many groups have the same counts.
        pairs, back = np.unique(
            _invertible(self.a[~large]) + 1j * _invertible(self.b[~large]), return_inverse=True
        )
        lower[~large] = special.betaincinv(pairs.real, pairs.imag, alpha / 2)[back]
        upper[~large] = special.betainccinv(pairs.real, pairs.imag, alpha / 2)[back]
        return lower, upper

    def _expansion(self, z: float) -> Floats:
        """Cornish and Fisher's quantile at a normal deviate, to the second order."""
        total = self.a + self.b
        p, q = self.a / total, self.b / total
        skewness = 2 * (q - p) / ((total + 2) * self.sd)
        kurtosis = (1.5 * skewness**2 * (total + 2) - 6) / (total + 3)
        second = kurtosis * (z**3 - 3 * z) / 24 - skewness**2 * (2 * z**3 - 5 * z) / 36
        return p + self.sd * (z + skewness * (z**2 - 1) / 6 + second)


@dataclass(frozen=True)
class BetaMixture:
    """For each group, a mixture of beta distributions.

    Attributes
    ----------
    components
        With parameters as components × kinds of group.
    kinds
        Each group's kind. Groups with the same counts share one.
    """

    weights: Floats
    components: Beta
    kinds: Ints

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        """The limits that leave ``alpha / 2`` on each side, by bisection of their log-odds."""
        a, b = self.components.a[:, None], self.components.b[:, None]
        # The lower limit of one less a rate gives the rate's upper limit.
        a, b = np.hstack([a, b]), np.hstack([b, a])
        centre, step = np.zeros(a.shape[1:]), np.arcsinh(700) / 2
        for _ in range(_BISECTIONS):
            mass = np.tensordot(
                self.weights, special.betainc(a, b, special.expit(np.sinh(centre))), 1
            )
            centre, step = centre + np.where(mass < alpha / 2, step, -step), step / 2
        lower, upper = special.expit(np.sinh(centre) * [[1], [-1]])[:, self.kinds]
        return lower, upper
