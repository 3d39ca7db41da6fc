"""Unbounded coordinates for correlation matrices, and their LKJ prior."""

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed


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
        partial = np.repeat(self._identity[None].astype(positions.dtype), len(positions), axis=0)
        left = np.ones_like(partial)
        partial[:, self._rows, self._columns] = np.tanh(positions)
        left[:, self._rows, self._columns + 1] = 1 / np.cosh(positions)
        return partial, np.cumprod(left, axis=2)

    def roots(self, positions: Floats) -> Floats:
        """The Cholesky factors of the correlation matrices."""
        return np.multiply(*self._parts(positions))

    def positions(self, covariances: Floats, most: float = 0.95) -> Floats:
        """The inverse, from covariance matrices, with partial correlations of at ``most``."""
        roots = np.linalg.cholesky(covariances)
        left = np.sqrt(np.cumsum(roots[:, :, ::-1] ** 2, axis=2)[:, :, ::-1])
        where = slice(None), self._rows, self._columns
        return np.arctanh(np.clip(roots[where] / left[where], -most, most))

    def log_prior(self, positions: Floats) -> Floats:
        """The log density of the coordinates."""
        return -np.log(np.cosh(positions)) @ self._powers

    def gradient(self, positions: Floats, in_roots: Floats) -> Floats:
        """The gradient of the log prior plus that of a function of `roots`."""
        (partial, left), where = self._parts(positions), (slice(None), self._rows, self._columns)
        later = (in_roots * partial * left) @ transposed(np.triu(1 - self._identity))
        through_own = (in_roots * left)[where] / np.cosh(positions) ** 2
        return through_own - partial[where] * (later[where] + self._powers)
