"""Kernels for the leaves. Levels run along the last axis, so each loop is a vector operation.

A member's values are the coupling as k × entries, then the core's panels, then the leaves' L⁻¹ as
k × k × levels. ``leaves`` is (where those start, k, levels).
"""

import math
from typing import NamedTuple

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import TILE, kernel, prefetch
from mlmshrink.engine.sparse.panels import Panels

Leaves = tuple[int, int, int]


class Coupling(NamedTuple):
    """The rows of the factor below the leaves: a k-vector for each pair of leaf and core column.

    Entries run by leaf and then by core column. ``by_column`` lists them by core column, from
    ``column_start``, and ``ends`` has the end of each listed entry's leaf, or in an incomplete
    factor the end of that leaf's entries in its cluster.
    """

    leaf: Ints
    column: Ints
    column_start: Ints
    by_column: Ints
    ends: Ints


@kernel
def eliminate(values: Floats, leaves: Leaves, leaf_of: Ints, log_determinant: Floats) -> None:
    """Overwrite each leaf's A with L⁻¹, where LL' = A + I, and multiply its coupling by that."""
    (start, k, levels), entries = leaves, len(leaf_of)
    for member in range(len(values)):
        a, total, running = values[member], 0.0, 1.0
        for first in range(start, start + levels, TILE):
            size = min(TILE, start + levels - first)
            # Gauss-Jordan by rows: the upper triangle is eliminated and the lower one records how.
            for i in range(k):
                pivot = a[first + (i * k + i) * levels :]
                for level in range(size):
                    pivot[level] = 1.0 / math.sqrt(pivot[level] + 1.0)
                for level in range(size):
                    # A logarithm costs as much as all else, so it takes many pivots at a time.
                    running *= pivot[level]
                    if running < 1e-150:
                        total, running = total + math.log(running), 1.0
                for j in range(k):
                    scaled = a[first + (i * k + j) * levels :]
                    for level in range(size * (j != i)):
                        scaled[level] *= pivot[level]
                for row in range(i + 1, k):
                    factor = a[first + (i * k + row) * levels :]
                    for j in range(k):
                        source = a[first + (i * k + j) * levels :]
                        target, keep = a[first + (row * k + j) * levels :], 1.0 * (j != i)
                        for level in range(size * (j <= i or j >= row)):
                            target[level] = keep * target[level] - factor[level] * source[level]
        log_determinant[member] = -2 * (total + math.log(running))
        for i in range(k - 1, -1, -1):
            target = a[i * entries :]
            for j in range(i, -1, -1):
                lower, source = a[start + (i * k + j) * levels :], a[j * entries :]
                keep = 1.0 * (j != i)
                for entry in range(entries):
                    target[entry] = keep * target[entry] + lower[leaf_of[entry]] * source[entry]


@kernel
def multiply(
    values: Floats, leaves: Leaves, vectors: Floats, offset: int, stride: int, transpose: bool
) -> None:
    """Multiply each leaf's part of batch × m vectors by its L⁻¹, or by its transpose, in place.

    The c-th of a leaf's k elements is at ``offset + c * stride`` plus its level.
    """
    start, k, levels = leaves
    for member in range(len(values)):
        for first in range(0, levels, TILE):
            size = min(TILE, levels - first)
            for vector in range(vectors.shape[1]):
                for step in range(k):
                    i = step if transpose else k - 1 - step
                    out = vectors[member, vector, offset + i * stride + first :]
                    scale = values[member, start + (i * k + i) * levels + first :]
                    for level in range(size):
                        out[level] *= scale[level]
                    for j in range(i + 1 if transpose else 0, k if transpose else i):
                        place = j * k + i if transpose else i * k + j
                        scale = values[member, start + place * levels + first :]
                        other = vectors[member, vector, offset + j * stride + first :]
                        for level in range(size):
                            out[level] += scale[level] * other[level]


@kernel(vectorised=False)
def couple(
    values: Floats, leaves: Leaves, leaf_of: Ints, effect_of: Ints,
    vectors: Floats, offset: int, transpose: bool,
) -> None:  # fmt: skip
    """Subtract from the core's part of some vectors the coupling times the leaves', or back."""
    (_, k, levels), entries = leaves, len(leaf_of)
    for member in range(len(values)):
        for vector in range(vectors.shape[1]):
            for c in range(k):
                whole, coupling = vectors[member, vector], values[member, c * entries :]
                of_leaves = whole[offset + c * levels :]
                if transpose:
                    for entry in range(entries):
                        of_leaves[leaf_of[entry]] -= coupling[entry] * whole[effect_of[entry]]
                else:
                    for entry in range(entries):
                        whole[effect_of[entry]] -= coupling[entry] * of_leaves[leaf_of[entry]]


@kernel(vectorised=False)
def add_forms(
    values: Floats, leaves: Leaves, leaf_of: Ints, gathered: Floats, share: float,
    blocks: Floats, offset: int,
) -> None:  # fmt: skip
    """Add B'SB to each leaf's block, where B is its coupling and ``gathered`` is SB in part."""
    (_, k, levels), entries = leaves, len(leaf_of)
    for member in range(len(values)):
        for i in range(k):
            for j in range(k):
                out = blocks[member, offset + (i * k + j) * levels :]
                b_i, b_j = values[member, i * entries :], values[member, j * entries :]
                s_i, s_j = gathered[member, i * entries :], gathered[member, j * entries :]
                for e in range(entries):
                    out[leaf_of[e]] += share * (b_i[e] * s_j[e] + b_j[e] * s_i[e])


@kernel
def sweep_core(
    coupling: Coupling, values: Floats, k: int, panels: Panels, core: Floats,
    first: int, last: int, gather: bool, whole: bool, dense: Floats,
) -> None:  # fmt: skip
    """Visit each pair of one leaf's entries, for the core's columns from ``first`` to ``last``.

    Without ``gather``, subtract the leaves' outer products from the core. With it the core holds
    S, and where the coupling would be, each entry gets its column of S, below the diagonal and
    half of the diagonal, times its leaf's entries; or with ``whole`` all of that column. Going by
    the core's columns keeps the one in use in cache.
    """
    _, column_of, column_start, by_column, ends = coupling
    panel_start, row_start, value_start, rows, owner = panels
    for member in range(len(core)):
        for column in range(first, last):
            s = owner[column]
            height = row_start[s + 1] - row_start[s]
            stored = core[member, value_start[s] + (column - panel_start[s]) * height :]
            panel_rows = rows[row_start[s] :]
            for i in range(height):
                dense[panel_rows[i]] = stored[i]
            dense[column] = dense[column] / 2 if gather else dense[column] + 1
            for c in range(k):
                coupled, gathered = values[member, c * len(ends) :], core[member, c * len(ends) :]
                for place in range(column_start[column], column_start[column + 1]):
                    entry, ahead = by_column[place], by_column[min(place + 8, len(ends) - 1)]
                    prefetch(column_of, ahead)
                    prefetch(coupled, ahead)
                    value, total = coupled[entry], 0.0
                    if gather:
                        prefetch(gathered, ahead)
                        for other in range(entry, ends[place]):
                            total += coupled[other] * dense[column_of[other]]
                        gathered[entry] += total
                        for other in range(entry, ends[place] if whole else entry):
                            gathered[other] += dense[column_of[other]] * value
                    else:
                        for other in range(entry, ends[place]):
                            dense[column_of[other]] -= coupled[other] * value
            for i in range(0 if gather else height):
                stored[i] = dense[panel_rows[i]]
