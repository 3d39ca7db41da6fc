"""The shape of a model's random effects."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.jit import TILE, kernel
from mlmshrink.engine.optimiser.cone import cone_of
from mlmshrink.engine.related.relation import Relation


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
    relations, shared
        The known covariances between some factors' levels, and the factors of which a row may
        have several levels.

    Attributes
    ----------
    linked
        The factors of either kind, whose levels are no independent groups of rows.
    squares
        Where each factor's k × k × levels lie in a vector of all levels' k × k blocks.
    table
        For the kernels, a row for each column: its factor's first column and its last plus one,
        its levels, where its effects start, and where its row of those blocks starts.
    """

    def __init__(
        self, levels: Sequence[int], block_sizes: Sequence[Sequence[int]],
        relations: Mapping[int, Relation] | None = None, shared: Collection[int] = (),
    ) -> None:  # fmt: skip
        self.relations, self.shared = relations or {}, shared
        self.linked = sorted({*self.relations, *shared})
        self.levels, self.block_sizes = tuple(levels), tuple(map(tuple, block_sizes))
        self.widths, self.factors = tuple(map(sum, block_sizes)), range(len(self.levels))
        self.cone = cone = cone_of(tuple(chain(*block_sizes)))
        self.blocks, self.n_columns = cone.blocks, cone.n_columns
        self.n_parameters = cone.n_parameters
        self.columns: list[slice] = []
        self.effects: list[slice] = []
        self.squares: list[slice] = []
        table: list[tuple[int, ...]] = []
        self.n_effects = self.n_squares = 0
        for k, n in zip(self.widths, self.levels, strict=True):
            first, effect, square = len(table), self.n_effects, self.n_squares
            table += [(first, first + k, n, effect + c * n, square + c * k * n) for c in range(k)]
            self.n_effects, self.n_squares = effect + k * n, square + k * k * n
            self.columns.append(slice(first, first + k))
            self.effects.append(slice(effect, self.n_effects))
            self.squares.append(slice(square, self.n_squares))
        self.table: Ints = np.array(table, int).reshape(-1, 5)
        self.column_levels = self.table[:, 2].astype(float)

    @cached_property
    def traces(self) -> Floats:
        """The cone's coordinates of the diagonal matrix of each column's number of levels."""
        return self.cone.to_vector(np.diag(self.column_levels))

    @property
    def in_block(self) -> Flags:
        """The entries of Λ that need not be zero."""
        return self.cone.in_block

    def of_factor(self, vectors: NDArray[Any], factor: int) -> NDArray[Any]:
        """A view of one factor's part of the last axis, as columns × levels."""
        shape = (*vectors.shape[:-1], self.widths[factor], self.levels[factor])
        return vectors[..., self.effects[factor]].reshape(shape)

    def to_levels(self, vectors: Floats) -> Floats:
        """The effects of the levels, from a last axis in the coordinates of u."""
        return self._through("to_levels", vectors) if self.relations else vectors

    def from_levels(self, vectors: Floats) -> Floats:
        """Its transpose, which takes sums over the levels' rows to the coordinates of u."""
        return self._through("from_levels", vectors) if self.relations else vectors

    def _through(self, method: str, vectors: Floats) -> Floats:
        result = np.array(vectors, order="C")
        for f, relation in self.relations.items():
            part = self.of_factor(result, f)
            stacked = part.reshape(-1, self.levels[f])
            part[:] = getattr(relation, method)(stacked).reshape(part.shape)
        return result

    def level_variances(self, factor: int) -> Floats | float:
        """Those of a factor's levels, relative to its covariance."""
        return self.relations[factor].variances if factor in self.relations else 1.0

    def level_blocks(self, squares: Floats) -> list[Floats]:
        """Views of a batch of all levels' blocks, as batch × k × k × levels for each factor."""
        shapes = zip(self.squares, self.widths, self.levels, strict=True)
        return [squares[:, part].reshape(len(squares), k, k, n) for part, k, n in shapes]

    def corner(self, matrices: Floats, factor: int) -> Floats:
        """A view of one factor's diagonal block of K × K matrices."""
        columns = self.columns[factor]
        return matrices[..., columns, columns]

    def multiply(self, matrices: Floats, vectors: Floats, *, transpose: bool = False) -> Floats:
        """Each level's effects times its factor's block of a K × K matrix, or of its transpose.

        ``vectors`` is batch × q or batch × m × q. Either batch may be of one, for all members.
        """
        matrices = np.ascontiguousarray(matrices if matrices.ndim == 3 else matrices[None])
        stacked = np.ascontiguousarray(vectors if vectors.ndim == 3 else vectors[:, None])
        batch = len(matrices) if len(stacked) == 1 else len(stacked)
        result = np.empty((batch, *stacked.shape[1:]))
        _multiply(self.table, matrices, stacked, transpose, result)
        return result if vectors.ndim == 3 else result[:, 0]

    def mapped(self, left: Floats, vectors: Floats) -> Floats:
        """Batch × parameters × q: A'Dv for each of the cone's directions D, with A in ``left``."""
        result = np.zeros((len(vectors), self.n_parameters, self.n_effects))
        _map(self.table, self.cone.entries, left, vectors, result)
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
        for f, of_levels in enumerate(blocks):
            self.corner(sums, f)[:] = of_levels.sum(axis=3)
        return sums

    def moments(self, inverse: Floats, loadings: Floats, first: int) -> Floats:
        """Each block's Σ(I - Sᵢᵢ) and Σuᵢuᵢ' over its levels, as 2 × batch × K × K.

        ``inverse`` has the levels' blocks of (LL')⁻¹. The last row of ``loadings`` is u, and those
        from ``first`` up to it add their outer products to S.
        """
        result = np.zeros((2, len(inverse), self.n_columns, self.n_columns))
        _add_moments(self.table, self.cone.entries, inverse, loadings, first, result)
        return result


@kernel
def _multiply(table: Ints, matrices: Floats, vectors: Floats, transpose: bool, out: Floats) -> None:
    for member in range(len(out)):
        matrix, given = member % len(matrices), member % len(vectors)
        for vector in range(out.shape[1]):
            for i in range(len(table)):
                target = out[member, vector, table[i, 3] :]
                for start in range(0, table[i, 2], TILE):
                    tile = range(np.uint64(start), np.uint64(min(start + TILE, table[i, 2])))
                    for level in tile:
                        target[level] = 0.0
                    for j in range(table[i, 0], table[i, 1]):
                        weight = matrices[matrix, j, i] if transpose else matrices[matrix, i, j]
                        source = vectors[given, vector, table[j, 3] :]
                        for level in tile:
                            target[level] += weight * source[level]


@kernel
def _map(table: Ints, entries: Ints, left: Floats, vectors: Floats, out: Floats) -> None:
    for member in range(len(out)):
        for entry in range(len(entries)):
            i, j = entries[entry, 0], entries[entry, 1]
            of_i, of_j = vectors[member, table[i, 3] :], vectors[member, table[j, 3] :]
            size = 0.5 if i == j else 0.5**0.5
            for column in range(table[i, 0], table[i, 1]):
                a, b = size * left[member, i, column], size * left[member, j, column]
                target = out[member, entry, table[column, 3] :]
                for level in range(table[i, 2]):
                    target[level] = a * of_j[level] + b * of_i[level]


@kernel
def _add_moments(
    table: Ints, entries: Ints, inverse: Floats, loadings: Floats, first: int, out: Floats
) -> None:
    for member in range(len(inverse)):
        for entry in range(len(entries)):
            i, j = entries[entry, 0], entries[entry, 1]
            levels, unexplained, product = table[i, 2], 0.0, 0.0
            blocks = inverse[member, table[i, 4] + (j - table[i, 0]) * levels :]
            for level in range(levels):
                unexplained += blocks[level]
            for row in range(first, loadings.shape[1]):
                of_i = loadings[member, row, table[i, 3] :]
                of_j = loadings[member, row, table[j, 3] :]
                unexplained, product = unexplained + product, 0.0
                for level in range(levels):
                    product += of_i[level] * of_j[level]
            out[0, member, i, j] = out[0, member, j, i] = levels * (i == j) - unexplained
            out[1, member, i, j] = out[1, member, j, i] = product
