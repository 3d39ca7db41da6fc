"""Working columns that span the same space as the user's and can be squared without loss.

Cross-products square a matrix's condition number. Centring is enough for most columns and
costs next to nothing. The rest (polynomials in calendar years, aliased columns, a response
that is almost fitted) are orthonormalised by a QR decomposition of the rows.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.dense import inverse_cholesky, stacked_root
from mlmshrink.engine.faults import PerfectFit, Unidentified

# Squaring loses four digits at most when no column is explained beyond this by the earlier ones.
_MAX_INFLATION = 1e4
# What is left of a column after the earlier ones counts as nothing below these shares of its
# spread. The first is R's tolerance; a response is fitted down to rounding error.
_ALIASED, _FITTED = 1e-7, 1e-12
_ROUNDING = 8 * np.finfo(float).eps


class Basis(NamedTuple):
    """The working columns of [Z X y]: the user's less ``shift``, and then rotated.

    A *part* is a block of Z's columns, or [X y]. Columns are combined only within a part.

    Attributes
    ----------
    constant
        The columns that add up to one within their part, such as an intercept. A part without
        any is not shifted.
    typical_response
        A value of y, about which its spread can be summed without loss.
    matrix
        The map from the user's columns to the working ones, and so of coefficients back. The rows
        and columns of aliased columns are to be ignored.
    kept
        The columns of [X y] that are not combinations of earlier ones.
    null_space
        For each other column of [X y], a combination of them that is zero in every row.
    rotations
        For each orthonormalised part, a triangular matrix with a column for each kept column.
    """

    constant: Flags
    shift: Floats
    typical_response: float
    matrix: Floats
    kept: Ints
    null_space: Floats
    rotations: tuple[tuple[slice, Floats], ...] = ()

    @classmethod
    def centring(cls, sample: Floats, constant: Flags, parts: Sequence[slice]) -> "Basis":
        """The basis that centres on a sample of the rows, given as columns × rows."""
        size, n_fixed = len(constant), parts[-1].stop - parts[-1].start
        # Whether the i-th column takes up the j-th's shift.
        absorbs = np.zeros((size, size), bool)
        for part in parts:
            absorbs[part, part] = constant[part, None]
        absorbs &= ~constant
        shift = sample.sum(axis=1) * (absorbs.any(axis=0) / sample.shape[1])
        matrix = np.eye(size) - absorbs * shift
        return cls(
            constant, shift, sample[-1, 0], matrix, np.arange(n_fixed), np.zeros((n_fixed, 0))
        )

    def apply(self, columns: Floats) -> None:
        """Overwrite columns × rows with the working ones. A part's kept columns come first."""
        columns -= self.shift[:, None]
        for part, rotation in self.rotations:
            columns[part][: rotation.shape[1]] = rotation.T @ columns[part]

    def orthonormalised(self, part: slice, chunks: Iterable[Floats]) -> "Basis":
        """Orthonormalise one part, given its centred columns in chunks of rows.

        Columns of X that add nothing are dropped, and y keeps its units and becomes a
        least-squares residual. Collinear columns of Z and a y that X fits are refused.
        """
        shift, centring = self.shift[part], self.matrix[part, part]
        size, is_fixed = len(shift), part.stop == len(self.shift)
        full = stacked_root(chain([np.zeros((size, size))], chunks))
        tolerance = np.full(size, _ALIASED)
        tolerance[-1] = _FITTED if is_fixed else _ALIASED
        ones = np.linalg.norm(full @ self.constant[part])
        noise = tolerance * np.linalg.norm(full, axis=0) + _ROUNDING * ones * np.abs(shift)

        kept, triangle = np.arange(size), full
        while (empty := np.flatnonzero(np.abs(triangle.diagonal()) <= noise[kept])).size:
            kept = np.delete(kept, empty[0])
            triangle = linalg.qr_delete(np.eye(size), triangle, empty[0], which="col")[1]
        if not is_fixed and len(kept) < size:
            raise Unidentified("collinear", [part.start + j for j in range(size) if j not in kept])
        if size - 1 not in kept:
            raise PerfectFit("fixed")

        rotation = np.zeros((size, len(kept)))
        rotation[kept] = np.linalg.inv(triangle[: len(kept)])
        basis = self._replace(
            matrix=self.matrix.copy(), rotations=(*self.rotations, (part, rotation))
        )
        if is_fixed:
            # Rounding must not leave a relation with traces of columns that have no part in it.
            relations = np.delete(np.eye(size) - rotation @ (full @ rotation).T @ full, kept, 1)
            terms = np.abs(relations[kept]) * np.linalg.norm(full, axis=0)[kept, None]
            relations[kept] *= terms > np.delete(noise, kept)
            null_space = centring @ relations
            null_space *= np.abs(null_space) > _ALIASED * np.abs(centring) @ np.abs(relations)
            basis = basis._replace(kept=kept, null_space=null_space)
            rotation[:, -1] /= rotation[-1, -1]
        basis.matrix[part, part][:, kept] = centring @ rotation
        return basis


def well_conditioned(gram: Floats) -> bool:
    """Whether a cross-product matrix has kept enough digits of its columns."""
    inflation = inverse_cholesky(gram[None])[0].diagonal() ** 2 * gram.diagonal()
    return bool(inflation.max() < _MAX_INFLATION)
