"""Working columns that span the same space as the user's and can be squared without loss.

Cross-products square a matrix's condition number. Centring is enough for most columns and
costs next to nothing. The rest (polynomials in calendar years, aliased columns, a response
that is almost fitted) are orthonormalised by a QR decomposition of the rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.dense import inverse_cholesky, stacked_root

# Squaring loses four digits at most when no column is explained beyond this by the earlier ones.
_MAX_INFLATION = 1e4
# What is left of a column after the earlier ones counts as nothing below these shares of its
# spread. The first is R's tolerance; a response is fitted down to rounding error.
_ALIASED, _FITTED = 1e-7, 1e-12
_ROUNDING = 8 * np.finfo(float).eps


@dataclass(frozen=True)
class Basis:
    """The working columns ``(columns - shift) @ rotation``.

    Attributes
    ----------
    constant
        The columns that add up to one, such as an intercept. Without any, nothing is shifted.
    rotation
        Triangular, with a row for each of the user's columns and a column for each kept one.
    kept
        The columns that are not combinations of earlier ones.
    null_space
        For each dropped column, a combination of the user's columns that is zero in every row.
    """

    constant: Flags
    shift: Floats
    rotation: Floats | None
    kept: Ints
    null_space: Floats

    @classmethod
    def centring(cls, sample: Floats, constant: Flags) -> "Basis":
        """The basis that centres on a sample of the rows, given as columns × rows."""
        shift = sample.sum(axis=1) * (~constant * (constant.any() / sample.shape[1]))
        return cls(constant, shift, None, np.arange(len(shift)), np.zeros((len(shift), 0)))

    def apply(self, columns: Floats) -> None:
        """Overwrite the first columns of a columns × rows array with the working ones."""
        columns -= self.shift[:, None]
        if self.rotation is not None:
            columns[: len(self.kept)] = self.rotation.T @ columns

    @property
    def matrix(self) -> Floats:
        """The map from the user's kept columns to the working ones, and so of coefficients back."""
        return (self._centring if self.rotation is None else self._centring @ self.rotation)[
            self.kept
        ]

    @property
    def _centring(self) -> Floats:
        return np.eye(len(self.shift)) - self.constant[:, None] * self.shift

    def orthonormalised(self, chunks: Iterable[Floats], *, response: bool) -> "Basis":
        """Orthonormalise the centred chunks of rows, dropping columns that add nothing.

        With ``response``, the last column keeps its units and becomes a least-squares residual.
        """
        size = len(self.shift)
        full = stacked_root(chain([np.zeros((size, size))], chunks))
        tolerance = np.full(size, _ALIASED)
        tolerance[-1] = _FITTED if response else _ALIASED
        ones = np.linalg.norm(full @ self.constant)
        noise = tolerance * np.linalg.norm(full, axis=0) + _ROUNDING * ones * np.abs(self.shift)

        kept, triangle = np.arange(size), full
        while (empty := np.flatnonzero(np.abs(triangle.diagonal()) <= noise[kept])).size:
            kept = np.delete(kept, empty[0])
            triangle = linalg.qr_delete(np.eye(size), triangle, empty[0], which="col")[1]

        rotation = np.zeros((size, len(kept)))
        rotation[kept] = np.linalg.inv(triangle[: len(kept)])
        # Rounding must not leave a relation with traces of columns that have no part in it.
        relations = np.delete(np.eye(size) - rotation @ (full @ rotation).T @ full, kept, axis=1)
        parts = np.abs(relations[kept]) * np.linalg.norm(full, axis=0)[kept, None]
        relations[kept] *= parts > np.delete(noise, kept)
        null_space = self._centring @ relations
        null_space *= np.abs(null_space) > _ALIASED * np.abs(self._centring) @ np.abs(relations)
        if response and size - 1 in kept:
            rotation[:, -1] /= rotation[-1, -1]
        return replace(self, rotation=rotation, kept=kept, null_space=null_space)


def well_conditioned(gram: Floats) -> bool:
    """Whether a cross-product matrix has kept enough digits of its columns."""
    inflation = inverse_cholesky(gram[None])[0].diagonal() ** 2 * gram.diagonal()
    return bool(inflation.max() < _MAX_INFLATION)
