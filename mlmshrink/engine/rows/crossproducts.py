"""The pass over the rows. Everything after it needs only the cross-products of [Z X y]."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, rank_keys
from mlmshrink.engine.congruence import congruence
from mlmshrink.engine.dense import row_products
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
        at = [columns.start for columns in layout.columns]
        return Blocks(
            tuple(congruence(outer, i, i, b) for i, b in zip(at, self.within, strict=False)),
            {(f, g): congruence(outer, at[f], at[g], b) for (f, g), b in self.between.items()},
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

    def part_grams(self, layout: Layout) -> Floats:
        """Block diagonal: the cross-products over all rows of each block of Z, then of [X y]."""
        width = layout.n_columns
        gram = np.zeros((width + len(self.fixed),) * 2)
        for columns, blocks in zip(layout.columns, self.within, strict=True):
            gram[columns, columns] = blocks.sum(axis=2) * layout.in_block[columns, columns]
        gram[width:, width:] = self.fixed
        return gram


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
    """The distinct pairs of a finer and a coarser factor's levels, sorted, and each row's."""
    parent = np.full(n_fine, -1)
    parent[fine] = coarse
    # A related level may have no rows.
    if (parent.take(fine) == coarse).all() and parent.min() >= 0:
        return np.array([np.arange(n_fine), parent]), fine
    keys, codes = rank_keys(fine * n_coarse + coarse, n_fine * n_coarse)
    return np.array(np.divmod(keys, n_coarse)), codes


def nesting_of(layout: Layout, edges: dict[Pair, Ints]) -> Flags:
    """Whether the i-th factor is nested in the j-th: each of its levels has one edge to it."""
    within = np.eye(len(layout.levels), dtype=bool)
    for (f, g), ends in edges.items():
        if f != g and f not in layout.shared and g not in layout.shared:
            within[f, g] = ends.shape[1] == layout.levels[f] and f not in layout.relations
            within[g, f] = ends.shape[1] == layout.levels[g] and g not in layout.relations
    return within


def cross_products(
    chunks: Iterable[tuple[slice, Floats]], incidence: Incidence, layout: Layout, n_fixed: int
) -> CrossProducts:
    """Sum over chunks of rows, each given as the weighted columns [Z X y] × rows.

    ``n_fixed`` counts the response too.
    """
    random = [range(columns.start, columns.stop) for columns in layout.columns]
    fixed = range(layout.n_columns, layout.n_columns + n_fixed)
    by_level = [_sums(n, z, [*z, *fixed]) for n, z in zip(layout.levels, random, strict=True)]
    by_edge = {
        (f, g): _sums(ends.shape[1], random[f], random[g])
        for (f, g), ends in incidence.edges.items()
    }
    gram = np.zeros((n_fixed, n_fixed))
    for rows, columns in chunks:
        fixed_columns = columns[None, fixed.start :]
        gram += row_products(fixed_columns, fixed_columns)[0]
        for total, codes in zip(by_level, incidence.codes, strict=True):
            _add_products(*total, codes[rows], columns)
        for pair, total in by_edge.items():
            _add_products(*total, incidence.edge_codes[pair][rows], columns)

    random_fixed, within = np.empty((n_fixed, layout.n_effects)), []
    for factor, width in enumerate(layout.widths):
        sums = by_level[factor][0].T
        layout.of_factor(random_fixed, factor)[:] = sums[width:]
        within.append(blocks := sums[:width].copy())
        for column in range(1, width):
            blocks[:column, column] = blocks[column, :column]
    between = {p: np.ascontiguousarray(total[0].transpose(1, 2, 0)) for p, total in by_edge.items()}
    return CrossProducts(gram, random_fixed, tuple(within), incidence.edges, between)


def _sums(groups: int, left: range, right: Sequence[int]) -> tuple[Floats, int, Ints]:
    """Zeros for groups × left × right columns, the first left column, and the right ones."""
    return np.zeros((groups, len(left), len(right))), left.start, np.array(right, np.uint32)


@kernel
def _add_products(sums: Floats, first_left: int, right: Ints, codes: Ints, columns: Floats) -> None:
    """Add each row's products to its group's, unless the right column precedes the left one."""
    # A few rows at a time, so that their sums stay in cache while the next rows' are fetched.
    width, n = sums.shape[1] * len(right), len(codes)
    share = (_ROWS_AT_A_TIME + width - 1) // width
    for first in range(0, n, _ROWS_AT_A_TIME):
        last = ahead = min(first + _ROWS_AT_A_TIME, n)
        for i in range(sums.shape[1]):
            for j in range(len(right)):
                for row in range(np.uint64(ahead), np.uint64(min(ahead + share, n))):
                    prefetch(sums, codes[row] * width)
                    prefetch(sums, codes[row] * width + width - 1)
                ahead += share
                a, b = np.uint32(first_left + i), right[j]
                if a <= b:
                    for row in range(np.uint64(first), np.uint64(last)):
                        sums[np.uint64(codes[row]), i, j] += columns[a, row] * columns[b, row]
