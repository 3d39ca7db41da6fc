"""From rows to a criterion: the working basis, the cross-products and the symbolic analysis."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.basis import Basis, well_conditioned
from mlmshrink.engine.criterion import Criterion
from mlmshrink.engine.crossproducts import CrossProducts, Incidence, Pair, cross_products
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.sparse.pattern import Pattern, analyse
from mlmshrink.limits import require_memory


@dataclass(frozen=True)
class RowSource:
    """The rows of a model.

    Attributes
    ----------
    build
        Makes a new array of one of the ``chunks``, as columns × rows: the K random columns, X, y.
    constant
        Among those columns, the ones that add up to one within their block or within X.
    codes
        Each row's level of each factor.
    """

    chunks: Sequence[slice]
    build: Callable[[slice], Floats]
    constant: Flags
    codes: Sequence[Ints]
    weights: Floats | None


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
    def log_rescaling(self) -> float:
        """The log determinant of the map from the user's columns of X to the working ones."""
        return float(np.log(np.abs(self.fixed_map.diagonal())).sum())

    def criterion(self, *, reml: bool, scale: float | None) -> Criterion:
        """The criterion as it would be on the user's own columns."""
        constant = -self.log_weights - 2 * reml * self.log_rescaling
        return Criterion(self.products, self.pattern, self.nobs, reml, scale, constant)


def reduce_rows(source: RowSource, layout: Layout) -> Problem:
    """Form the cross-products, in a basis that keeps their digits."""
    width, weights = layout.n_columns, source.weights
    fixed = slice(width, len(source.constant))
    parts = [*(block for block in layout.blocks if block.stop - block.start > 1), fixed]
    sample = source.build(source.chunks[0])
    bases = [Basis.centring(sample[part], source.constant[part]) for part in parts]
    squares, sums = np.zeros((fixed.stop, fixed.stop)), np.zeros(fixed.stop)
    response, centre = np.zeros(2), sample[-1, 0]

    def working_chunks() -> Iterator[tuple[slice, Floats]]:
        squares[:] = sums[:] = response[:] = 0
        for rows in source.chunks:
            columns = source.build(rows)
            gaps = columns[-1] - centre
            response[:] += gaps.sum(), gaps @ gaps
            for part, basis in zip(parts, bases, strict=True):
                basis.apply(columns[part])
            sums[:] += columns.sum(axis=1)
            if weights is not None:
                squares[:] += row_products(columns[None], columns[None])[0]
                columns *= np.sqrt(weights[rows])
            yield rows, columns[: width + len(bases[-1].kept)]

    incidence = Incidence.of(source.codes, layout.levels)
    _require_memory(layout, incidence, fixed.stop - width)
    products = cross_products(working_chunks(), incidence, layout, len(bases[-1].kept))
    gram = products.random_gram(layout)
    _require_nonzero(layout, gram)
    grams = [*(gram[part, part] for part in parts[:-1]), products.fixed]
    if not all(sound := [well_conditioned(square) for square in grams]):
        bases = [
            basis
            if is_sound
            else basis.orthonormalised(
                (c[part] for _, c in working_chunks()), response=part is fixed
            )
            for part, basis, is_sound in zip(parts, bases, sound, strict=True)
        ]
        _require_full_rank(layout, parts, bases)
        products = cross_products(working_chunks(), incidence, layout, len(bases[-1].kept))
        gram = products.random_gram(layout)

    kept = slice(width, width + len(bases[-1].kept) - 1)
    if weights is None:
        squares[:width, :width], squares[kept, kept] = gram, products.fixed[:-1, :-1]
    random_map, nobs = np.eye(width), source.chunks[-1].stop
    for part, basis in zip(parts[:-1], bases, strict=False):
        random_map[part, part] = basis.matrix
    return Problem(
        layout=layout,
        products=products,
        fixed_map=bases[-1].matrix,
        random_map=random_map,
        kept=bases[-1].kept[:-1],
        null_space=bases[-1].null_space[:-1],
        counts=tuple(np.bincount(codes) for codes in source.codes),
        nesting=nesting_of(layout, incidence.edges),
        mean_squares=squares[:width, :width] * layout.in_block / nobs,
        fixed_means=sums[kept] / nobs,
        fixed_squares=squares[kept, kept] / nobs,
        nobs=nobs,
        log_weights=0.0 if weights is None else float(np.log(weights).sum()),
        mean_inverse_weight=1.0 if weights is None else float((1 / weights).mean()),
        spread=Spread(
            random_means=sums[:width] / nobs,
            response_sd=float((response[1] - response[0] ** 2 / nobs) / (nobs - 1)) ** 0.5,
            mean_weight=1.0 if weights is None else float(weights.mean()),
        ),
    )


def nesting_of(layout: Layout, edges: dict[Pair, Ints]) -> Flags:
    """A factor is nested in another if each of its levels has one edge to it."""
    within = np.eye(len(layout.levels), dtype=bool)
    for (f, g), ends in edges.items():
        within[f, g], within[g, f] = (ends.shape[1] == layout.levels[own] for own in (f, g))
    return within


def _require_memory(layout: Layout, incidence: Incidence, n_fixed: int) -> None:
    """The fit holds a few copies of the cross-products, and a vector for each parameter."""
    widths = layout.widths
    between = sum(widths[f] * widths[g] * ends.shape[1] for (f, g), ends in incidence.edges.items())
    vectors = 3 * (n_fixed + max(widths, default=0)) + layout.n_parameters
    require_memory(
        8 * (vectors * layout.n_effects + 3 * between),
        f"A fit with {layout.n_effects:,} random effects and {n_fixed - 1:,} fixed ones",
        "Remove fixed terms or random slopes, or fit a subset.",
    )


def _require_nonzero(layout: Layout, gram: Floats) -> None:
    if not gram.diagonal().all():
        raise Unidentified("collinear", [int(gram.diagonal().argmin())])


def _require_full_rank(layout: Layout, parts: list[slice], bases: list[Basis]) -> None:
    for part, basis in zip(parts[:-1], bases, strict=False):
        if dropped := sorted(set(range(len(basis.shift))) - set(basis.kept)):
            raise Unidentified("collinear", [part.start + column for column in dropped])
    if len(bases[-1].shift) - 1 not in bases[-1].kept:
        raise PerfectFit("fixed")
