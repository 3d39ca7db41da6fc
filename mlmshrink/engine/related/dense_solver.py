"""Henderson's equations where a factor's levels have a dense covariance."""

from functools import cached_property
from itertools import product

import numpy as np
from scipy.linalg import lapack

from mlmshrink.arrays import Floats, Ints, transposed
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.related.downdate import SAME, Downdated, lost_shares
from mlmshrink.engine.related.spectrum import Spectrum
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts, Pair
from mlmshrink.engine.solver import Solver
from mlmshrink.engine.sparse.cholesky import Cholesky
from mlmshrink.engine.sparse.pattern import analyse
from mlmshrink.engine.sparse.schedule import Plan
from mlmshrink.limits import require_memory


class DensePlan:
    """C is diagonal for a lone factor whose rows weigh as its `Spectrum` has them, or else dense.

    Where only a few of that factor's levels weigh less, it is `Downdated`.

    Attributes
    ----------
    places
        For each factor, and each pair that has edges, the rows and columns of its blocks in C.
    """

    name = "direct"

    def __init__(self, layout: Layout, edges: dict[Pair, Ints]) -> None:
        self.layout, size = layout, float(layout.n_effects)
        relation = layout.relations.get(0)
        lone = len(layout.levels) == 1 and not edges
        self.spectrum = relation if lone and isinstance(relation, Spectrum) else None
        self.diagonal = Plan(analyse(layout, {}))
        self.work = size**2 if self.spectrum else size**3
        numbers = [layout.of_factor(np.arange(layout.n_effects), f) for f in layout.factors]
        self.places: dict[int | Pair, tuple[Ints, Ints]] = {
            f: (own[:, None], own[None]) for f, own in enumerate(numbers)
        }
        for (f, g), (left, right) in edges.items():
            self.places[f, g] = numbers[f][:, None, left], numbers[g][None, :, right]
        self._last: tuple[object, Floats] = None, np.zeros(0)

    def solver(self, products: Blocks | CrossProducts, lambdas: Floats) -> Solver:
        """C for these blocks of Z'WZ, at a batch of Λ."""
        if self.spectrum is not None:
            within, weights = products.within[0], self.spectrum.weights
            unit = within.sum(axis=-1, keepdims=True) / weights.sum()
            if (np.abs(within - unit * weights) <= SAME * np.abs(unit).max() * weights).all():
                return Rotated(self.diagonal, Blocks((unit * self.spectrum.values,), {}), lambdas)
            if within.shape[:-1] == (1, 1):
                most = (within[0, 0, weights > 0] / weights[weights > 0]).max()
                if (lost := lost_shares(self.spectrum, within[0, 0] / most)) is not None:
                    return Downdated(self.layout, self.spectrum, most, lost, lambdas)
        return DenseSolver(self, self._whitened(products, len(lambdas)), lambdas)

    def _whitened(self, products: Blocks | CrossProducts, batch: int) -> Floats:
        """T'Z'WZT, with a batch axis. A linear model asks for the same one at every Λ."""
        within, known = self._last
        if within is products.within:
            return known
        size = self.layout.n_effects
        require_memory(
            8.0 * (2 + 5 * batch) * size**2,
            f"A fit with a dense level_cov and {size:,} random effects in all",
            "Leave out the levels without rows, or another random term, or use mlm.Pedigree.",
        )
        members = len(products.within[0]) if products.within[0].ndim == 4 else 1
        matrix: Floats = np.zeros((members, size, size))
        for key, (rows, columns) in self.places.items():
            blocks = products.within[key] if isinstance(key, int) else products.between[key]
            matrix[:, rows, columns] = matrix[:, columns, rows] = blocks
        matrix = self.layout.from_levels(transposed(self.layout.from_levels(matrix)))
        # Blocks with a batch axis are those of changing weights, and may be overwritten.
        if products.within[0].ndim == 3:
            self._last = products.within, matrix
        return matrix


class Rotated(Cholesky):
    """The factor of independent levels, which those of u are."""

    @cached_property
    def inverse_blocks(self) -> list[Floats]:
        """The blocks of the real levels."""
        relation = self.layout.relations[0]
        assert isinstance(relation, Spectrum)
        (blocks,) = self.layout.level_blocks(self.inverse_squares)
        return [(blocks.reshape(-1, blocks.shape[-1]) @ relation.squares.T).reshape(blocks.shape)]


class DenseSolver(Solver):
    """L⁻¹ as one matrix for each member, with LL' = C."""

    def __init__(self, plan: DensePlan, whitened: Floats, lambdas: Floats) -> None:
        self._plan, self.layout = plan, (layout := plan.layout)
        half = layout.multiply(lambdas, whitened, transpose=True)
        self._roots = layout.multiply(lambdas, transposed(half), transpose=True)
        self.log_determinant = np.full(len(self._roots), np.nan)
        for member, matrix in enumerate(self._roots):
            matrix.flat[:: len(matrix) + 1] += 1
            # LAPACK's upper triangle, in its order, is the lower one here.
            if lapack.dpotrf(matrix.T, overwrite_a=True)[1] or not np.isfinite(matrix.trace()):
                matrix[:] = np.nan
                continue
            self.log_determinant[member] = 2 * np.log(matrix.diagonal()).sum()
            lapack.dtrtri(matrix.T, overwrite_c=True)

    def half_solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with L⁻¹ times each, and return the products of those."""
        vectors[:] = vectors @ transposed(self._roots)
        return row_products(vectors, vectors)

    def finish_solve(self, halves: Floats) -> Floats:
        """Multiply by L⁻ᵀ."""
        halves[:] = halves @ self._roots
        return halves

    def draws(self, normal: Floats) -> Floats:
        """L⁻ᵀ is a root of the inverse."""
        return self.finish_solve(normal)

    def solved(self, vectors: Floats) -> Floats:
        """Overwrite vectors with C⁻¹ times each."""
        vectors[:] = vectors @ transposed(self._roots) @ self._roots
        return vectors

    def _squares(self, roots: Floats) -> Floats:
        """The levels' blocks of R'R."""
        squares = np.empty((len(roots), self.layout.n_squares))
        for f, blocks in enumerate(self.layout.level_blocks(squares)):
            part = self.layout.of_factor(roots, f)
            for i, j in product(range(self.layout.widths[f]), repeat=2):
                blocks[:, i, j] = np.einsum("bql,bql->bl", part[:, :, i], part[:, :, j])
        return squares

    @cached_property
    def inverse_squares(self) -> Floats:
        """The blocks of C⁻¹ in the coordinates of u."""
        return self._squares(self._roots)

    @cached_property
    def _level_roots(self) -> Floats:
        return self.layout.to_levels(self._roots)

    @cached_property
    def inverse_blocks(self) -> list[Floats]:
        """For each factor, its levels' blocks, as batch × k × k × levels."""
        return self.layout.level_blocks(self._squares(self._level_roots))

    @cached_property
    def inverse_between(self) -> dict[Pair, Floats]:
        """The blocks of the edges."""
        edges = {key: at for key, at in self._plan.places.items() if isinstance(key, tuple)}
        if not edges:
            return {}
        inverse = transposed(self._level_roots) @ self._level_roots
        return {pair: inverse[:, rows, columns] for pair, (rows, columns) in edges.items()}
