"""Random effects as distances from their approximate conditional means, in standard deviations.

Let a level's rows have a log-likelihood of about h'b - b'Ab/2 in its effects b. With Q = Σ⁻¹ and
LL' = Q + A, its coordinates are w = L'b - L⁻¹h. They are b over its sd where the rows say little,
and b itself where they say much, so that neither case makes a funnel with Σ (Papaspiliopoulos,
Roberts and Sköld 2007). Arrays are batch × k × levels, or batch × k × k × levels.
"""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats


def _times(matrices: Floats, vectors: Floats, *, transpose: bool = False) -> Floats:
    if vectors.shape[1] == 1:
        return matrices[:, 0] * vectors
    return np.einsum("bjil,bjl->bil" if transpose else "bijl,bjl->bil", matrices, vectors)


def _product(left: Floats, right: Floats) -> Floats:
    return left * right if left.shape[1] == 1 else np.einsum("bijl,bjkl->bikl", left, right)


def _inverse_root(matrices: Floats) -> Floats:
    """L⁻¹, a row at a time for all levels, since LAPACK would take them one by one."""
    if matrices.shape[1] == 1:
        return 1 / np.sqrt(matrices)
    result = np.zeros(matrices.shape)
    for j in range(matrices.shape[1]):
        before = result[:, :j, :j]
        row = _times(before, matrices[:, :j, j])
        result[:, j, j] = pivot = 1 / np.sqrt(matrices[:, j, j] - (row * row).sum(axis=1))
        result[:, j, :j] = -pivot[:, None] * _times(before, row, transpose=True)
    return result


class Placed(NamedTuple):
    """Some effects b, with their L⁻¹ and L'b."""

    effects: Floats
    inverse_root: Floats
    whitened: Floats

    @property
    def log_jacobian(self) -> Floats:
        """That of the map from w to b."""
        return np.log(self.inverse_root.diagonal(0, 1, 2)).sum(axis=(1, 2))


class Standardised:
    """One factor's map, from its A and h, and the Λ of the approximation.

    A position v is w in the units of that Λ's standard effects u, whose precision is the solver's.
    """

    def __init__(self, information: Floats, linear: Floats, lambdas: Floats) -> None:
        self._information, self._linear = information, linear
        inverse, width = np.linalg.inv(lambdas), len(lambdas)
        precisions = (inverse.T @ inverse)[:, :, None] + information
        root = _inverse_root(precisions)
        self._units = _product(_product(root, precisions), lambdas[None, :, :, None])
        self._back = _product(inverse[None, :, :, None], root.swapaxes(1, 2))
        self._half = (np.tri(width) - np.eye(width) / 2)[:, :, None]

    def placed(self, precision: Floats, positions: Floats) -> Placed:
        """The effects at a batch of Q and of v."""
        root = _inverse_root(precision[..., None] + self._information)
        whitened = _times(root, self._linear) + _times(self._units, positions)
        return Placed(_times(root, whitened, transpose=True), root, whitened)

    def positions(self, precision: Floats, effects: Floats) -> Floats:
        """The inverse."""
        precisions = precision[..., None] + self._information
        standard = _times(_inverse_root(precisions), _times(precisions, effects) - self._linear)
        return _times(self._back, standard)

    def pulled_back(self, placed: Placed, gradient: Floats) -> tuple[Floats, Floats]:
        """From a gradient in b to that in v, and in Q with the log Jacobian (Murray 2016)."""
        root = placed.inverse_root
        pull, mean = _times(root, gradient), _times(root, self._linear)
        inner = (placed.whitened - mean)[:, :, None] * pull[:, None]
        inner += np.eye(len(self._half))[:, :, None]
        inner *= self._half
        inner += pull[:, :, None] * mean[:, None]
        in_precision = np.einsum("bial,bicl->bac", root, _product(inner, root))
        symmetric = (in_precision + in_precision.swapaxes(1, 2)) / -2
        return _times(self._units, pull, transpose=True), symmetric
