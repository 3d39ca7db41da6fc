"""The numerical factorisation at a batch of Λ."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.congruence import write_congruence
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts, Pair
from mlmshrink.engine.solver import Solver
from mlmshrink.engine.sparse import leaves

if TYPE_CHECKING:
    from mlmshrink.engine.sparse.schedule import CoreSchedule, Plan


class Cholesky(Solver):
    """``L`` with ``LL' = Λ'Z'WZΛ + I``, for a batch of K × K matrices Λ.

    A member that rounding has left without a factor has a NaN ``log_determinant``.
    """

    _for_leaves: Floats | None = None

    def __init__(self, plan: "Plan", products: Blocks | CrossProducts, lambdas: Floats) -> None:
        layout, (start, k, levels), batch = plan.layout, plan.leaves, len(lambdas)
        self._plan, self.layout, self.log_determinant = plan, layout, np.zeros(batch)
        self.values = values = np.zeros((batch, start + k * k * levels))
        if not layout.factors:
            return
        lambdas, first = np.ascontiguousarray(lambdas), layout.columns[plan.leaf].start
        write_congruence(lambdas, first, first, products.within[plan.leaf], values, start)
        if (core := plan.core) is not None:
            # A hub's block goes to the core, and leaves an identity here.
            if len(core.hub_places):
                values[:, core.hub_places] = values[:, start + core.hub_squares]
                values[:, start + core.hub_squares] = 0
            for f, g, places in core.places:
                blocks = products.within[f] if g is None else products.between[f, g]
                left, right = layout.columns[f].start, layout.columns[f if g is None else g].start
                write_congruence(lambdas, left, right, blocks, values, 0, places)
        leaves.eliminate(values, plan.leaves, plan.leaf_of, self.log_determinant)
        if core is not None:
            core.sweep(values, values, gather=False)
            core.factorise(values, self.log_determinant)

    def solve(self, vectors: Floats, *, transpose: bool = False) -> Floats:
        """Overwrite batch × m × q vectors with ``L⁻¹``, or its transpose, times each."""
        plan, values, core = self._plan, self.values, self._plan.core
        if not vectors.size:
            return vectors
        offset = plan.layout.effects[plan.leaf].start
        if not transpose:
            leaves.multiply(values, plan.leaves, vectors, offset, plan.leaves[2], False)
        if core is not None:
            if transpose:
                core.solve(values, vectors, transpose)
            ends = plan.leaf_of, core.effect_of
            leaves.couple(values, plan.leaves, *ends, vectors, offset, transpose)
            if not transpose:
                core.solve(values, vectors, transpose)
        if transpose:
            leaves.multiply(values, plan.leaves, vectors, offset, plan.leaves[2], True)
        return vectors

    def half_solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with ``L⁻¹`` times each, and return the products of those."""
        return row_products(self.solve(vectors), vectors)

    def finish_solve(self, halves: Floats) -> Floats:
        """Multiply by ``L⁻ᵀ``."""
        return self.solve(halves, transpose=True)

    def draws(self, normal: Floats) -> Floats:
        """``L⁻ᵀ`` is a root of the inverse."""
        return self.finish_solve(normal)

    def solved(self, vectors: Floats) -> Floats:
        """Overwrite vectors with ``(LL')⁻¹`` times each."""
        return self.finish_solve(self.solve(vectors))

    @cached_property
    def inverse_squares(self) -> Floats:
        """All levels' k × k blocks of ``(LL')⁻¹``, as the layout's ``squares`` lays them out."""
        core = self._plan.core
        return self._squares(None if core is None else self._core_inverse(core, whole=False), 1.0)

    @cached_property
    def inverse_between(self) -> dict[Pair, Floats]:
        """For each pair of factors, its edges' blocks of ``(LL')⁻¹``, as batch × k × k × edges."""
        if (core := self._plan.core) is None:
            return {}
        (start, k, levels), inverse = self._plan.leaves, self._core_inverse(core, whole=True)
        # The same sweep gives the levels' own blocks, which whoever asks for these needs too.
        if "inverse_squares" not in vars(self):
            self.inverse_squares = self._squares(inverse, 0.5)
        entries = len(self._plan.leaf_of)
        lower = self.values[:, start:].reshape(-1, k, k, levels)
        coupled = inverse[:, : k * entries].reshape(len(inverse), k, entries)
        for i in range(k):
            columns = lower[:, i:, i].take(self._plan.leaf_of, axis=2)
            coupled[:, i] = -np.einsum("bce,bce->be", columns, coupled[:, i:])
        return {(f, g): inverse.take(at, axis=1) for f, g, at in core.places if g is not None}

    def with_leaves_seeing(self, added: Floats) -> "Cholesky":
        """The same, where the leaves' share of the inverse takes this to be added to the core's."""
        return self._copy(_for_leaves=added)

    def _core_inverse(self, core: "CoreSchedule", *, whole: bool) -> Floats:
        """In the places of the factor's values: S times the coupling, and the core's S itself."""
        inverse = core.invert(self.values)
        if (added := self._for_leaves) is not None:
            inverse[:, -added.shape[1] :] += added
        core.sweep(self.values, inverse, gather=True, whole=whole)
        if added is not None:
            inverse[:, -added.shape[1] :] -= added
        return inverse

    def _squares(self, inverse: Floats | None, share: float) -> Floats:
        """With B a leaf's coupling, its block is L⁻ᵀ(I + B'SB)L⁻¹."""
        plan, values, (start, k, levels) = self._plan, self.values, self._plan.leaves
        squares = np.zeros((len(values), plan.layout.n_squares))
        if not squares.size:
            return squares
        offset, stacked = plan.layout.squares[plan.leaf].start, squares[:, None]
        if inverse is not None:
            leaves.add_forms(values, plan.leaves, plan.leaf_of, inverse, share, squares, offset)
        for i in range(k):
            row, lower = i * k * levels, (i + 1) * levels
            if inverse is None:
                squares[:, row : row + lower] = values[:, start + row : start + row + lower]
            else:
                squares[:, offset + row + i * levels : offset + row + lower] += 1
                leaves.multiply(values, plan.leaves, stacked, offset + row, levels, True)
        for i in range(k):
            leaves.multiply(values, plan.leaves, stacked, offset + i * levels, k * levels, True)
        if inverse is not None and plan.core is not None:
            squares[:, plan.core.square_targets] = inverse.take(plan.core.square_places, axis=1)
        return squares
