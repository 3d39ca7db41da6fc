"""The iterative solver, and its plan."""

from functools import cached_property

import numpy as np

from mlmshrink.arrays import Floats, Ints, rank_keys, transposed
from mlmshrink.engine import threads
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.iterative.accuracy import Estimator
from mlmshrink.engine.iterative.krylov import conjugate_gradients, inverse_root_times
from mlmshrink.engine.iterative.lanes import in_lanes
from mlmshrink.engine.iterative.probes import Additions
from mlmshrink.engine.iterative.remainder import Passes, Remainder
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts, Pair
from mlmshrink.engine.solver import TOLERANCE, NumericalError, Solver
from mlmshrink.engine.sparse.pattern import analyse
from mlmshrink.engine.sparse.schedule import Plan

# The residual of a solve, over its right side. Forms have the square of that error.
_TOLERANCE = 1e-8
# So many columns of the inverse cost about as much as a new plan and its probes.
_FEW_COLUMNS = 100


def work_of_passes(entries: int, columns: int) -> float:
    """All passes at one Λ over a core's entries, in floating-point operations at BLAS speed."""
    return 6e3 * entries + 1.2e5 * columns


class IterativePlan:
    """The incomplete factor's plan, and the passes if it leaves a remainder.

    Attributes
    ----------
    standard
        Takes Λ to columns that are orthonormal over the rows, whatever their working basis.
    """

    name = "iterative"

    def __init__(
        self, layout: Layout, edges: dict[Pair, Ints], squares: Floats, clusters: list[Ints]
    ) -> None:
        self.layout, self.edges, self.squares, self.clusters = layout, edges, squares, clusters
        self.standard = np.linalg.cholesky(squares).T
        pattern = analyse(layout, edges, clusters=clusters)
        passes, self.factor = pattern.core and Passes(pattern), Plan(pattern)
        self.passes = passes if passes and passes.entries else None
        self.work = pattern.work
        if self.passes:
            self.work += work_of_passes(self.passes.entries, len(self.passes.effects))

    def solver(self, products: Blocks | CrossProducts, lambdas: Floats) -> "Iterative":
        """C for these blocks of Z'WZ, at a batch of Λ."""
        return Iterative(self, products, lambdas)


class Iterative(Solver):
    """Works at ΛQ', for the rotation Q that makes the standardised Λ symmetric.

    So what the probes find depends on the covariance alone, and not on its root or the basis.
    """

    noise = _TOLERANCE

    def __init__(
        self, plan: IterativePlan, products: Blocks | CrossProducts, lambdas: Floats
    ) -> None:
        self._plan, self.layout, self._turn = plan, plan.layout, np.zeros(lambdas.shape)
        self._products, self._lambdas = products, lambdas
        standard = np.nan_to_num(plan.standard @ lambdas, posinf=0, neginf=0)
        for block in plan.layout.blocks:
            left, _, right = np.linalg.svd(standard[:, block, block])
            self._turn[:, block, block] = left @ right
        self._factor = plan.factor.solver(products, lambdas @ transposed(self._turn))
        passes, values = plan.passes, self._factor.values
        self._remainders = [Remainder(passes, member) for member in values] if passes else []
        # Blocks alone come from weights that move, and then the rows' leverages will be wanted.
        self._with_edges = isinstance(products, Blocks)
        self._is_refined, self._finished = False, True

    def _by_factor(self, vectors: Floats, *, transpose: bool) -> Floats:
        """Overwrite vectors with L⁻¹ or L⁻ᵀ times each, side by side on a large design."""
        passes = self._plan.passes
        shared = passes and len(passes.tasks) > 1 and len(vectors) == 1 and vectors.size
        parts = np.split(vectors, vectors.shape[1], axis=1) if shared else [vectors]
        threads.run_tasks(lambda i: self._factor.solve(parts[i], transpose=transpose), len(parts))
        return vectors

    def half_solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with (I - A)⁻¹L⁻¹ times each, and return a'C⁻¹b for each pair."""
        vectors[:] = self.layout.multiply(self._turn, vectors)
        products = row_products(self._by_factor(vectors, transpose=False), vectors)
        for member, remainder in enumerate(self._remainders):
            right = vectors[member][:, remainder.passes.effects]
            added, residual = np.empty((2, *right.shape))
            for part, lanes in in_lanes(right):
                found = conjugate_gradients(remainder, remainder.times(lanes), _TOLERANCE)
                added[part], residual[part] = (a.T[: len(right[part])] for a in found[:2])
                self._finished &= found.finished
            vectors[member][:, remainder.passes.effects] = solved = right + added
            more = right @ added.T + solved @ residual.T
            products[member] += (more + more.T) / 2
        return products

    def finish_solve(self, halves: Floats) -> Floats:
        """Multiply by L⁻ᵀ."""
        self._by_factor(halves, transpose=True)
        halves[:] = self.layout.multiply(self._turn, halves, transpose=True)
        return halves

    def solved(self, vectors: Floats) -> Floats:
        """Overwrite vectors with C⁻¹ times each."""
        self.half_solve(vectors)
        return self.finish_solve(vectors)

    def draws(self, normal: Floats) -> Floats:
        """L⁻ᵀ(I - A)^-½ is a root of the inverse."""
        for member, remainder in enumerate(self._remainders):
            for part, lanes in in_lanes(normal[member][:, remainder.passes.effects]):
                drawn = inverse_root_times(remainder, lanes, _TOLERANCE).T
                normal[member, part][:, remainder.passes.effects] = drawn[: part.stop - part.start]
        return self.finish_solve(normal)

    @cached_property
    def _estimators(self) -> list[Estimator]:
        edges = self._plan.edges if self._with_edges else {}
        pairs = zip(self._remainders, self._factor.inverse_squares, strict=False)
        return [Estimator(remainder, squares, edges) for remainder, squares in pairs]

    @cached_property
    def _refinements(self) -> list[tuple[Additions, NumericalError]]:
        return [estimator.refine() for estimator in self._estimators]

    @property
    def _additions(self) -> list[Additions]:
        if self._is_refined:
            return [additions for additions, _ in self._refinements]
        return [estimator.rough for estimator in self._estimators]

    @cached_property
    def _known(self) -> Solver:
        """The factor, for its share of the inverse.

        A leaf's error can nearly cancel its neighbour's, as a worker's does their only firm's.
        The probes' errors then cancel too only if both blocks rest on one estimate of the core's.
        """
        if not (self._is_refined and self._remainders):
            return self._factor
        return self._factor.with_leaves_seeing(np.array([a.in_clusters for a in self._additions]))

    @cached_property
    def log_determinant(self) -> Floats:  # type: ignore[override]
        """That of the incomplete factor, and the probes' estimate of the rest."""
        return self._factor.log_determinant + ([a.log_determinant for a in self._additions] or 0)

    def slack(self, gains: Floats) -> Floats:
        """The probes of the value and of the gradient err apart, by a share of a standard error."""
        along = 4 * TOLERANCE.estimates * np.sqrt(np.abs(gains))
        return np.fmin([estimator.doubt for estimator in self._estimators] or 0.0, along)

    @cached_property
    def inverse_squares(self) -> Floats:
        """All levels' k × k blocks of C⁻¹, as the layout's ``squares`` lays them out."""
        added = np.array([a.squares for a in self._additions] or 0.0)
        blocks = self.layout.level_blocks(self._known.inverse_squares + added)
        turned = Blocks(tuple(blocks), {}).sandwiched(self.layout, self._turn).within
        return np.concatenate([b.reshape(len(b), -1) for b in turned], axis=1)

    @cached_property
    def inverse_between(self) -> dict[Pair, Floats]:
        """For each pair of factors, its edges' blocks of C⁻¹, as batch × k × k × edges."""
        if not self._with_edges:
            return self._copy(_with_edges=True).inverse_between
        between = {
            pair: blocks + np.array([a.between[pair] for a in self._additions] or 0.0)
            for pair, blocks in self._known.inverse_between.items()
        }
        return Blocks((), between).sandwiched(self.layout, self._turn).between

    def inverse_at(self, f: int, g: int, left: Ints, right: Ints) -> Floats:
        """Many pairs of levels are probed as edges without weight, whatever their number."""
        plan, levels = self._plan, self.layout.levels[g]
        if f >= g or min(len(np.unique(left)), len(np.unique(right))) <= _FEW_COLUMNS:
            return super().inverse_at(f, g, left, right)
        keys, places = rank_keys(left * levels + right, self.layout.levels[f] * levels)
        edges = plan.edges | {(f, g): np.c_[np.array(np.divmod(keys, levels)), plan.edges[f, g]]}
        blocks = self._products.between[f, g]
        blocks = np.concatenate([np.zeros((*blocks.shape[:-1], len(keys))), blocks], axis=-1)
        products = Blocks(self._products.within, self._products.between | {(f, g): blocks})
        wider = IterativePlan(self.layout, edges, plan.squares, plan.clusters)
        return wider.solver(products, self._lambdas).refined.inverse_between[f, g][..., places]

    @cached_property
    def refined(self) -> "Iterative":
        """The same, with the log determinant and each level's block within the tolerances."""
        if self._is_refined:
            return self
        return self._copy(_is_refined=True, _estimators=self._estimators)

    @property
    def error(self) -> NumericalError:
        """That of the first member's `refined` results."""
        if not self._finished:
            return NumericalError(np.inf, np.inf, np.inf)
        found = self.refined._refinements
        return found[0][1] if found else NumericalError(0.0, 0.0, 0.0)
