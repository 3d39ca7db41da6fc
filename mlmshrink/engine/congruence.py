"""Multiplying each of many small blocks by the same two matrices."""

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import TILE, kernel

IN_ORDER: Ints = np.zeros((0, 0, 0), int)


def write_congruence(
    matrices: Floats, left: int, right: int, blocks: Floats, out: Floats, start: int,
    places: Ints = IN_ORDER,
) -> None:  # fmt: skip
    """Write A'BC for each block B, where A and C are diagonal blocks of a batch of matrices.

    Parameters
    ----------
    left, right
        The first columns of A and of C.
    blocks
        Rows × columns × blocks, with or without a batch axis.
    out, start, places
        Each member's results go into its row of ``out``: in order from ``start``, or to ``places``.
    """
    stacked = blocks if blocks.ndim == 4 else blocks[None]
    work = np.empty((stacked.shape[2] + 1, min(stacked.shape[3], TILE)))
    _write(matrices, left, right, np.ascontiguousarray(stacked), out, start, places, work)


def congruence(matrices: Floats, left: int, right: int, blocks: Floats) -> Floats:
    """The results of `write_congruence`, as batch × rows × columns × blocks."""
    shape = blocks.shape[-3:]
    out = np.empty((len(matrices), shape[0] * shape[1] * shape[2]))
    write_congruence(np.ascontiguousarray(matrices), left, right, blocks, out, 0)
    return out.reshape(len(out), *shape)


@kernel
def _write(
    matrices: Floats, left: int, right: int, blocks: Floats, out: Floats, start: int,
    places: Ints, work: Floats,
) -> None:  # fmt: skip
    _, rows, columns, count = blocks.shape
    for member in range(len(out)):
        given, target = blocks[member % len(blocks)], out[member]
        for first in range(0, count, TILE):
            size = min(TILE, count - first)
            for i in range(rows):
                for c in range(columns):
                    for a in range(rows):
                        weight, source = matrices[member, left + a, left + i], given[a, c, first:]
                        for e in range(size):
                            work[c, e] = weight * source[e] + (work[c, e] if a else 0.0)
                for j in range(columns):
                    place = start + (i * columns + j) * count + first
                    result = work[columns] if len(places) else target[place:]
                    for c in range(columns):
                        weight = matrices[member, right + c, right + j]
                        for e in range(size):
                            result[e] = weight * work[c, e] + (result[e] if c else 0.0)
                    for e in range(size if len(places) else 0):
                        target[np.uint64(places[i, j, first + e])] = result[e]
