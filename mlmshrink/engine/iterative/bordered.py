"""Many Λ that differ only in a few small factors, at the price of one set of probes.

The other factors' part of C then stays the same, and the small ones border it. With G the
regression of the rest's effects on theirs, and H what that leaves of their Z'WZ, the border's
Schur complement is T = I + Λ'HΛ. So C⁻¹ is the rest's inverse plus U'T⁻¹U, where U = [-Λ'G, I].
"""

from functools import cached_property

import numpy as np

from mlmshrink.arrays import Floats, Ints, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.iterative.solver import IterativePlan
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts, Pair
from mlmshrink.engine.solver import Solver


class BorderedPlan:
    """Keeps the rest of the last C, for as long as its products and its Λ stay the same."""

    def __init__(self, plan: IterativePlan, factors: list[int]) -> None:
        self.name, self.layout, self.work = plan.name, plan.layout, plan.work
        self._plan, self._factors = plan, factors
        self._rest: _Rest | None = None

    def solver(self, products: Blocks | CrossProducts, lambdas: Floats) -> "Bordered":
        """C for one set of blocks of Z'WZ, at a batch of Λ that agree outside the border."""
        held = lambdas[0].copy()
        for f in self._factors:
            self.layout.corner(held, f)[:] = 0
        rest = self._rest
        if rest is None or rest.products is not products or (rest.held != held).any():
            self._rest = rest = _Rest(self._plan, products, held, self._factors)
        return Bordered(rest, lambdas)


class _Rest:
    """C with no variance in the border.

    Attributes
    ----------
    effects
        The border's m random effects.
    regression, left_over
        G as m × q, and H.
    """

    def __init__(
        self,
        plan: IterativePlan,
        products: Blocks | CrossProducts,
        held: Floats,
        factors: list[int],
    ) -> None:
        self.products, self.held, self.factors, layout = products, held, factors, plan.layout
        self.edges, self.solver = plan.edges, plan.solver(products, held[None])
        self.effects = np.r_[tuple(layout.effects[f] for f in factors)]
        self._asked: dict[tuple[int, int, bytes, bytes], Floats] = {}
        self._right: Floats = np.zeros(0)

        places = np.full(layout.n_effects, -1)
        places[self.effects] = np.arange(len(self.effects))
        numbers = [layout.of_factor(np.arange(layout.n_effects), f) for f in layout.factors]
        parts = [(numbers[f], numbers[f], products.within[f]) for f in factors]
        for (f, g), (left, right) in self.edges.items():
            blocks, ends = products.between[f, g], (numbers[f][:, left], numbers[g][:, right])
            parts += [(*ends, blocks)] * (f in factors)
            parts += [(ends[1], ends[0], blocks.swapaxes(0, 1))] * (g in factors)
        rows = np.zeros((len(self.effects), layout.n_effects))
        for own, other, blocks in parts:
            np.add.at(rows, (places[own][:, None], other), blocks)
        halves = layout.multiply(held, rows[None], transpose=True)
        self.left_over = rows[:, self.effects] - self.solver.half_solve(halves)[0]
        self.regression = self.solver.finish_solve(halves)[0]
        self.regression[:, self.effects] = 0

    def solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with their solves, and return their forms. Every Λ has the same."""
        if not np.array_equal(vectors, self._right):
            self._right, halves = vectors.copy(), vectors[None].copy()
            self._forms = self.solver.half_solve(halves)[0]
            self._solved = self.solver.finish_solve(halves)[0]
        vectors[:] = self._solved
        return self._forms

    def inverse_at(self, f: int, g: int, left: Ints, right: Ints) -> Floats:
        """The solver's, which every Λ asks for again."""
        if (key := (f, g, left.tobytes(), right.tobytes())) not in self._asked:
            self._asked[key] = self.solver.inverse_at(f, g, left, right)
        return self._asked[key]


class Bordered(Solver):
    """The border's share is exact, so the errors are at most those of the rest."""

    def __init__(self, rest: _Rest, lambdas: Floats) -> None:
        self._rest, self._solver, self.noise = rest, rest.solver, rest.solver.noise
        self.layout = layout = rest.solver.layout
        size = len(rest.effects)
        border, first = np.zeros((len(lambdas), size, size)), 0
        for f in rest.factors:
            block = np.kron(layout.corner(lambdas, f), np.eye(layout.levels[f]))
            part = slice(first, first := first + block.shape[1])
            border[:, part, part] = block
        self._border = border
        self._root = inverse_cholesky(transposed(border) @ rest.left_over @ border + np.eye(size))

    @cached_property
    def _loadings(self) -> Floats:
        """Batch × m × q: the V with V'V = U'T⁻¹U."""
        loadings = -self._root @ transposed(self._border) @ self._rest.regression
        loadings[..., self._rest.effects] = self._root
        return loadings

    @property
    def log_determinant(self) -> Floats:  # type: ignore[override]
        """The rest's, and that of T."""
        return self._solver.log_determinant - 2 * np.log(self._root.diagonal(0, 1, 2)).sum(axis=1)

    def half_solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with their whole solves, and return a'C⁻¹b for each pair."""
        through = vectors @ transposed(self._loadings)
        vectors[..., self._rest.effects] = 0
        products = np.array([self._rest.solve(own) for own in vectors])
        vectors += through @ self._loadings
        return products + through @ transposed(through)

    def finish_solve(self, halves: Floats) -> Floats:
        """Nothing is left to do."""
        return halves

    def solved(self, vectors: Floats) -> Floats:
        """Overwrite vectors with C⁻¹ times each."""
        self.half_solve(vectors)
        return vectors

    def draws(self, normal: Floats) -> Floats:
        """The rest's draws, and the border's with what they add to those."""
        added = normal[..., self._rest.effects] @ self._loadings
        normal[..., self._rest.effects] = 0
        for own in normal:
            self._solver.draws(own[None])
        normal += added
        return normal

    def _in_rest(self, *factors: int) -> bool:
        return not set(factors) & set(self._rest.factors)

    def _added(self, f: int, g: int, left: Ints | slice, right: Ints | slice) -> Floats:
        """The blocks of V'V between pairs of levels, a row of V at a time to save memory."""
        rows = self._loadings.swapaxes(0, 1)
        pairs = zip(self.layout.of_factor(rows, f), self.layout.of_factor(rows, g), strict=True)
        return np.asarray(sum(a[:, :, None, left] * b[:, None, :, right] for a, b in pairs))

    @cached_property
    def inverse_squares(self) -> Floats:
        """All levels' k × k blocks of C⁻¹, as the layout's ``squares`` lays them out."""
        blocks = [
            self._added(f, f, slice(None), slice(None)) + self._in_rest(f) * of_rest
            for f, of_rest in enumerate(self._solver.inverse_blocks)
        ]
        return np.concatenate([b.reshape(len(b), -1) for b in blocks], axis=1)

    @cached_property
    def inverse_between(self) -> dict[Pair, Floats]:
        """For each pair of factors, its edges' blocks of C⁻¹, as batch × k × k × edges."""
        return {
            pair: self._added(*pair, *self._rest.edges[pair]) + self._in_rest(*pair) * of_rest
            for pair, of_rest in self._solver.inverse_between.items()
        }

    def inverse_at(self, f: int, g: int, left: Ints, right: Ints) -> Floats:
        """As batch × k × k × pairs, the blocks between levels that share no row."""
        of_rest = self._rest.inverse_at(f, g, left, right) if self._in_rest(f, g) else 0
        return self._added(f, g, left, right) + of_rest

    @cached_property
    def refined(self) -> "Bordered":
        """The same, on the rest's refined estimates."""
        return self._copy(_solver=self._solver.refined, _loadings=self._loadings)
