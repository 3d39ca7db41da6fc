"""The core's factor as dense panels, and the LAPACK calls that factorise, solve and invert it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints, concatenated_ranges, offsets
from mlmshrink.engine import threads
from mlmshrink.engine.jit import fortran, kernel
from mlmshrink.engine.sparse.graph import require_factor_memory
from mlmshrink.engine.sparse.ordering import Elimination

# Wider supernodes are cut, which stores half of a dense block and gives threads tasks to share.
_PANEL_WIDTH = 128
# In floating-point operations: an update worth sharing, and the most between looks for Ctrl-C.
_SHARED_WORK, _WORK_PER_CALL = 2e8, 2e9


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


@dataclass(frozen=True)
class Supernodes:
    """A pattern of panels. Values on it are arrays of batch × ``size``."""

    panels: Panels

    @classmethod
    def lay_out(cls, elimination: Elimination, sizes: Ints) -> tuple["Supernodes", Ints]:
        """The panels for nodes with ``sizes`` columns each, and each node's first column."""
        order = np.argsort(elimination.supernode, kind="stable")
        bounds, supernode = offsets(sizes[order]), elimination.supernode[order]
        first_column = np.empty(len(sizes), int)
        first_column[order] = bounds[:-1]
        count, columns = len(elimination.below_start) - 1, bounds[-1]
        extent = bounds[np.searchsorted(supernode, np.arange(count + 1))]

        piece = extent[supernode] + (bounds[:-1] - extent[supernode]) // _PANEL_WIDTH
        leads = np.flatnonzero(np.diff(piece, prepend=-1))
        column_start, whole = np.append(bounds[leads], columns), supernode[leads]

        below, reach = elimination.below, np.diff(elimination.below_start)
        keys = np.repeat(np.arange(count), reach) * columns + first_column[below]
        keys = np.r_[
            concatenated_ranges(keys, sizes[below]),
            np.repeat(np.arange(count), np.diff(extent)) * columns + np.arange(columns),
        ]
        keys.sort()
        low = np.searchsorted(keys, whole * columns + column_start[:-1])
        heights = np.searchsorted(keys, (whole + 1) * columns) - low
        widths = np.diff(column_start)
        require_factor_memory(float(widths @ heights))
        rows = (keys[concatenated_ranges(low, heights)] % columns).astype(np.uint32)
        owner = np.repeat(np.arange(len(widths)), widths)
        panels = Panels(column_start, offsets(heights), offsets(widths * heights), rows, owner)
        return cls(panels), first_column

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return int(self.panels.value_start[-1])

    @property
    def n_columns(self) -> int:
        """The order of the matrix."""
        return len(self.panels.owner)

    @cached_property
    def diagonal(self) -> Ints:
        """Where the diagonal is stored."""
        columns = np.arange(self.n_columns)
        return self.place(columns, columns)

    @cached_property
    def work(self) -> Floats:
        """The floating-point operations of each panel's part in a factorisation."""
        return np.diff(self.panels.column_start) * self._heights.astype(float) ** 2

    @cached_property
    def _heights(self) -> Ints:
        return np.diff(self.panels.row_start)

    @cached_property
    def _scratch_sizes(self) -> tuple[int, int]:
        tallest = int(self._heights.max())
        return tallest, tallest * int(np.diff(self.panels.column_start).max())

    @cached_property
    def _stages(self) -> list[tuple[int, int]]:
        """Runs of panels that make one call each. A panel worth sharing stands alone."""
        shared = np.flatnonzero(self.work > _SHARED_WORK)
        long = np.flatnonzero(np.diff(np.cumsum(self.work) // _WORK_PER_CALL))
        return list(pairwise(sorted({0, *shared, *(shared + 1), *long, len(self.work)})))

    def place(self, rows: Ints, columns: Ints) -> Ints:
        """Where entries are stored. One above the diagonal stands for its mirror image."""
        column_start, row_start, value_start, all_rows, owner = self.panels
        rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
        panel = owner[columns]
        keys = np.repeat(np.arange(len(self._heights)) * len(owner), self._heights) + all_rows
        depth = np.searchsorted(keys, panel * len(owner) + rows) - row_start[panel]
        return value_start[panel] + (columns - column_start[panel]) * self._heights[panel] + depth

    def _scratch(self) -> tuple[Ints, Floats]:
        tallest, largest = self._scratch_sizes
        return np.empty(tallest, np.uint32), np.empty(largest)

    def _schedule(self, reverse: bool = False) -> Iterator[tuple[int, int, int]]:
        """Ranges of half-steps, two for a panel, and the number of tasks that share each.

        The even half-step works on the diagonal block and the odd one on the later panels.
        """
        for first, last in self._stages[:: -1 if reverse else 1]:
            if self.work[first] > _SHARED_WORK and threads.workers() > 1:
                middle, tasks = 2 * first + 1, 2 * threads.workers()
                halves = [(middle - 1, middle, 1), (middle, middle + 1, tasks)]
                yield from halves[:: -1 if reverse else 1]
            else:
                yield 2 * first, 2 * last, 1

    def factorise(self, values: Floats) -> None:
        """Overwrite the lower triangle with its Cholesky factor, or with NaN if there is none."""

        def run(first: int, last: int, tasks: int, task: int) -> None:
            status = np.zeros(1, np.int32)
            _factorise(self.panels, values, first, last, task, tasks, *self._scratch(), status)

        for first, last, tasks in self._schedule():
            threads.run_tasks(partial(run, first, last, tasks), tasks)

    def solve(self, factor: Floats, vectors: Floats, *, transpose: bool) -> None:
        """Apply ``L⁻¹``, or its transpose, to batch × m × columns in place."""
        work = np.empty(self._scratch_sizes[0] * vectors.shape[1])
        _solve(self.panels, factor, vectors, transpose, work)

    def invert(self, factor: Floats) -> Floats:
        """The inverse's entries on the factor's pattern, by Takahashi's recursion."""
        inverse = np.empty_like(factor)
        most = 2 * threads.workers() if self.work.max() > _SHARED_WORK else 1
        sums = np.empty((most, len(factor), self._scratch_sizes[1]))

        def run(first: int, last: int, tasks: int, task: int) -> None:
            status = np.zeros(1, np.int32)
            _invert(
                self.panels, factor, inverse, first, last, task, tasks,
                *self._scratch(), sums[task], status,
            )  # fmt: skip

        for first, last, tasks in self._schedule(reverse=True):
            threads.run_tasks(partial(run, first, last, tasks), tasks)
            used = np.diff(self.panels.value_start[first // 2 : first // 2 + 2])[0] * (tasks > 1)
            for part in sums[1:tasks]:
                sums[0, :, :used] += part[:, :used]
        return inverse


@kernel
def _locate(panels: Panels, first: int, end: int, depths: Ints) -> tuple[int, int, int]:
    """Find ``rows[first:end]`` in the panel that owns the first of them.

    Returns how many of them are that panel's columns, its height and its first value.
    """
    column_start, row_start, value_start, rows, owner = panels
    target = owner[rows[first]]
    place, run = row_start[target] + rows[first] - column_start[target], 0
    for i in range(end - first):
        while rows[place] != rows[first + i]:
            place += 1
        depths[i] = place - row_start[target]
        run += rows[place] < column_start[target + 1]
    return run, row_start[target + 1] - row_start[target], value_start[target]


@kernel
def _factorise(
    panels: Panels,
    batch: Floats,
    first: int,
    last: int,
    task: int,
    tasks: int,
    depths: Ints,
    work: Floats,
    status: Ints,
) -> None:
    column_start, row_start, value_start, _, _ = panels
    for member in range(len(batch)):
        values = batch[member]
        for step in range(first, last):
            s = step // 2
            width, height = column_start[s + 1] - column_start[s], row_start[s + 1] - row_start[s]
            panel = values[value_start[s] :]
            if step % 2 == 0:
                fortran("dpotrf", ("L", width, panel, height, status))
                if status[0] != 0:
                    panel[0] = np.nan
                fortran("dtrsm", ("R", "L", "T", "N", height - width, width, 1.0, panel, height, panel[width:], height))  # fmt: skip
                continue
            top, turn = width, 0
            while top < height:
                run, stride, origin = _locate(panels, row_start[s] + top, row_start[s + 1], depths)
                tall, lower = height - top, panel[top:]
                if turn % tasks == task:
                    # Rows that lie together in the target, as in a dense block, need no scatter.
                    direct = depths[tall - 1] - depths[0] == tall - 1
                    out = values[origin + depths[0] * (stride + 1) :] if direct else work
                    fortran("dgemm", ("N", "T", tall, run, width, -1.0, lower, height, lower, height, 1.0 if direct else 0.0, out, stride if direct else tall))  # fmt: skip
                    for j in range(0 if direct else run):
                        column, update = values[origin + depths[j] * stride :], work[j * tall :]
                        for i in range(tall):
                            column[depths[i]] += update[i]
                top, turn = top + run, turn + 1


@kernel
def _solve(panels: Panels, factor: Floats, vectors: Floats, transpose: bool, work: Floats) -> None:
    column_start, row_start, value_start, rows, owner = panels
    count, m, n = len(column_start) - 1, vectors.shape[1], len(owner)
    for member in range(len(factor)):
        x = vectors[member]
        for step in range(count):
            s = count - 1 - step if transpose else step
            width, height = column_start[s + 1] - column_start[s], row_start[s + 1] - row_start[s]
            panel, own = factor[member, value_start[s] :], x[0, column_start[s] :]
            tall, below = height - width, rows[row_start[s] + width :]
            if transpose:
                for j in range(m):
                    for i in range(tall):
                        work[j * height + i] = x[j, below[i]]
                fortran("dgemm", ("T", "N", width, m, tall, -1.0, panel[width:], height, work, height, 1.0, own, n))  # fmt: skip
                fortran("dtrsm", ("L", "L", "T", "N", width, m, 1.0, panel, height, own, n))
            else:
                fortran("dtrsm", ("L", "L", "N", "N", width, m, 1.0, panel, height, own, n))
                fortran("dgemm", ("N", "N", tall, m, width, 1.0, panel[width:], height, own, n, 0.0, work, height))  # fmt: skip
                for j in range(m):
                    for i in range(tall):
                        x[j, below[i]] -= work[j * height + i]


@kernel
def _invert(
    panels: Panels,
    factor: Floats,
    inverse: Floats,
    first: int,
    last: int,
    task: int,
    tasks: int,
    depths: Ints,
    work: Floats,
    sums: Floats,
    status: Ints,
) -> None:
    """With a panel [D; B] and S known below it: S₂₁ = -S₂₂BD⁻¹ and S₁₁ = D⁻ᵀ(I + B'S₂₂B)D⁻¹."""
    column_start, row_start, value_start, _, _ = panels
    for member in range(len(factor)):
        known, total = inverse[member], sums[member]
        for step in range(last - 1, first - 1, -1):
            s = step // 2
            width, height = column_start[s + 1] - column_start[s], row_start[s + 1] - row_start[s]
            panel = factor[member, value_start[s] :]
            if step % 2 == 0:
                # The top of `total` becomes -D⁻ᵀ(I + B'S₂₂B), above S₂₂B.
                for j in range(width):
                    total[j * (height + 1)] = -1.0
                fortran("dgemm", ("T", "N", width, width, height - width, -1.0, panel[width:], height, total[width:], height, 1.0, total, height))  # fmt: skip
                fortran("dtrsm", ("L", "L", "T", "N", width, width, 1.0, panel, height, total, height))  # fmt: skip
                fortran("dtrsm", ("R", "L", "N", "N", height, width, -1.0, panel, height, total, height))  # fmt: skip
                out = known[value_start[s] :]
                for i in range(width * height):
                    out[i] = total[i]
                continue
            for i in range(width * height):
                total[i] = 0.0
            top, turn = width, 0
            while top < height:
                run, stride, origin = _locate(panels, row_start[s] + top, row_start[s + 1], depths)
                tall = height - top
                if turn % tasks == task:
                    direct = depths[tall - 1] - depths[0] == tall - 1
                    for j in range(0 if direct else run):
                        column, copy = known[origin + depths[j] * stride :], work[j * tall :]
                        for i in range(tall):
                            copy[i] = column[depths[i]]
                    block = known[origin + depths[0] * (stride + 1) :] if direct else work
                    lead = stride if direct else tall
                    fortran("dgemm", ("N", "N", tall, width, run, 1.0, block, lead, panel[top:], height, 1.0, total[top:], height))  # fmt: skip
                    fortran("dgemm", ("T", "N", run, width, tall - run, 1.0, block[run:], lead, panel[top + run :], height, 1.0, total[top:], height))  # fmt: skip
                top, turn = top + run, turn + 1
    status[0] = 0
