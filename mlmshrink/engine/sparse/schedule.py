"""Sharing the work on the core's panels between calls and threads."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine import threads
from mlmshrink.engine.sparse import panels
from mlmshrink.engine.sparse.panels import Task
from mlmshrink.engine.sparse.supernodes import Supernodes

# In floating-point operations: an update worth sharing, and the most between looks for Ctrl-C.
_SHARED_WORK, _WORK_PER_CALL = 2e8, 2e9
_MOST_TASKS = 16


class Schedule:
    """Factorises, solves and inverts on one pattern of panels."""

    def __init__(self, supernodes: Supernodes) -> None:
        self._supernodes = supernodes

    @cached_property
    def _scratch_sizes(self) -> tuple[int, int]:
        tallest = int(self._supernodes.heights.max())
        return tallest, tallest * int(np.diff(self._supernodes.panels.column_start).max())

    @cached_property
    def _stages(self) -> list[tuple[int, int]]:
        """Runs of panels that make one call each. A panel worth sharing stands alone."""
        shared = np.flatnonzero(self._supernodes.work > _SHARED_WORK)
        long = np.flatnonzero(np.diff(np.cumsum(self._supernodes.work) // _WORK_PER_CALL))
        return list(
            pairwise(sorted({0, *shared, *(shared + 1), *long, len(self._supernodes.work)}))
        )

    def _scratch(self) -> tuple[Ints, Floats]:
        tallest, largest = self._scratch_sizes
        return np.empty(tallest, np.uint32), np.empty(largest)

    def _schedule(self) -> Iterator[tuple[int, int, int]]:
        """Ranges of half-steps, and the number of tasks that share each."""
        for first, last in self._stages:
            if self._supernodes.work[first] > _SHARED_WORK and threads.workers() > 1:
                yield 2 * first, 2 * first + 1, 1
                yield 2 * first + 1, 2 * last, min(2 * threads.workers(), _MOST_TASKS)
            else:
                yield 2 * first, 2 * last, 1

    def factorise(self, values: Floats) -> None:
        """Overwrite the lower triangle with its Cholesky factor, or with NaN if there is none."""

        def run(first: int, last: int, tasks: int, number: int) -> None:
            task = Task(first, last, number, tasks, *self._scratch())
            panels.factorise(self._supernodes.panels, values, task, np.zeros(1, np.int32))

        for first, last, tasks in self._schedule():
            threads.run_tasks(partial(run, first, last, tasks), tasks)

    def solve(self, factor: Floats, vectors: Floats, *, transpose: bool) -> None:
        """Apply ``L⁻¹``, or its transpose, to batch × m × columns in place."""
        work = np.empty(self._scratch_sizes[0] * vectors.shape[1])
        panels.solve(self._supernodes.panels, factor, vectors, transpose, work)

    def invert(self, factor: Floats) -> Floats:
        """The inverse's entries on the factor's pattern."""
        inverse, schedule = np.empty_like(factor), list(self._schedule())
        most = max(tasks for _, _, tasks in schedule)
        sums = np.empty((most, len(factor), self._scratch_sizes[1]))

        def run(first: int, last: int, tasks: int, number: int) -> None:
            task = Task(first, last, number, tasks, *self._scratch())
            panels.invert(self._supernodes.panels, factor, inverse, task, sums[number])

        sizes = np.diff(self._supernodes.panels.value_start)
        for first, last, tasks in reversed(schedule):
            threads.run_tasks(partial(run, first, last, tasks), tasks)
            for share in sums[1:tasks]:
                sums[0, :, : sizes[first // 2]] += share[:, : sizes[first // 2]]
        return inverse
