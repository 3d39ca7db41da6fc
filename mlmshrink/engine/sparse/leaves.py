"""Kernels for the leaves. Levels run along the last axis, so each loop is a vector operation."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import kernel, prefetch
from mlmshrink.engine.sparse.panels import Panels

# Levels at a time, so that a pass stays in the second-level cache.
_TILE = 4096


class Coupling(NamedTuple):
    """The rows of the factor below the leaves: a k-vector for each pair of leaf and core column.

    Entries run by leaf and then by core column. ``by_column`` lists them by core column, from
    ``column_start``, and ``ends`` has the end of each listed entry's leaf.
    """

    leaf: Ints
    column: Ints
    column_start: Ints
    by_column: Ints
    ends: Ints


@kernel
def invert_cholesky(blocks: Floats) -> None:
    """Overwrite each level's A, in batch × k × k × levels, with L⁻¹, where LL' = A + I."""
    k, levels = blocks.shape[1], blocks.shape[3]
    for member in range(len(blocks)):
        a = blocks[member]
        for first in range(0, levels, _TILE):
            tile = range(np.uint64(first), np.uint64(min(first + _TILE, levels)))
            # Gauss-Jordan by rows: the upper triangle is eliminated and the lower one records how.
            for i in range(k):
                for level in tile:
                    a[i, i, level] = 1.0 / np.sqrt(a[i, i, level] + 1.0)
                for j in range(k):
                    if j != i:
                        for level in tile:
                            a[i, j, level] *= a[i, i, level]
                for row in range(i + 1, k):
                    for j in range(k):
                        if j <= i or j >= row:
                            keep = 0.0 if j == i else 1.0
                            for level in tile:
                                change = a[i, row, level] * a[i, j, level]
                                a[row, j, level] = keep * a[row, j, level] - change
                for j in range(i + 1, k):
                    for level in tile:
                        a[i, j, level] = 0.0


@kernel
def multiply_levels(lower: Floats, vectors: Floats, offset: int, transpose: bool) -> None:
    """Multiply each level's part of batch × m × q vectors by its own triangle, in place."""
    k, levels = lower.shape[1], lower.shape[3]
    for member in range(len(lower)):
        for first in range(0, levels, _TILE):
            size = min(_TILE, levels - first)
            for vector in range(vectors.shape[1]):
                for step in range(k):
                    i = step if transpose else k - 1 - step
                    out = vectors[member, vector, offset + i * levels + first :]
                    scale = lower[member, i, i, first:]
                    for level in range(size):
                        out[level] *= scale[level]
                    for j in range(i + 1 if transpose else 0, k if transpose else i):
                        row, column = (j, i) if transpose else (i, j)
                        scale = lower[member, row, column, first:]
                        other = vectors[member, vector, offset + j * levels + first :]
                        for level in range(size):
                            out[level] += scale[level] * other[level]


@kernel
def subtract_products(
    values: Floats, source: Floats, reads: tuple[Ints, int, int],
    target: Floats, writes: tuple[Ints, int, int],
) -> None:  # fmt: skip
    """Subtract a sparse product from each of batch × m target vectors.

    ``values`` is batch × k × entries. ``reads`` and ``writes`` are (index, offset, stride):
    part ``c`` of entry ``e`` uses the element ``offset + c * stride + index[e]``.
    """
    read_index, read_offset, read_stride = reads
    write_index, write_offset, write_stride = writes
    for member in range(len(values)):
        for vector in range(source.shape[1]):
            for c in range(values.shape[1]):
                x = source[member, vector, read_offset + c * read_stride :]
                out = target[member, vector, write_offset + c * write_stride :]
                for entry in range(len(read_index)):
                    out[write_index[entry]] -= values[member, c, entry] * x[read_index[entry]]


@kernel
def sweep_core(
    coupling: Coupling,
    values: Floats,
    panels: Panels,
    core: Floats,
    first: int,
    last: int,
    gathered: Floats,
    whole: bool,
    dense: Floats,
) -> None:
    """Visit each pair of one leaf's entries, for the core's columns from ``first`` to ``last``.

    With ``gathered`` empty, subtract the leaves' outer products from the core. Otherwise the
    core holds S: give each entry its column of S, below the diagonal and half of the diagonal,
    times its leaf's entries, or with ``whole`` all of that column. Going by the core's columns
    keeps the one in use in cache.
    """
    _, column_of, column_start, by_column, ends = coupling
    panel_start, row_start, value_start, rows, owner = panels
    gather = gathered.size > 0
    for member in range(len(core)):
        for column in range(first, last):
            s = owner[column]
            height = row_start[s + 1] - row_start[s]
            stored = core[member, value_start[s] + (column - panel_start[s]) * height :]
            panel_rows = rows[row_start[s] :]
            for i in range(height):
                dense[panel_rows[i]] = stored[i]
            if gather:
                dense[column] *= 0.5
            for place in range(column_start[column], column_start[column + 1]):
                entry, ahead = by_column[place], by_column[min(place + 8, len(by_column) - 1)]
                prefetch(column_of, ahead)
                for c in range(values.shape[1]):
                    prefetch(values[member, c], ahead)
                    if gather:
                        prefetch(gathered[member, c], ahead)
                    value, total = values[member, c, entry], 0.0
                    if gather:
                        for other in range(entry, ends[place]):
                            total += values[member, c, other] * dense[column_of[other]]
                        gathered[member, c, entry] += total
                        for other in range(entry, ends[place] if whole else entry):
                            gathered[member, c, other] += dense[column_of[other]] * value
                    else:
                        for other in range(entry, ends[place]):
                            dense[column_of[other]] -= values[member, c, other] * value
            for i in range(0 if gather else height):
                stored[i] = dense[panel_rows[i]]
