"""Products with the remainder A of an incomplete factor, for eight vectors at a time."""

from itertools import pairwise
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine import threads
from mlmshrink.engine.iterative.lanes import LANES, empty, load, plus, store, zeros
from mlmshrink.engine.jit import kernel, prefetch
from mlmshrink.engine.sparse.incomplete import cluster_ends
from mlmshrink.engine.sparse.panels import Panels
from mlmshrink.engine.sparse.pattern import Pattern

# A task has at least so many entries, and so many for each column of the sum that it fills.
_ENTRIES_PER_TASK, _ENTRIES_PER_COLUMN, _MOST_TASKS = 100_000, 25, 8
# How many entries before its turn a row of lanes is fetched.
_AHEAD = 24


class Passes:
    """What a pass over the edges needs of a pattern whose clusters are its supernodes.

    Attributes
    ----------
    entries
        The multiplications in one pass, for each vector.
    tasks
        Ranges of leaves and of loose entries. They do not depend on the number of threads, and
        so neither does any sum.
    """

    def __init__(self, pattern: Pattern) -> None:
        layout, core = pattern.layout, pattern.core
        assert core is not None
        self.layout, self.leaf, self.effects = layout, pattern.leaf, core.effects
        coupling, panels, self.loose = core.coupling, core.supernodes.panels, core.loose
        self.k, levels = layout.widths[self.leaf], layout.levels[self.leaf]
        self.panels: Any = tuple(
            panels._replace(value_start=panels.value_start + core.coupling_size)
        )
        self.in_panels = core.supernodes.size
        self.leaves_start = core.coupling_size + self.in_panels
        start = coupling.leaf.searchsorted(np.arange(levels + 1, dtype=np.uint32))
        run_ends = cluster_ends(coupling, core.cluster)
        self.rows = start.astype(np.uint32), coupling.column, run_ends
        self.cluster = np.full(layout.n_effects, -1)
        self.cluster[core.effects] = core.cluster

        bounds = start[np.diff(start, prepend=-1) > 0]
        whole = (run_ends[bounds[:-1]] == bounds[1:]).all() and not len(self.loose)
        self.entries = (
            0 if whole else self.k * len(run_ends) + len(self.loose) + core.supernodes.size
        )
        most = self.entries // max(_ENTRIES_PER_TASK, _ENTRIES_PER_COLUMN * len(core.effects))
        shares = np.linspace(0, 1, min(1 << max(most.bit_length() - 1, 0), _MOST_TASKS) + 1)
        cuts = np.c_[start.searchsorted(shares * start[-1]), shares * len(self.loose)].astype(int)
        cuts[-1, 0] = levels
        self.tasks = [(a[0], b[0], a[1], b[1]) for a, b in pairwise(cuts.tolist())]


class Remainder:
    """A for one member's factor. Vectors are the core's columns × lanes."""

    def __init__(self, passes: Passes, values: Floats) -> None:
        self.passes, self._values, self.size = passes, values, len(passes.effects)

    def times(self, vectors: Floats) -> Floats:
        """A times them."""
        passes, values = self.passes, self._values
        effects, sums = self.in_core(vectors), [vectors] * len(passes.tasks)

        def run(task: int) -> None:
            bounds, sums[task] = passes.tasks[task], zeros(self.size)
            _across(passes.rows, passes.loose, values, passes.k, bounds, effects, sums[task])

        threads.run_tasks(run, len(sums))
        for part in sums[1:]:
            sums[0] += part
        _solve_clusters(passes.panels, values, sums[0], False)
        return sums[0]

    def in_core(self, vectors: Floats) -> Floats:
        """The core's part of L⁻ᵀ times them."""
        result = empty(self.size)
        result[:] = vectors
        _solve_clusters(self.passes.panels, self._values, result, True)
        return result

    def in_effects(self, vectors: Floats) -> Floats:
        """All q rows of L⁻ᵀ times them."""
        passes, layout, core = self.passes, self.passes.layout, self.in_core(vectors)
        result, shape = empty(layout.n_effects), (passes.k, layout.levels[passes.leaf])
        leaves = result[layout.effects[passes.leaf]].reshape(*shape, LANES)
        lower = self._values[passes.leaves_start :].reshape(passes.k, *shape)

        def run(task: int) -> None:
            _gather(passes.rows, self._values, lower, *passes.tasks[task][:2], core, leaves)

        threads.run_tasks(run, len(passes.tasks))
        result[passes.effects] = core
        return result


@kernel(vectorised=False)
def _across(
    rows: tuple[Ints, Ints, Ints], loose: Ints, values: Floats, k: int,
    bounds: tuple[int, int, int, int], x: Floats, out: Floats,
) -> None:  # fmt: skip
    """Add minus the entries of the core's Schur complement that join two clusters, times x."""
    start, columns, run_ends = rows
    count = len(columns)
    for c in range(k):
        coupled = values[c * count :]
        for leaf in range(bounds[0], bounds[1]):
            entry, end, total = (
                np.uint64(start[leaf]),
                np.uint64(start[leaf + 1]),
                plus(0.0, 0.0, 0.0),
            )
            for e in range(entry, end):
                ahead = columns[np.uint64(min(int(e) + _AHEAD, count - 1))] * LANES
                prefetch(x, ahead)
                prefetch(out, ahead)
                total = plus(total, coupled[e], load(x, columns[e]))
            while entry < end:
                stop, outside = np.uint64(run_ends[entry]), total
                if stop - entry == np.uint64(1):
                    column, value = columns[entry], coupled[entry]
                    outside = plus(outside, -value, load(x, column))
                    store(out, column, plus(load(out, column), value, outside))
                    entry += np.uint64(1)
                    continue
                for e in range(entry, stop):
                    outside = plus(outside, -coupled[e], load(x, columns[e]))
                for e in range(entry, stop):
                    store(out, columns[e], plus(load(out, columns[e]), coupled[e], outside))
                entry = stop
    for e in range(bounds[2], bounds[3]):
        i, j, value = loose[e, 0], loose[e, 1], -values[k * count + e]
        store(out, i, plus(load(out, i), value, load(x, j)))
        store(out, j, plus(load(out, j), value, load(x, i)))


@kernel(vectorised=False)
def _gather(
    rows: tuple[Ints, Ints, Ints], values: Floats, lower: Floats, first: int, last: int,
    x: Floats, out: Floats,
) -> None:  # fmt: skip
    """Write -L⁻ᵀ times the coupling times x for a range of leaves, into k × leaves × lanes."""
    start, columns, _ = rows
    count = len(columns)
    for c in range(len(out)):
        coupled, target = values[c * count :], out[c]
        for leaf in range(first, last):
            total = plus(0.0, 0.0, 0.0)
            for e in range(np.uint64(start[leaf]), np.uint64(start[leaf + 1])):
                prefetch(x, columns[np.uint64(min(int(e) + _AHEAD, count - 1))] * LANES)
                total = plus(total, coupled[e], load(x, columns[e]))
            store(target, leaf, plus(0.0, -lower[c, c, leaf], total))
            for j in range(c):
                store(out[j], leaf, plus(load(out[j], leaf), -lower[c, j, leaf], total))


@kernel(vectorised=False)
def _solve_clusters(panels: Panels, values: Floats, x: Floats, transpose: bool) -> None:
    """Apply the clusters' L⁻¹, or its transpose, in place."""
    column_start, row_start, value_start, rows, owner = panels
    for step in range(len(owner)):
        column = len(owner) - 1 - step if transpose else step
        s = owner[column]
        depth, height = column - column_start[s], row_start[s + 1] - row_start[s]
        stored, below = values[value_start[s] + depth * height :], rows[row_start[s] :]
        own, later = load(x, column), range(np.uint64(depth + 1), np.uint64(height))
        if transpose:
            for i in later:
                own = plus(own, -stored[i], load(x, below[i]))
        own = plus(0.0, 1 / stored[depth], own)
        store(x, column, own)
        if not transpose:
            for i in later:
                store(x, below[i], plus(load(x, below[i]), -stored[i], own))
