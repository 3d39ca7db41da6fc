"""The shape of a model's random effects."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlmshrink.arrays import Flags, Floats, consecutive, transposed


class Layout:
    """Where each grouping factor and each covariance parameter lives.

    All factors' columns, K in total, share one block-diagonal K × K matrix Λ. A block is a set
    of columns that may be correlated. A vector of all q random effects runs by factor, then by
    column, then by level, so that work on one factor is a few long vector operations.

    Parameters
    ----------
    levels
        The number of levels of each factor.
    block_sizes
        For each factor, the number of columns in each of its blocks.
    """

    def __init__(self, levels: Sequence[int], block_sizes: Sequence[Sequence[int]]) -> None:
        self.levels = tuple(levels)
        self.block_sizes = tuple(tuple(sizes) for sizes in block_sizes)
        self.widths = tuple(sum(sizes) for sizes in block_sizes)
        self.factors = range(len(self.levels))
        self.columns = consecutive(self.widths)
        self.effects = consecutive(k * n for k, n in zip(self.widths, levels, strict=True))
        self.blocks = consecutive(chain(*block_sizes))
        self.parameters = consecutive(sum(k * (k + 1) // 2 for k in sizes) for sizes in block_sizes)
        self.n_columns = sum(self.widths)
        self.n_effects = max((effects.stop for effects in self.effects), default=0)
        self.n_parameters = max((own.stop for own in self.parameters), default=0)
        self.bounds = np.array([0, *(block.stop for block in self.blocks)])
        self.column_levels = np.repeat(np.array(levels, dtype=float), self.widths)
        self.entries = [
            (i, j)
            for block in self.blocks
            for i in range(block.start, block.stop)
            for j in range(block.start, i + 1)
        ]
        # An orthonormal basis of the symmetric block-diagonal matrices, one for each parameter.
        self.directions = np.zeros((self.n_parameters, self.n_columns, self.n_columns))
        for direction, (i, j) in zip(self.directions, self.entries, strict=True):
            direction[i, j] = direction[j, i] = 1 if i == j else 0.5**0.5
        self.in_block: Flags = np.abs(self.directions).sum(axis=0) > 0
        block_of = np.searchsorted(self.bounds, [i for i, _ in self.entries], side="right")
        same_block = block_of[:, None] == block_of
        self.block_means = same_block / same_block.sum(axis=0)
        self._flat_directions = self.directions.reshape(self.n_parameters, self.n_columns**2)
        self.inverse_levels = 1 / self.column_levels[[i for i, _ in self.entries]]
        self.traces = self.to_vector(np.diag(self.column_levels))

    def of_factor(self, vectors: NDArray[Any], factor: int) -> NDArray[Any]:
        """A view of one factor's part of the last axis, as columns × levels."""
        shape = (*vectors.shape[:-1], self.widths[factor], self.levels[factor])
        return vectors[..., self.effects[factor]].reshape(shape)

    def corner(self, matrices: Floats, factor: int) -> Floats:
        """A view of one factor's diagonal block of K × K matrices."""
        columns = self.columns[factor]
        return matrices[..., columns, columns]

    def multiply(self, matrices: Floats, vectors: Floats) -> Floats:
        """Each level's effects times its factor's block, with leading axes broadcast."""
        leading = np.broadcast_shapes(matrices.shape[:-2], vectors.shape[:-1])
        result = np.empty((*leading, self.n_effects))
        for f in self.factors:
            self.of_factor(result, f)[:] = self.corner(matrices, f) @ self.of_factor(vectors, f)
        return result

    def outer_sums(self, left: Floats, right: Floats) -> Floats:
        """For a batch of two vectors of effects, the K × K sums over the levels of ab'."""
        sums = np.zeros((len(left), self.n_columns, self.n_columns))
        for f in self.factors:
            self.corner(sums, f)[:] = self.of_factor(left, f) @ transposed(self.of_factor(right, f))
        return sums

    def level_sums(self, blocks: Sequence[Floats], batch: int) -> Floats:
        """The K × K sums over the levels of each factor's batch × k × k × levels."""
        sums = np.zeros((batch, self.n_columns, self.n_columns))
        for f, own in enumerate(blocks):
            self.corner(sums, f)[:] = own.sum(axis=3)
        return sums

    def mapped(self, maps: Floats, vectors: Floats) -> Floats:
        """Batch × parameters × q: each parameter's K × K map applied to its factor's effects."""
        moved = np.zeros((len(vectors), self.n_parameters, self.n_effects))
        for f, own in enumerate(self.parameters):
            np.matmul(
                self.corner(maps[:, own], f),
                self.of_factor(vectors, f)[:, None],
                out=self.of_factor(moved[:, own], f),
            )
        return moved

    def to_vector(self, matrices: Floats) -> Floats:
        """The coordinates of symmetric K × K matrices along ``directions``."""
        flat = matrices.reshape(*matrices.shape[:-2], self.n_columns**2)
        return flat @ self._flat_directions.T

    def to_matrix(self, vectors: Floats) -> Floats:
        """The inverse of ``to_vector``."""
        shape = (*vectors.shape[:-1], self.n_columns, self.n_columns)
        return (vectors @ self._flat_directions).reshape(shape)
