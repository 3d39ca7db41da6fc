"""Unbounded coordinates for standard deviations, and their prior density."""

from collections.abc import Sequence

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.bayes.priors import SdPrior

_DIFFERENCE = 1e-5


class Sds:
    """The logarithm of each standard deviation's excess, or a logit where its prior ends."""

    def __init__(self, priors: Sequence[SdPrior]) -> None:
        self._priors = priors
        self._lowest = np.array([prior.lowest for prior in priors])
        self._ranges = np.array([prior.highest - prior.lowest for prior in priors])

    def values(self, positions: Floats) -> tuple[Floats, Floats]:
        """The standard deviations and their derivatives."""
        excess = 1 / (np.exp(-positions) + 1 / self._ranges)
        return self._lowest + excess, excess * (1 - excess / self._ranges)

    def positions(self, sds: Floats) -> Floats:
        """The inverse, for values that are first moved inside the priors' ranges."""
        excess = np.minimum(np.maximum(sds - self._lowest, 0.1 * self._lowest), 0.9 * self._ranges)
        return -np.log(1 / excess - 1 / self._ranges)

    def log_priors(self, positions: Floats) -> Floats:
        """The log density of each coordinate."""
        sds, slopes = self.values(positions)
        each = [prior.log_density(sd) for prior, sd in zip(self._priors, sds.T, strict=True)]
        return np.transpose(each) + np.log(slopes)

    def prior_gradient(self, positions: Floats) -> Floats:
        """Its derivative, by differences, since SciPy's distributions have none."""
        both = self.log_priors(np.concatenate([positions + _DIFFERENCE, positions - _DIFFERENCE]))
        return np.subtract(*both.reshape(2, *positions.shape)) / (2 * _DIFFERENCE)
