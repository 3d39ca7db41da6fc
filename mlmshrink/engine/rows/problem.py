"""From rows to a criterion: the working basis, the cross-products and the symbolic analysis."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.choice import plan_for
from mlmshrink.engine.faults import Unidentified
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.rows.basis import Basis, well_conditioned
from mlmshrink.engine.rows.crossproducts import CrossProducts, Pair, nesting_of
from mlmshrink.engine.rows.source import Totals
from mlmshrink.engine.solver import SolverPlan


class Source(Protocol):
    """Rows, wherever they are. `RowSource` describes the members."""

    @property
    def layout(self) -> Layout: ...  # noqa: D102

    @property
    def constant(self) -> Flags: ...  # noqa: D102

    @property
    def has_response(self) -> bool: ...  # noqa: D102

    def sample(self) -> Floats: ...  # noqa: D102

    def totals(self, basis: Basis) -> Totals: ...  # noqa: D102

    def part(self, basis: Basis, part: slice) -> Iterable[Floats]: ...  # noqa: D102


class Spread(NamedTuple):
    """Unweighted: the means of the K working columns, the response's sd and the mean weight."""

    random_means: Floats
    response_sd: float
    mean_weight: float


def obey(relations: Floats, contrasts: Floats) -> Flags:
    """Which rows have no product with any column of the relations, but for rounding."""
    sizes = np.abs(contrasts) @ np.abs(relations)
    return (np.abs(contrasts @ relations) <= 1e-6 * sizes).all(axis=1)


@dataclass(frozen=True)
class Problem:
    """All that a linear mixed model needs of its rows.

    Attributes
    ----------
    fixed_map, random_map
        Take coefficients of the working columns to those of the user's: of the ``kept`` columns
        of X followed by y, and of the K random columns.
    null_space
        For each aliased column of X, a combination of X's columns that is zero in every row.
    counts
        The rows in each level of each factor.
    nesting
        Whether two rows in one group of the i-th factor are always in one group of the j-th.
    mean_squares
        The unweighted mean over the rows of the products of each block's working columns.
    fixed_means, fixed_squares
        The same means of X's working columns and of their products.
    log_weights, mean_inverse_weight
        The sum of log w and the mean of 1/w. In a generalized model the second is the residual
        variance on the scale of the link.
    spread
        What the default priors are scaled by. A fit saved in format 1 without its rows has none.
    known_plan
        The symbolic analysis, if another problem with the same edges has already paid for it.
    solver
        Otherwise the solver to plan for, or "auto".
    """

    layout: Layout
    products: CrossProducts
    fixed_map: Floats
    random_map: Floats
    kept: Ints
    null_space: Floats
    counts: tuple[Ints, ...]
    nesting: Flags
    mean_squares: Floats
    fixed_means: Floats
    fixed_squares: Floats
    nobs: int
    log_weights: float
    mean_inverse_weight: float
    spread: Spread | None
    known_plan: SolverPlan | None = None
    solver: str = "auto"

    @cached_property
    def plan(self) -> SolverPlan:
        """The choice of a solver, and its symbolic analysis."""
        return self.known_plan or self.plan_for(self.products.edges)

    def plan_for(self, edges: dict[Pair, Ints]) -> SolverPlan:
        """The same for other edges between these levels."""
        return plan_for(self.layout, edges, self.mean_squares, self.solver)

    def with_plan(self, plan: SolverPlan) -> "Problem":
        """The same problem, spared the analysis of edges that another problem has too."""
        return replace(self, known_plan=plan)

    def edge_numbers(self, f: int, g: int, left: Ints, right: Ints) -> Ints:
        """The edge that joins each pair of levels of two factors, or -1 if they share no row."""
        keys, wanted = self._edge_keys[f, g], self._key(f, g, left, right)
        places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where((keys[places] == wanted) & (left >= 0) & (right >= 0), places, -1)

    @cached_property
    def _edge_keys(self) -> dict[Pair, Ints]:
        return {
            (f, g): self._key(f, g, ends[0], ends[1])
            for (f, g), ends in self.products.edges.items()
        }

    def _key(self, f: int, g: int, left: Ints, right: Ints) -> Ints:
        """Edges are sorted by the level of the finer factor, and then by that of the other."""
        levels = self.layout.levels
        return left * levels[g] + right if levels[f] >= levels[g] else right * levels[f] + left

    def estimable(self, contrasts: Floats) -> Flags:
        """Which rows, over all of X's columns, obey every relation that the fitted rows do."""
        return obey(self.null_space, contrasts)

    @property
    def of_single_rows(self) -> Flags:
        """The factors with a level for each row, whose effects are part of the residual."""
        single = np.array(self.layout.levels) == self.nobs
        single[self.layout.linked] = False
        return np.asarray(single)

    @property
    def log_rescaling(self) -> float:
        """The log determinant of the map from the user's columns of X to the working ones."""
        return float(np.log(np.abs(self.fixed_map.diagonal())).sum())

    def criterion(self, *, reml: bool, scale: float | None) -> Criterion:
        """The criterion as it would be on the user's columns."""
        constant = -self.log_weights - 2 * reml * self.log_rescaling
        return Criterion(self.products, self.plan, self.nobs, reml, scale, constant)


def reduce_rows(source: Source, solver: str = "auto") -> Problem:
    """Form the cross-products, in a basis that keeps their digits."""
    layout, constant = source.layout, source.constant
    random, fixed = slice(layout.n_columns), slice(layout.n_columns, len(constant))
    basis = Basis.centring(source.sample(), constant, [*layout.blocks, fixed])
    totals = source.totals(basis)
    gram = totals.products.part_grams(layout)
    # An absent y is given one row to itself, so that X does not fit it.
    gram[-1, -1] += not source.has_response
    if not well_conditioned(gram):
        basis = _orthonormalised(source, basis, gram)
        totals = source.totals(basis)
        gram = totals.products.part_grams(layout)

    products, counts, sums, squares, scalars = totals
    nobs, gaps, gap_squares, logs, inverses, weights = scalars.tolist()
    means, squares = sums / nobs, squares if squares.size else gram
    kept = slice(fixed.start, len(gram) - 1)
    response_sd = (max(gap_squares - gaps**2 / nobs, 0) / max(nobs - 1, 1)) ** 0.5
    return Problem(
        layout=layout,
        products=products,
        fixed_map=basis.matrix[fixed, fixed].take(basis.kept, 0).take(basis.kept, 1),
        random_map=basis.matrix[random, random].copy(),
        kept=basis.kept[:-1],
        null_space=basis.null_space[:-1],
        counts=counts,
        nesting=nesting_of(layout, products.edges),
        mean_squares=squares[random, random] * layout.in_block / nobs,
        fixed_means=means[kept],
        fixed_squares=squares[kept, kept] / nobs,
        nobs=int(nobs),
        log_weights=logs,
        mean_inverse_weight=inverses / nobs,
        spread=Spread(means[random], response_sd, weights / nobs),
        solver=solver,
    )


def _orthonormalised(source: Source, centred: Basis, gram: Floats) -> Basis:
    """Orthonormalise each block of Z, and [X y], if its part of ``gram`` has lost digits."""
    basis, width = centred, source.layout.n_columns
    if not (diagonal := gram.diagonal()[:width]).all():
        raise Unidentified("collinear", [int(diagonal.argmin())])
    for part in (*source.layout.blocks, fixed := slice(width, len(gram))):
        if not well_conditioned(gram[part, part]):
            chunks = source.part(centred, part)
            if part is fixed and not source.has_response:
                chunks = chain(chunks, [np.eye(len(gram) - width)[:, -1:]])
            basis = basis.orthonormalised(part, chunks)
    return basis
