"""A lone random intercept whose rows weigh as its `Spectrum` has them, but less in a few levels.

That is a response with gaps, which is spared a decomposition of its own. With D the diagonal C of
all rows, C is D^½(I - W'W)D^½, where W has a row for each level that lost weight.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.related.spectrum import Spectrum
from mlmshrink.engine.solver import Solver

# Sums of the same weights in another order differ by less than this share.
SAME = 1e-11
# With more of the levels changed than this, a decomposition costs less than a search.
_FEW = 0.25


def lost_shares(spectrum: Spectrum, weights: Floats) -> Floats | None:
    """What each level lacks of its weight, if only a few lack any and none has more."""
    seen = spectrum.weights > 0
    lost = np.where(seen, 1 - weights / np.where(seen, spectrum.weights, 1), -weights)
    lost[np.abs(lost) <= SAME] = 0
    few = np.count_nonzero(lost) <= _FEW * seen.sum()
    return lost if few and ((lost >= 0) & (lost <= 1)).all() else None


class Downdated(Solver):
    """With LL' = I - WW', C⁻¹ has the root D^-½(I + W'L⁻ᵀ(I + L)⁻¹W)."""

    def __init__(
        self, layout: Layout, spectrum: Spectrum, unit: float, lost: Floats, lambdas: Floats
    ) -> None:
        self.layout, self._spectrum = layout, spectrum
        levels, values = np.flatnonzero(lost), spectrum.values
        # Those levels' rows of the eigenvectors, times the roots of their shares.
        rows = spectrum.root[levels] * np.sqrt(lost * spectrum.weights)[levels, None]
        rows /= np.sqrt(np.where(values > 0, values, 1))
        gains = lambdas**2 * unit * values
        self._sizes = (1 + gains) ** -0.5
        self._w, damped = rows * (np.sqrt(gains) * self._sizes), rows * self._sizes
        # This is I - WW' without a subtraction, since those rows are orthogonal.
        self._lower = damped @ transposed(damped) + np.diag(1 - lost[levels])
        for matrix in self._lower:
            if lapack.dpotrf(matrix.T, overwrite_a=True)[1]:
                matrix[:] = np.nan
        pivots = self._lower.diagonal(0, 1, 2)
        self.log_determinant = np.log1p(gains).sum(axis=(1, 2)) + 2 * np.log(pivots).sum(axis=1)
        self._inverse = _inverted(self._lower.copy())
        self._shifted = _inverted(self._lower + np.eye(len(levels)))

    def half_solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with the root's transpose times each, and return their products."""
        vectors *= self._sizes
        small = vectors @ transposed(self._w) @ transposed(self._inverse) @ self._shifted
        vectors += small @ self._w
        return row_products(vectors, vectors)

    def finish_solve(self, halves: Floats) -> Floats:
        """Multiply by the root."""
        halves += halves @ transposed(self._w) @ transposed(self._shifted) @ self._inverse @ self._w
        halves *= self._sizes
        return halves

    def draws(self, normal: Floats) -> Floats:
        """Those of the root."""
        return self.finish_solve(normal)

    def solved(self, vectors: Floats) -> Floats:
        """Overwrite vectors with C⁻¹ times each."""
        self.half_solve(vectors)
        return self.finish_solve(vectors)

    @cached_property
    def _added(self) -> Floats:
        """R, where C⁻¹ is D⁻¹ + R'R."""
        return np.asarray(self._inverse @ self._w * self._sizes)

    @cached_property
    def inverse_squares(self) -> Floats:
        """The diagonal of C⁻¹ in the coordinates of u."""
        return np.asarray(self._sizes[:, 0] ** 2 + (self._added**2).sum(axis=1))

    @cached_property
    def inverse_blocks(self) -> list[Floats]:
        """The variances of the real levels."""
        added = (self._spectrum.to_levels(self._added) ** 2).sum(axis=1)
        return self.layout.level_blocks(self._sizes[:, 0] ** 2 @ self._spectrum.squares.T + added)

    @property
    def inverse_between(self) -> dict[tuple[int, int], Floats]:
        """There are no edges."""
        return {}


def _inverted(lower: Floats) -> Floats:
    """Overwrite a stack of lower triangles with their inverses."""
    for matrix in lower:
        lapack.dtrtri(matrix.T, overwrite_c=True)
    return lower
