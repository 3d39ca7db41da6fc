"""The numerical factorisation at a batch of Λ."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine import threads
from mlmshrink.engine.crossproducts import Blocks, CrossProducts, Pair
from mlmshrink.engine.dense import sandwich
from mlmshrink.engine.sparse import leaves
from mlmshrink.engine.sparse.pattern import Core, Pattern
from mlmshrink.engine.sparse.schedule import Schedule

# Pairs of a leaf's entries for one task: some milliseconds' worth.
_PAIRS_PER_TASK = 10_000_000


class Cholesky:
    """``L`` with ``LL' = Λ'Z'WZΛ + I``, for a batch of K × K matrices Λ.

    A member that rounding has left without a factor has a NaN ``log_determinant``.
    """

    def __init__(self, pattern: Pattern, products: Blocks | CrossProducts, lambdas: Floats) -> None:
        layout, leaf = pattern.layout, pattern.leaf
        self._pattern, self.log_determinant = pattern, np.zeros(len(lambdas))
        if not layout.factors:
            return
        self._offset, self._levels = layout.effects[leaf].start, layout.levels[leaf]
        corners = [layout.corner(lambdas, factor) for factor in layout.factors]

        # A hub keeps an identity block here, and its real one goes to the core.
        self._leaf_inverse = sandwich(corners[leaf], products.within[leaf], corners[leaf])
        if pattern.core is not None:
            self._leaf_inverse[..., pattern.core.levels[leaf]] = 0
        leaves.invert_cholesky(self._leaf_inverse)
        self.log_determinant = -2 * np.log(self._leaf_inverse.diagonal(0, 1, 2)).sum(axis=(1, 2))
        if pattern.core is not None:
            self._factorise_core(pattern.core, products, corners)

    def _factorise_core(
        self, core: Core, products: Blocks | CrossProducts, corners: list[Floats]
    ) -> None:
        batch, width = self._leaf_inverse.shape[:2]
        values = np.zeros((batch, core.coupling_size + core.supernodes.size))
        for corner, blocks, levels, places in zip(
            corners, products.within, core.levels, core.within, strict=True
        ):
            values[:, places] = sandwich(corner, blocks[..., levels], corner)
        for (f, g), places in core.between.items():
            values[:, places] = sandwich(corners[f], products.between[f, g], corners[g])
        self._panels = np.ascontiguousarray(values[:, core.coupling_size :])
        self._panels[:, core.supernodes.diagonal] += 1

        unsolved = -values[:, : core.coupling_size].reshape(batch, width, -1)
        self._coupling = self._minus_times(core, self._leaf_inverse, unsolved)
        self._sweep(core, self._panels, np.empty((0, 0, 0)))
        Schedule(core.supernodes).factorise(self._panels)
        self.log_determinant += 2 * np.log(self._panels[:, core.supernodes.diagonal]).sum(axis=1)

    def _minus_times(self, core: Core, blocks: Floats, entries: Floats) -> Floats:
        """Minus each coupling entry's k-vector, multiplied by its own leaf's block."""
        result = np.zeros_like(entries)
        leaves.subtract_products(
            entries,
            blocks.reshape(*blocks.shape[:2], -1),
            (core.coupling.leaf, 0, self._levels),
            result,
            (np.arange(entries.shape[2], dtype=np.uint32), 0, 0),
        )
        return result

    def _sweep(self, core: Core, panels: Floats, gathered: Floats, *, whole: bool = False) -> None:
        work, n = core.column_work, core.supernodes.n_columns
        cuts = np.searchsorted(work, np.arange(_PAIRS_PER_TASK, work[-1], _PAIRS_PER_TASK))
        # A whole sweep writes beyond its own columns' entries, so it cannot be shared.
        ranges = [(0, n)] if whole else list(pairwise([0, *cuts, n]))

        def run(task: int) -> None:
            first, last = ranges[task]
            leaves.sweep_core(
                core.coupling, self._coupling, core.supernodes.panels, panels,
                first, last, gathered, whole, np.empty(n),
            )  # fmt: skip

        threads.run_tasks(run, len(ranges))

    def solve(self, vectors: Floats, *, transpose: bool = False) -> Floats:
        """Overwrite batch × m × q vectors with ``L⁻¹``, or its transpose, times each."""
        core = self._pattern.core
        if not vectors.size:
            return vectors
        if not transpose:
            leaves.multiply_levels(self._leaf_inverse, vectors, self._offset, False)
        if core is not None:
            at_leaves = (core.coupling.leaf, self._offset, self._levels)
            at_core = (core.coupling.column, 0, 0)
            part = vectors.take(core.effects, axis=2)
            if not transpose:
                leaves.subtract_products(self._coupling, vectors, at_leaves, part, at_core)
            Schedule(core.supernodes).solve(self._panels, part, transpose=transpose)
            if transpose:
                leaves.subtract_products(self._coupling, part, at_core, vectors, at_leaves)
            vectors[:, :, core.effects] = part
        if transpose:
            leaves.multiply_levels(self._leaf_inverse, vectors, self._offset, True)
        return vectors

    def inverse_times(self, vectors: Floats) -> Floats:
        """``(LL')⁻¹`` times one vector for each member."""
        return self.solve(self.solve(vectors[:, None].copy()), transpose=True)[:, 0]

    @cached_property
    def inverse_blocks(self) -> list[Floats]:
        """For each factor, its levels' blocks of ``(LL')⁻¹``, as batch × k × k × levels."""
        if not self._pattern.layout.factors:
            return []
        if (core := self._pattern.core) is None:
            return [self._finish_leaves(self._leaf_inverse.swapaxes(1, 2).copy())]
        inverse, gathered = (
            Schedule(core.supernodes).invert(self._panels),
            np.zeros_like(self._coupling),
        )
        self._sweep(core, inverse, gathered)
        return self._within(core, inverse, gathered)

    def _within(self, core: Core, inverse: Floats, gathered: Floats) -> list[Floats]:
        leaf, (batch, width) = self._pattern.leaf, self._leaf_inverse.shape[:2]
        # With B a leaf's coupling, half of -B'SB; the leaf's block is L⁻ᵀ(I + B'SB)L⁻¹.
        half = np.zeros_like(self._leaf_inverse)
        leaves.subtract_products(
            self._coupling,
            gathered,
            (np.arange(gathered.shape[2], dtype=np.uint32), 0, 0),
            half.reshape(batch, width, -1),
            (core.coupling.leaf, 0, self._levels),
        )
        middle = np.ascontiguousarray(np.eye(width)[:, :, None] - half - half.swapaxes(1, 2))
        leaf_blocks = self._finish_leaves(self._finish_leaves(middle).swapaxes(1, 2).copy())

        blocks = [inverse[:, places - core.coupling_size] for places in core.within]
        leaf_blocks[..., core.levels[leaf]] = blocks[leaf]
        blocks[leaf] = leaf_blocks
        return blocks

    @cached_property
    def inverse_between(self) -> dict[Pair, Floats]:
        """For each pair of factors, its edges' blocks of ``(LL')⁻¹``, as batch × k × k × edges."""
        if (core := self._pattern.core) is None:
            return {}
        inverse, gathered = (
            Schedule(core.supernodes).invert(self._panels),
            np.zeros_like(self._coupling),
        )
        self._sweep(core, inverse, gathered, whole=True)
        # The same sweep gives the levels' own blocks, which whoever asks for these needs too.
        if "inverse_blocks" not in vars(self):
            self.inverse_blocks = self._within(core, inverse, gathered / 2)
        coupled = self._minus_times(core, self._leaf_inverse.swapaxes(1, 2).copy(), gathered)
        values = np.concatenate([coupled.reshape(len(inverse), -1), inverse], axis=1)
        return {pair: values.take(places, axis=1) for pair, places in core.between.items()}

    def _finish_leaves(self, blocks: Floats) -> Floats:
        """Multiply each leaf's block by its ``L⁻¹`` from the right, in place."""
        rows = blocks.reshape(*blocks.shape[:2], -1)
        leaves.multiply_levels(self._leaf_inverse, rows, 0, True)
        return blocks
