"""What a factorisation does on one pattern, and how that is shared between calls and threads."""

from itertools import pairwise
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine import threads
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts
from mlmshrink.engine.sparse import leaves, panels
from mlmshrink.engine.sparse.cholesky import Cholesky
from mlmshrink.engine.sparse.pattern import Core, Pattern

# In floating-point operations: an update worth sharing, and the most between looks for Ctrl-C.
_SHARED_WORK, _WORK_PER_CALL = 2e8, 2e9
_MOST_TASKS = 16
# Pairs of a leaf's entries for one task: some milliseconds' worth. Fetching an entry costs many.
_PAIRS_PER_TASK, _PAIRS_PER_ENTRY = 10_000_000, 30


class Plan:
    """Where a factor's values lie: the coupling, the core's panels, and then the leaves.

    Attributes
    ----------
    leaves
        Where the leaves' blocks start, their order k, and their number.
    leaf_of
        The leaf of each of the coupling's entries.
    """

    name = "direct"

    def __init__(self, pattern: Pattern) -> None:
        self.layout, self.leaf, self.work = pattern.layout, pattern.leaf, pattern.work
        layout, core = pattern.layout, pattern.core
        self.core = None if core is None else CoreSchedule(layout, self.leaf, core)
        self.leaf_of: Ints = np.zeros(0, np.uint32) if core is None else core.coupling.leaf
        start = 0 if self.core is None else self.core.size
        shape = (layout.widths[self.leaf], layout.levels[self.leaf]) if layout.factors else (0, 0)
        self.leaves = start, int(shape[0]), int(shape[1])

    def solver(self, products: Blocks | CrossProducts, lambdas: Floats) -> Cholesky:
        """The factor for these blocks of Z'WZ, at a batch of Λ."""
        return Cholesky(self, products, lambdas)


class CoreSchedule:
    """Factorises, solves and inverts the core.

    Attributes
    ----------
    places
        For each factor but the leaves' with None, and for each pair: where their blocks go.
    square_places, square_targets
        Where the core has its levels' blocks, and where those are in the layout's ``squares``.
    hub_places, hub_squares
        The same for the hubs alone, counted from the leaves' first block.
    effect_of
        The random effect of each of the coupling's entries, on the core's side.
    """

    def __init__(self, layout: Layout, leaf: int, core: Core) -> None:
        supernodes, self._k, self._effects = core.supernodes, layout.widths[leaf], core.effects
        starts = supernodes.panels.value_start + core.coupling_size
        # Numba takes longer to recognise a named tuple than a small core takes to factorise.
        self._panels: Any = tuple(supernodes.panels._replace(value_start=starts))
        self._coupling: Any = tuple(core.coupling)
        self.size = int(starts[-1])
        self.effect_of = core.effects.astype(np.uint32)[core.coupling.column]
        within = [(f, None, places) for f, places in enumerate(core.within) if f != leaf]
        self.places: list[tuple[int, int | None, Ints]] = [
            (f, g, np.ascontiguousarray(places))
            for f, g, places in [*within, *((*pair, p) for pair, p in core.between.items())]
        ]
        squares = [
            (np.arange(0, k * k * n, n)[:, None] + levels).ravel()
            for k, n, levels in zip(layout.widths, layout.levels, core.levels, strict=True)
        ]
        self.hub_places, self.hub_squares = core.within[leaf].ravel(), squares[leaf]
        self.square_places = np.concatenate(core.within, axis=None)
        self.square_targets = np.concatenate(
            [part.start + chosen for part, chosen in zip(layout.squares, squares, strict=True)]
        )

        self._tallest = int(supernodes.heights.max())
        self._sizes = starts[1:] - starts[:-1]
        widths = supernodes.panels.column_start[1:] - supernodes.panels.column_start[:-1]
        self._largest, self._work = self._tallest * int(widths.max()), supernodes.work
        self._stages, self._sweeps = [(0, len(widths))], [(0, len(core.effects))]
        if self._work.sum() > _SHARED_WORK:
            # A panel worth sharing stands alone.
            shared = np.flatnonzero(self._work > _SHARED_WORK)
            long = np.flatnonzero(np.diff(np.cumsum(self._work) // _WORK_PER_CALL))
            cuts = {0, *shared.tolist(), *(shared + 1).tolist(), *long.tolist(), len(widths)}
            self._stages = list(pairwise(sorted(cuts)))
        pairs = core.column_work + _PAIRS_PER_ENTRY * core.coupling.column_start.astype(int)
        if pairs[-1] > _PAIRS_PER_TASK:
            ends = np.searchsorted(pairs, np.arange(_PAIRS_PER_TASK, pairs[-1], _PAIRS_PER_TASK))
            self._sweeps = list(pairwise([0, *ends.tolist(), len(core.effects)]))

    def sweep(self, values: Floats, core: Floats, *, gather: bool, whole: bool = False) -> None:
        """Run `leaves.sweep_core` over all columns."""
        n = len(self._effects)
        # A whole sweep writes beyond its own columns' entries, so it cannot be shared.
        ranges = [(0, n)] if whole else self._sweeps

        def run(task: int) -> None:
            leaves.sweep_core(
                self._coupling, values, self._k, self._panels, core, *ranges[task],
                gather, whole, np.empty(n),
            )  # fmt: skip

        threads.run_tasks(run, len(ranges))

    def _half_steps(self) -> list[tuple[int, int, int]]:
        """Ranges of the panels' half-steps, and the number of tasks that share each."""
        ranges = []
        for first, last in self._stages:
            if self._work[first] > _SHARED_WORK and threads.workers() > 1:
                tasks = min(2 * threads.workers(), _MOST_TASKS)
                ranges += [(2 * first, 2 * first + 1, 1), (2 * first + 1, 2 * last, tasks)]
            else:
                ranges.append((2 * first, 2 * last, 1))
        return ranges

    def factorise(self, values: Floats, log_determinant: Floats) -> None:
        """Overwrite the panels with their Cholesky factor, and add its log determinant or NaN."""

        def run(number: int) -> None:
            scratch = np.empty(self._tallest, np.uint32), np.empty(self._largest)
            panels.factorise(self._panels, values, (*steps, number), *scratch, log_determinant)

        for steps in self._half_steps():
            threads.run_tasks(run, steps[2])

    def solve(self, values: Floats, vectors: Floats, transpose: bool) -> None:
        """Apply the core's ``L⁻¹``, or its transpose, to its part of batch × m × q vectors."""
        m = vectors.shape[1]
        scratch = np.empty((m, len(self._effects))), np.empty(self._tallest * m)
        panels.solve(self._panels, values, self._effects, vectors, transpose, *scratch)

    def invert(self, values: Floats) -> Floats:
        """The inverse's entries in the places of the panels, with zeros for the coupling."""
        inverse, schedule = np.zeros((len(values), self.size)), self._half_steps()
        sums = np.empty((max(steps[2] for steps in schedule), len(values), self._largest))

        def run(number: int) -> None:
            scratch = np.empty(self._tallest, np.uint32), np.empty(self._largest)
            panels.invert(self._panels, values, inverse, (*steps, number), *scratch, sums[number])

        for steps in reversed(schedule):
            threads.run_tasks(run, steps[2])
            for number in range(1, steps[2]):
                size = self._sizes[steps[0] // 2]
                sums[0, :, :size] += sums[number, :, :size]
        return inverse
