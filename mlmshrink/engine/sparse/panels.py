"""The LAPACK calls that factorise, solve and invert a matrix stored as dense panels.

A matrix goes to LAPACK as a pair: the values from its first one on, and the distance between its
columns. Factorising and inverting take two half-steps for each panel, the even one on its own
columns and the odd one on the later panels that it reaches. Tasks share an odd half-step by
taking those panels in turn.
"""

import math
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import fortran, kernel, subroutine


class Panels(NamedTuple):
    """Panel ``s`` has the columns from ``column_start[s]``, stored one after the other.

    Its rows are its own columns and then, ascending, the later ones that they reach.
    ``owner`` gives the panel of each column.
    """

    column_start: Ints
    row_start: Ints
    value_start: Ints
    rows: Ints
    owner: Ints


# Half-steps from the first to the last, the number of tasks that share them, and this one's.
Task = tuple[int, int, int, int]


@subroutine
def _locate(panels: Panels, first: int, end: int, depths: Ints) -> tuple[int, int, int, bool]:
    """Find ``rows[first:end]`` in the panel that owns the first of them.

    Returns how many of them are that panel's columns, its height, its first value, and whether
    they lie together there, as in a dense block, and so need no scattering.
    """
    column_start, row_start, value_start, rows, owner = panels
    target = owner[rows[first]]
    place, run = row_start[target] + rows[first] - column_start[target], 0
    for i in range(end - first):
        while rows[place] != rows[first + i]:
            place += 1
        depths[i] = place - row_start[target]
        run += rows[place] < column_start[target + 1]
    together = depths[end - first - 1] - depths[0] == end - first - 1
    return run, row_start[target + 1] - row_start[target], value_start[target], together


@kernel(vectorised=False)
def factorise(
    panels: Panels, batch: Floats, task: Task, depths: Ints, work: Floats, log_determinant: Floats
) -> None:
    """Overwrite each member with its Cholesky factor, and add its log determinant or NaN."""
    column_start, row_start, value_start, _, _ = panels
    first, last, tasks, number = task
    for member in range(len(batch)):
        values = batch[member]
        for step in range(first, last):
            s = step // 2
            width, height = column_start[s + 1] - column_start[s], row_start[s + 1] - row_start[s]
            panel = values[value_start[s] :]
            if step % 2 == 0:
                diagonal, below = (panel, height), (panel[width:], height)
                if fortran("dpotrf", ("L", width, diagonal)) != 0:
                    panel[0] = np.nan
                for j in range(width):
                    log_determinant[member] += 2 * math.log(panel[j * (height + 1)])
                fortran("dtrsm", ("RLTN", height - width, width, 1.0, diagonal, below))
                continue
            top, turn = width, 0
            while top < height:
                found = _locate(panels, row_start[s] + top, row_start[s + 1], depths)
                run, stride, origin, together = found
                tall, below = height - top, (panel[top:], height)
                if turn % tasks == number:
                    out, keep = (work, tall), 0.0
                    if together:
                        out, keep = (values[origin + depths[0] * (stride + 1) :], stride), 1.0
                    fortran("dgemm", ("NT", tall, run, width, -1.0, below, below, keep, out))
                    for j in range(0 if together else run):
                        column, update = values[origin + depths[j] * stride :], work[j * tall :]
                        for i in range(tall):
                            column[depths[i]] += update[i]
                top, turn = top + run, turn + 1


@kernel(vectorised=False)
def solve(
    panels: Panels, factor: Floats, places: Ints, vectors: Floats, transpose: bool,
    x: Floats, work: Floats,
) -> None:  # fmt: skip
    """Apply each member's ``L⁻¹``, or its transpose, to some places of its m vectors."""
    column_start, row_start, value_start, rows, owner = panels
    count, m = len(column_start) - 1, vectors.shape[1]
    for member in range(len(factor)):
        for j in range(m):
            for i in range(len(places)):
                x[j, i] = vectors[member, j, places[i]]
        for step in range(count):
            s = count - 1 - step if transpose else step
            width, height = column_start[s + 1] - column_start[s], row_start[s + 1] - row_start[s]
            panel, tall = factor[member, value_start[s] :], height - width
            diagonal, below = (panel, height), (panel[width:], height)
            part, later = (x[0, column_start[s] :], len(owner)), rows[row_start[s] + width :]
            if transpose:
                for j in range(m):
                    for i in range(tall):
                        work[j * height + i] = x[j, later[i]]
                fortran("dgemm", ("TN", width, m, tall, -1.0, below, work, height, 1.0, part))
                fortran("dtrsm", ("LLTN", width, m, 1.0, diagonal, part))
            else:
                fortran("dtrsm", ("LLNN", width, m, 1.0, diagonal, part))
                fortran("dgemm", ("NN", tall, m, width, 1.0, below, part, 0.0, work, height))
                for j in range(m):
                    for i in range(tall):
                        x[j, later[i]] -= work[j * height + i]
        for j in range(m):
            for i in range(len(places)):
                vectors[member, j, places[i]] = x[j, i]


@kernel(vectorised=False)
def invert(
    panels: Panels, factor: Floats, inverse: Floats, task: Task,
    depths: Ints, work: Floats, sums: Floats,
) -> None:  # fmt: skip
    """Takahashi's recursion, from the last panel back.

    For a panel [D; B] with S known below it, S₂₁ = -S₂₂BD⁻¹ and S₁₁ = D⁻ᵀ(I + B'S₂₂B)D⁻¹.
    The odd half-step leaves its share of S₂₂B in ``sums``, where the even one expects all of it.
    """
    column_start, row_start, value_start, _, _ = panels
    first, last, tasks, number = task
    for member in range(len(factor)):
        known, total = inverse[member], sums[member]
        for step in range(last - 1, first - 1, -1):
            s = step // 2
            width, height = column_start[s + 1] - column_start[s], row_start[s + 1] - row_start[s]
            panel = factor[member, value_start[s] :]
            if step % 2 == 0:
                diagonal, below, tall = (panel, height), (panel[width:], height), height - width
                whole, product = (total, height), (total[width:], height)
                for j in range(width):
                    total[j * (height + 1)] = -1.0
                fortran("dgemm", ("TN", width, width, tall, -1.0, below, product, 1.0, whole))
                fortran("dtrsm", ("LLTN", width, width, 1.0, diagonal, whole))
                fortran("dtrsm", ("RLNN", height, width, -1.0, diagonal, whole))
                finished = known[value_start[s] :]
                for i in range(width * height):
                    finished[i] = total[i]
                continue
            for i in range(width * height):
                total[i] = 0.0
            top, turn = width, 0
            while top < height:
                found = _locate(panels, row_start[s] + top, row_start[s + 1], depths)
                run, stride, origin, together = found
                tall, out = height - top, (total[top:], height)
                if turn % tasks == number:
                    for j in range(0 if together else run):
                        column, copy = known[origin + depths[j] * stride :], work[j * tall :]
                        for i in range(tall):
                            copy[i] = column[depths[i]]
                    block = known[origin + depths[0] * (stride + 1) :] if together else work
                    lead = stride if together else tall
                    below = (panel[top:], height)
                    fortran("dgemm", ("NN", tall, width, run, 1.0, block, lead, below, 1.0, out))
                    mirror, rest = (block[run:], lead), (panel[top + run :], height)
                    fortran("dgemm", ("TN", run, width, tall - run, 1.0, mirror, rest, 1.0, out))
                top, turn = top + run, turn + 1
