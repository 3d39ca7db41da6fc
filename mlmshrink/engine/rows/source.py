"""The pass over some rows in a given basis. What it finds adds up over sets of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.basis import Basis
from mlmshrink.engine.rows.crossproducts import CrossProducts, Incidence, Pair, cross_products
from mlmshrink.limits import require_memory


class Totals(NamedTuple):
    """Sums over rows.

    Attributes
    ----------
    counts
        The rows in each level of each factor.
    columns, squares
        Unweighted: of the working columns, and of their products. The second is empty if there
        are no weights, since ``products`` then has the same.
    scalars
        Of one, of y less its typical value and its square, and of log w, 1/w and w.
    """

    products: CrossProducts
    counts: tuple[Ints, ...]
    columns: Floats
    squares: Floats
    scalars: Floats


@dataclass
class RowSource:
    """Rows in memory.

    Attributes
    ----------
    build
        Makes a new array of one of the ``chunks``, as columns × rows: the K random columns, X, y.
    constant
        Among those columns, the ones that add up to one within their block or within X.
    codes
        Each row's level of each factor.
    has_response
        If not, y is zero in every row, and is not refused for being fitted perfectly.
    robust
        Whether to centre on medians. An outlier may come to weigh nothing in a generalized model,
        and would leave the other rows far from a mean.
    """

    layout: Layout
    chunks: Sequence[slice]
    build: Callable[[slice], Floats]
    constant: Flags
    codes: Sequence[Ints]
    weights: Floats | None
    has_response: bool = True
    robust: bool = False
    # The first chunk, from when it is sampled until a pass takes it and overwrites it.
    _sampled: list[Floats] = field(init=False, default_factory=list)

    def sample(self) -> Floats:
        """Some columns × rows to centre on, which are valid until the next pass."""
        self._sampled = [columns := self.build(self.chunks[0])]
        if not self.robust:
            return columns
        ordered = np.sort(columns[:, :: columns.shape[1] // 200 + 1])
        return ordered[:, (ordered.shape[1] - 1) // 2 : ordered.shape[1] // 2 + 1]

    @cached_property
    def _incidence(self) -> Incidence:
        return Incidence.of(self.codes, self.layout.levels)

    def totals(self, basis: Basis) -> Totals:
        """The sums over all rows of the working columns and their products, in one pass."""
        size, weights = len(self.constant), self.weights
        n_fixed, count = len(basis.kept), self.chunks[-1].stop
        require_products_memory(self.layout, self._incidence.edges, n_fixed)
        sums, squares = np.zeros(size), np.zeros((0, 0) if weights is None else (size, size))
        scalars = np.array([count, 0, 0, 0, count, count], float)
        if weights is not None:
            scalars[3:] = np.log(weights).sum(), (1 / weights).sum(), weights.sum()

        def chunks() -> Iterator[tuple[slice, Floats]]:
            for rows in self.chunks:
                columns = self._sampled.pop() if self._sampled else self.build(rows)
                gaps = columns[-1] - basis.typical_response
                scalars[1] += gaps.sum()
                scalars[2] += gaps.dot(gaps)
                basis.apply(columns)
                sums[:] += columns.sum(axis=1)
                if weights is not None:
                    squares[:] += row_products(columns[None], columns[None])[0]
                    columns *= np.sqrt(weights[rows])
                yield rows, columns[: self.layout.n_columns + n_fixed]

        products = cross_products(chunks(), self._incidence, self.layout, n_fixed)
        return Totals(products, tuple(map(np.bincount, self.codes)), sums, squares, scalars)

    def part(self, basis: Basis, part: slice) -> Iterator[Floats]:
        """Chunks of columns × rows with the weighted cross-products of some working columns."""
        for rows in self.chunks:
            basis.apply(columns := self.build(rows))
            yield columns[part] * (1 if self.weights is None else np.sqrt(self.weights[rows]))


def require_products_memory(layout: Layout, edges: dict[Pair, Ints], n_fixed: int) -> None:
    """Refuse a fit without room for its copies of the cross-products and its work vectors."""
    widths = layout.widths
    between = sum(widths[f] * widths[g] * ends.shape[1] for (f, g), ends in edges.items())
    vectors = 3 * (n_fixed + max(widths, default=0)) + layout.n_parameters
    require_memory(
        8 * (vectors * layout.n_effects + 3 * between),
        f"A fit with {layout.n_effects:,} random effects and {n_fixed - 1:,} fixed ones",
        "Remove fixed terms or random slopes, or fit a subset.",
    )
