"""Laying the core's factor out as dense panels, and scheduling the work on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from mlmshrink.arrays import Floats, Ints, concatenated_ranges, offsets
from mlmshrink.engine import threads
from mlmshrink.engine.sparse import panels
from mlmshrink.engine.sparse.graph import require_factor_memory
from mlmshrink.engine.sparse.ordering import Elimination
from mlmshrink.engine.sparse.panels import Panels, Task

# Wider supernodes are cut, which stores half of a dense block and gives threads tasks to share.
_PANEL_WIDTH = 128
# In floating-point operations: an update worth sharing, and the most between looks for Ctrl-C.
_SHARED_WORK, _WORK_PER_CALL = 2e8, 2e9
_MOST_TASKS = 16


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

        # Cut between nodes, so that a level's block stays inside one panel.
        piece = extent[supernode] + (bounds[:-1] - extent[supernode]) // _PANEL_WIDTH
        leads = np.flatnonzero(np.diff(piece, prepend=-1))
        column_start, whole = np.append(bounds[leads], columns), supernode[leads]

        # Sort all supernodes' rows at once, under keys of supernode and row.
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
        starts = column_start, offsets(heights), offsets(widths * heights)
        return cls(Panels(*starts, rows, owner)), first_column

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

    def _schedule(self) -> Iterator[tuple[int, int, int]]:
        """Ranges of half-steps, and the number of tasks that share each."""
        for first, last in self._stages:
            if self.work[first] > _SHARED_WORK and threads.workers() > 1:
                yield 2 * first, 2 * first + 1, 1
                yield 2 * first + 1, 2 * last, min(2 * threads.workers(), _MOST_TASKS)
            else:
                yield 2 * first, 2 * last, 1

    def factorise(self, values: Floats) -> None:
        """Overwrite the lower triangle with its Cholesky factor, or with NaN if there is none."""

        def run(first: int, last: int, tasks: int, number: int) -> None:
            task = Task(first, last, number, tasks, *self._scratch())
            panels.factorise(self.panels, values, task, np.zeros(1, np.int32))

        for first, last, tasks in self._schedule():
            threads.run_tasks(partial(run, first, last, tasks), tasks)

    def solve(self, factor: Floats, vectors: Floats, *, transpose: bool) -> None:
        """Apply ``L⁻¹``, or its transpose, to batch × m × columns in place."""
        work = np.empty(self._scratch_sizes[0] * vectors.shape[1])
        panels.solve(self.panels, factor, vectors, transpose, work)

    def invert(self, factor: Floats) -> Floats:
        """The inverse's entries on the factor's pattern."""
        inverse, schedule = np.empty_like(factor), list(self._schedule())
        most = max(tasks for _, _, tasks in schedule)
        sums = np.empty((most, len(factor), self._scratch_sizes[1]))

        def run(first: int, last: int, tasks: int, number: int) -> None:
            task = Task(first, last, number, tasks, *self._scratch())
            panels.invert(self.panels, factor, inverse, task, sums[number])

        sizes = np.diff(self.panels.value_start)
        for first, last, tasks in reversed(schedule):
            threads.run_tasks(partial(run, first, last, tasks), tasks)
            for share in sums[1:tasks]:
                sums[0, :, : sizes[first // 2]] += share[:, : sizes[first // 2]]
        return inverse
