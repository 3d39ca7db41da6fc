"""Henderson's equations with the sparse inverse of a pedigree's relationship matrix.

With Q = K⁻¹, the matrix that is factorised is Λ'Z'WZΛ + Q, which is T⁻ᵀCT⁻¹.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.related.pedigree import Ancestry
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts, Pair
from mlmshrink.engine.solver import Solver
from mlmshrink.engine.sparse.pattern import analyse
from mlmshrink.engine.sparse.schedule import Plan


class _Precision(NamedTuple):
    """One factor's T⁻¹, and its Q: on the diagonal, and on the edges within the factor.

    Those edges are Q's own and the rows'. ``of_rows`` says which the latter are.
    """

    whitener: sparse.csr_array
    diagonal: Floats
    on_edges: Floats
    of_rows: Ints


class PedigreePlan:
    """The pattern of the rows' edges together with those between parents, mates and offspring."""

    name = "direct"

    def __init__(self, layout: Layout, edges: dict[Pair, Ints]) -> None:
        self.layout, self.row_pairs, joined = layout, list(edges), dict(edges)
        self.precisions: dict[int, _Precision] = {}
        self.log_determinant = 0.0
        for f, relation in layout.relations.items():
            assert isinstance(relation, Ancestry)
            whitener, count = relation.whitener, layout.levels[f]
            upper = sparse.triu(whole := whitener.T @ whitener, 1, "coo")
            left, right = edges.get((f, f), np.zeros((2, 0), int))
            keys = np.r_[upper.row.astype(int) * count + upper.col, left * count + right]
            keys, places = np.unique(keys, return_inverse=True)
            values = np.bincount(places[: upper.nnz], upper.data, len(keys)).astype(float)
            self.precisions[f] = _Precision(whitener, whole.diagonal(), values, places[upper.nnz :])
            self.log_determinant += layout.widths[f] * np.log(relation.sampling).sum()
            if len(keys):
                joined[f, f] = np.stack(np.divmod(keys, count))
        self.plain = Plan(analyse(layout, joined))
        self.work = self.plain.work

    def solver(self, products: Blocks | CrossProducts, lambdas: Floats) -> "PedigreeSolver":
        """The factor for these blocks of Z'WZ, at a batch of Λ."""
        return PedigreeSolver(self, products, lambdas)


class PedigreeSolver(Solver):
    """C⁻¹ is T⁻¹(LL')⁻¹T⁻ᵀ, and the blocks of the levels are those of (LL')⁻¹."""

    def __init__(self, plan: PedigreePlan, products: Blocks | CrossProducts, lambdas: Floats):
        self._plan, self.layout = plan, (layout := plan.layout)
        blocks = Blocks(products.within, products.between).sandwiched(layout, lambdas)
        for f, (_, diagonal, on_edges, of_rows) in plan.precisions.items():
            identity = np.eye(layout.widths[f])[:, :, None]
            # The factorisation adds an identity of its own.
            blocks.within[f][:] += identity * (diagonal - 1)
            if len(on_edges):
                between = np.tile(identity * on_edges, (len(lambdas), 1, 1, 1))
                between[..., of_rows] += blocks.between.get((f, f), 0)
                blocks.between[f, f] = between
        unit = np.tile(np.eye(layout.n_columns), (len(lambdas), 1, 1))
        self._factor = plan.plain.solver(blocks, unit)
        self.log_determinant = self._factor.log_determinant + plan.log_determinant

    def _whitened(self, vectors: Floats, *, transpose: bool) -> Floats:
        """Overwrite vectors with T⁻¹, or its transpose, times each."""
        for f, precision in self._plan.precisions.items():
            part = self.layout.of_factor(vectors, f)
            matrix = precision.whitener.T if transpose else precision.whitener
            part[:] = (matrix @ part.reshape(-1, part.shape[-1]).T).T.reshape(part.shape)
        return vectors

    def half_solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with L⁻¹T⁻ᵀ times each, and return the products of those."""
        return self._factor.half_solve(self._whitened(vectors, transpose=True))

    def finish_solve(self, halves: Floats) -> Floats:
        """Multiply by T⁻¹L⁻ᵀ."""
        return self._whitened(self._factor.finish_solve(halves), transpose=False)

    def draws(self, normal: Floats) -> Floats:
        """That is a root of the inverse."""
        return self.finish_solve(normal)

    def solved(self, vectors: Floats) -> Floats:
        """Overwrite vectors with C⁻¹ times each."""
        return self.finish_solve(self._factor.solve(self._whitened(vectors, transpose=True)))

    @cached_property
    def inverse_squares(self) -> Floats:
        """Their sums are traces of Q(LL')⁻¹. Only those are found, and are shared out equally."""
        between, squares = self._factor.inverse_between, self._factor.inverse_squares.copy()
        for f, (_, diagonal, on_edges, _) in self._plan.precisions.items():
            blocks = self.layout.level_blocks(squares)[f]
            sums = blocks @ diagonal
            if len(on_edges):
                sums += (across := between[f, f] @ on_edges) + across.swapaxes(1, 2)
            blocks[:] = sums[..., None] / len(diagonal)
        return squares

    @property
    def inverse_blocks(self) -> list[Floats]:
        """For each factor, its levels' blocks, as batch × k × k × levels."""
        return self._factor.inverse_blocks

    @cached_property
    def inverse_between(self) -> dict[Pair, Floats]:
        """The blocks of the rows' edges."""
        found = {pair: self._factor.inverse_between[pair] for pair in self._plan.row_pairs}
        for f, precision in self._plan.precisions.items():
            if (f, f) in found:
                found[f, f] = found[f, f].take(precision.of_rows, axis=-1)
        return found
