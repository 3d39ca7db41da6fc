"""Unbounded coordinates for standard deviations and correlations, and their prior density."""

from collections.abc import Sequence

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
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
        both = self.log_priors(np.r_[positions + _DIFFERENCE, positions - _DIFFERENCE])
        return np.subtract(*both.reshape(2, *positions.shape)) / (2 * _DIFFERENCE)


class Correlations:
    """The inverse hyperbolic tangents of the partial correlations within each block.

    Under an LKJ prior those are independent (Lewandowski, Kurowicka and Joe 2009).
    """

    def __init__(self, in_block: Flags, etas: Floats) -> None:
        self._rows, self._columns = np.nonzero(np.tril(in_block, -1))
        later = np.triu(in_block, 1).sum(axis=1)
        self._powers = (2 * etas + later - 1)[self._columns]
        self._identity = np.eye(len(etas))

    def _parts(self, positions: Floats) -> tuple[Floats, Floats]:
        """The partial correlations, and what each row has left of its length before them."""
        partial = np.repeat(self._identity[None], len(positions), axis=0)
        left = np.ones_like(partial)
        partial[:, self._rows, self._columns] = np.tanh(positions)
        left[:, self._rows, self._columns + 1] = 1 / np.cosh(positions)
        return partial, np.cumprod(left, axis=2)

    def roots(self, positions: Floats) -> Floats:
        """The Cholesky factors of the correlation matrices."""
        return np.multiply(*self._parts(positions))

    def positions(self, covariances: Floats) -> Floats:
        """The inverse, from covariance matrices."""
        roots = np.linalg.cholesky(covariances)
        left = np.sqrt(np.cumsum(roots[:, :, ::-1] ** 2, axis=2)[:, :, ::-1])
        where = slice(None), self._rows, self._columns
        return np.arctanh(np.clip(roots[where] / left[where], -0.95, 0.95))

    def log_prior(self, positions: Floats) -> Floats:
        """The log density of the coordinates."""
        return -np.log(np.cosh(positions)) @ self._powers

    def gradient(self, positions: Floats, in_roots: Floats) -> Floats:
        """The gradient of the log prior plus that of a function of `roots`."""
        (partial, left), where = self._parts(positions), (slice(None), self._rows, self._columns)
        later = (in_roots * partial * left) @ transposed(np.triu(1 - self._identity))
        through_own = (in_roots * left)[where] / np.cosh(positions) ** 2
        return through_own - partial[where] * (later[where] + self._powers)
