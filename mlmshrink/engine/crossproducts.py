"""The pass over the rows. Everything after it needs only the cross-products of [Z X y]."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints, rank_keys
from mlmshrink.engine.dense import row_products, sandwich
from mlmshrink.engine.jit import kernel, prefetch
from mlmshrink.engine.layout import Layout

Pair = tuple[int, int]

_ROWS_AT_A_TIME = 48


class Blocks(NamedTuple):
    """A symmetric q × q matrix, as `CrossProducts` keeps Z'WZ, with or without a batch axis."""

    within: tuple[Floats, ...]
    between: dict[Pair, Floats]

    def sandwiched(self, layout: Layout, outer: Floats) -> "Blocks":
        """A'BA, for a batch of K × K matrices A."""
        corners = [layout.corner(outer, factor) for factor in layout.factors]
        return Blocks(
            tuple(map(sandwich, corners, self.within, corners)),
            {(f, g): sandwich(corners[f], b, corners[g]) for (f, g), b in self.between.items()},
        )


@dataclass(frozen=True)
class CrossProducts:
    """Weighted cross-products, with Z'WZ kept as its nonzero blocks.

    Attributes
    ----------
    fixed
        ``[X y]'W[X y]``. This and the next have a batch axis if each member has its own y.
    random_fixed
        ``[X y]'WZ``.
    within
        For each factor, columns × columns × levels.
    edges
        For each pair of factors, the 2 × E levels that share a row. Correlated residuals also
        join the levels of neighbouring rows, which may be those of one factor.
    between
        For each pair of factors, columns × columns × E.
    """

    fixed: Floats
    random_fixed: Floats
    within: tuple[Floats, ...]
    edges: dict[Pair, Ints]
    between: dict[Pair, Floats]

    def mixed(self, mix: Floats) -> "CrossProducts":
        """With the combinations in the rows of ``mix`` in place of the columns of [X y]."""
        return replace(self, fixed=mix @ self.fixed @ mix.T, random_fixed=mix @ self.random_fixed)

    def random_gram(self, layout: Layout) -> Floats:
        """The K × K cross-products of each block's columns over all rows."""
        gram = np.zeros((layout.n_columns, layout.n_columns))
        for factor, blocks in enumerate(self.within):
            layout.corner(gram, factor)[:] = blocks.sum(axis=2)
        return gram * layout.in_block


@dataclass(frozen=True)
class Incidence:
    """The level of each factor and the edge of each pair of factors, for every row."""

    codes: Sequence[Ints]
    edges: dict[Pair, Ints]
    edge_codes: dict[Pair, Ints]

    @classmethod
    def of(cls, codes: Sequence[Ints], levels: Sequence[int]) -> "Incidence":
        """Find the pairs of levels that share a row."""
        edges, edge_codes = {}, {}
        for f, g in combinations(range(len(codes)), 2):
            fine, coarse = (f, g) if levels[f] >= levels[g] else (g, f)
            ends, edge_codes[f, g] = _edges(
                codes[fine], codes[coarse], levels[fine], levels[coarse]
            )
            edges[f, g] = ends if fine == f else ends[::-1]
        return cls(codes, edges, edge_codes)


def _edges(fine: Ints, coarse: Ints, n_fine: int, n_coarse: int) -> tuple[Ints, Ints]:
    parent = np.empty(n_fine, int)
    parent[fine] = coarse
    if np.array_equal(parent.take(fine), coarse):
        return np.stack([np.arange(n_fine), parent]), fine
    keys, codes = rank_keys(fine * n_coarse + coarse, n_fine * n_coarse)
    return np.stack(np.divmod(keys, n_coarse)), codes


def cross_products(
    chunks: Iterable[tuple[slice, Floats]], incidence: Incidence, layout: Layout, n_fixed: int
) -> CrossProducts:
    """Sum over chunks of rows, each given as the weighted columns [Z X y] × rows.

    ``n_fixed`` counts the response too.
    """
    random = [range(columns.start, columns.stop) for columns in layout.columns]
    fixed = range(layout.n_columns, layout.n_columns + n_fixed)
    by_level = [
        _GroupedSum(incidence.codes[f], layout.levels[f], random[f], [*random[f], *fixed])
        for f in layout.factors
    ]
    by_edge = {
        (f, g): _GroupedSum(incidence.edge_codes[f, g], ends.shape[1], random[f], random[g])
        for (f, g), ends in incidence.edges.items()
    }
    gram = np.zeros((n_fixed, n_fixed))
    for rows, columns in chunks:
        gram += row_products(columns[None, fixed.start :], columns[None, fixed.start :])[0]
        for total in (*by_level, *by_edge.values()):
            total.add(rows, columns)

    random_fixed = np.empty((n_fixed, layout.n_effects))
    within = []
    for factor, width in enumerate(layout.widths):
        sums = by_level[factor].result()
        within.append(np.ascontiguousarray(sums[:, :width]))
        layout.of_factor(random_fixed, factor)[:] = sums[:, width:].swapaxes(0, 1)
    between = {pair: np.ascontiguousarray(total.result()) for pair, total in by_edge.items()}
    return CrossProducts(gram, random_fixed, tuple(within), incidence.edges, between)


class _GroupedSum:
    """The products of each left column with each right column, summed within groups of rows."""

    def __init__(self, codes: Ints, groups: int, left: Sequence[int], right: Sequence[int]) -> None:
        self._codes = codes
        self._shape = (groups, len(left), len(right))
        self._pairs = np.array([(a, b) for a in left for b in right], dtype=np.uint32)
        self._sums = np.zeros((groups, len(self._pairs)))

    def add(self, rows: slice, columns: Floats) -> None:
        _add_products(self._sums, self._codes[rows], columns, self._pairs)

    def result(self) -> Floats:
        return self._sums.reshape(self._shape).transpose(1, 2, 0)


@kernel
def _add_products(sums: Floats, codes: Ints, columns: Floats, pairs: Ints) -> None:
    # A few rows at a time, so that their sums stay in cache while the next rows' are fetched.
    width, n = len(pairs), len(codes)
    share = (_ROWS_AT_A_TIME + width - 1) // width
    for first in range(0, n, _ROWS_AT_A_TIME):
        last = min(first + _ROWS_AT_A_TIME, n)
        for pair in range(width):
            for row in range(last + pair * share, min(last + (pair + 1) * share, n)):
                prefetch(sums, codes[row] * width)
                prefetch(sums, codes[row] * width + width - 1)
            left, right = pairs[pair, 0], pairs[pair, 1]
            for row in range(np.uint64(first), np.uint64(last)):
                sums[np.uint64(codes[row]), pair] += columns[left, row] * columns[right, row]
