"""From rows to a criterion: the working basis, the cross-products and the symbolic analysis."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.basis import Basis, well_conditioned
from mlmshrink.engine.criterion import Criterion
from mlmshrink.engine.crossproducts import CrossProducts, Pair
from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows import Totals, Working
from mlmshrink.engine.sparse.pattern import Pattern, analyse


class Source(Protocol):
    """Rows, wherever they are. `RowSource` describes the members."""

    @property
    def layout(self) -> Layout: ...  # noqa: D102

    @property
    def constant(self) -> Flags: ...  # noqa: D102

    def sample(self) -> Floats: ...  # noqa: D102

    def totals(self, working: Working) -> Totals: ...  # noqa: D102

    def part(self, working: Working, part: slice) -> Iterable[Floats]: ...  # noqa: D102


class Spread(NamedTuple):
    """Unweighted: the means of the K working columns, the response's sd and the mean weight."""

    random_means: Floats
    response_sd: float
    mean_weight: float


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

    @cached_property
    def pattern(self) -> Pattern:
        """The symbolic analysis."""
        return analyse(self.layout, self.products.edges)

    def with_pattern(self, pattern: Pattern) -> "Problem":
        """Itself, spared the analysis of edges that another problem has too."""
        vars(self)["pattern"] = pattern
        return self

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
        sizes = np.abs(contrasts) @ np.abs(self.null_space)
        return (np.abs(contrasts @ self.null_space) <= 1e-6 * sizes).all(axis=1)

    @property
    def of_single_rows(self) -> Flags:
        """The factors with a level for each row, whose effects are part of the residual."""
        return np.array(self.layout.levels) == self.nobs

    @property
    def log_rescaling(self) -> float:
        """The log determinant of the map from the user's columns of X to the working ones."""
        return float(np.log(np.abs(self.fixed_map.diagonal())).sum())

    def criterion(self, *, reml: bool, scale: float | None) -> Criterion:
        """The criterion as it would be on the user's own columns."""
        constant = -self.log_weights - 2 * reml * self.log_rescaling
        return Criterion(self.products, self.pattern, self.nobs, reml, scale, constant)


def reduce_rows(source: Source) -> Problem:
    """Form the cross-products, in a basis that keeps their digits."""
    layout, constant, sample = source.layout, source.constant, source.sample()
    width = layout.n_columns
    parts = [*(b for b in layout.blocks if b.stop - b.start > 1), slice(width, len(constant))]
    bases = [Basis.centring(sample[part], constant[part]) for part in parts]
    totals = source.totals(working := Working(parts, bases, sample[-1, 0]))
    gram = totals.products.random_gram(layout)
    _require_nonzero(layout, gram)
    grams = [*(gram[part, part] for part in parts[:-1]), totals.products.fixed]
    if not all(sound := [well_conditioned(square) for square in grams]):
        bases = [
            basis
            if is_sound
            else basis.orthonormalised(source.part(working, part), response=part is parts[-1])
            for part, basis, is_sound in zip(parts, bases, sound, strict=True)
        ]
        _require_full_rank(layout, parts, bases)
        totals = source.totals(working._replace(bases=bases))
        gram = totals.products.random_gram(layout)

    products, counts, sums, squares, (nobs, gaps, gap_squares, logs, inverses, weights) = totals
    kept = slice(width, width + len(bases[-1].kept) - 1)
    if not squares.any():
        squares[:width, :width], squares[kept, kept] = gram, products.fixed[:-1, :-1]
    random_map = np.eye(width)
    for part, basis in zip(parts[:-1], bases, strict=False):
        random_map[part, part] = basis.matrix
    response_sd = float(max(gap_squares - gaps**2 / nobs, 0) / max(nobs - 1, 1)) ** 0.5
    return Problem(
        layout=layout,
        products=products,
        fixed_map=bases[-1].matrix,
        random_map=random_map,
        kept=bases[-1].kept[:-1],
        null_space=bases[-1].null_space[:-1],
        counts=counts,
        nesting=nesting_of(layout, products.edges),
        mean_squares=squares[:width, :width] * layout.in_block / nobs,
        fixed_means=sums[kept] / nobs,
        fixed_squares=squares[kept, kept] / nobs,
        nobs=int(nobs),
        log_weights=float(logs),
        mean_inverse_weight=float(inverses / nobs),
        spread=Spread(sums[:width] / nobs, response_sd, float(weights / nobs)),
    )


def nesting_of(layout: Layout, edges: dict[Pair, Ints]) -> Flags:
    """A factor is nested in another if each of its levels has one edge to it."""
    within = np.eye(len(layout.levels), dtype=bool)
    for (f, g), ends in edges.items():
        within[f, g], within[g, f] = (ends.shape[1] == layout.levels[own] for own in (f, g))
    return within


def _require_nonzero(layout: Layout, gram: Floats) -> None:
    if not gram.diagonal().all():
        raise Unidentified("collinear", [int(gram.diagonal().argmin())])


def _require_full_rank(layout: Layout, parts: list[slice], bases: list[Basis]) -> None:
    for part, basis in zip(parts[:-1], bases, strict=False):
        if dropped := sorted(set(range(len(basis.shift))) - set(basis.kept)):
            raise Unidentified("collinear", [part.start + column for column in dropped])
    if len(bases[-1].shift) - 1 not in bases[-1].kept:
        raise PerfectFit("fixed")
