"""The cone of block-diagonal positive semidefinite matrices, and coordinates in it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, consecutive
from mlmshrink.engine.jit import subroutine

_ROOT_TWO = 2**0.5


class Cone:
    """The positive semidefinite matrices with diagonal blocks of some sizes, as vectors.

    Attributes
    ----------
    blocks, bounds
        Each block's columns, and where each starts followed by their total.
    entries
        The row and the column of each coordinate, which is on or below the diagonal.
    whole
        The bounds of one block that has all the coordinates.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.blocks = tuple(sizes), consecutive(sizes)
        self.bounds = np.array([0, *(block.stop for block in self.blocks)])
        pairs = [
            (i, j)
            for block in self.blocks
            for i in range(block.start, block.stop)
            for j in range(block.start, i + 1)
        ]
        self.entries: Ints = np.array(pairs, int).reshape(-1, 2)
        self.n_columns, self.n_parameters = sum(sizes), len(pairs)
        self.whole = np.unique([0, len(pairs)])

    @cached_property
    def directions(self) -> Floats:
        """An orthonormal basis of the symmetric matrices, one for each coordinate."""
        directions = np.zeros((self.n_parameters, self.n_columns, self.n_columns))
        for direction, (i, j) in zip(directions, self.entries, strict=True):
            direction[i, j] = direction[j, i] = 1 if i == j else 0.5**0.5
        return directions

    @cached_property
    def in_block(self) -> Flags:
        """The entries of a K × K matrix that need not be zero."""
        return np.asarray(self.directions.any(axis=0))

    def to_vector(self, matrices: Floats) -> Floats:
        """The coordinates of symmetric K × K matrices along ``directions``."""
        flat = matrices.reshape(*matrices.shape[:-2], self.n_columns**2)
        return flat @ self.directions.reshape(self.n_parameters, self.n_columns**2).T

    def to_matrix(self, vectors: Floats) -> Floats:
        """The symmetric K × K matrices that have these coordinates."""
        flat = vectors @ self.directions.reshape(self.n_parameters, self.n_columns**2)
        return flat.reshape(*vectors.shape[:-1], self.n_columns, self.n_columns)


cone_of = lru_cache(maxsize=32)(Cone)


@subroutine
def to_matrix(out: Floats, vector: Floats, entries: Ints) -> None:
    """`Cone.to_matrix` for kernels. The entries outside the blocks are left as they are."""
    for entry in range(len(entries)):
        i, j = entries[entry, 0], entries[entry, 1]
        out[i, j] = out[j, i] = vector[entry] if i == j else vector[entry] / _ROOT_TWO


@subroutine
def to_vector(out: Floats, matrix: Floats, entries: Ints) -> None:
    """`Cone.to_vector` for kernels."""
    for entry in range(len(entries)):
        i, j = entries[entry, 0], entries[entry, 1]
        out[entry] = matrix[i, j] if i == j else matrix[i, j] * _ROOT_TWO


@subroutine
def congruence_map(out: Floats, outer: Floats, entries: Ints) -> None:
    """Write the matrix that takes the coordinates of any S to those of ASA', for A in ``outer``."""
    for row in range(len(entries)):
        a, b = entries[row, 0], entries[row, 1]
        for column in range(len(entries)):
            i, j = entries[column, 0], entries[column, 1]
            size = (_ROOT_TWO if a == b else 1.0) * (_ROOT_TWO if i == j else 1.0)
            out[row, column] = (outer[a, i] * outer[b, j] + outer[a, j] * outer[b, i]) / size
