"""A dense triangular D for each series. Series with the same places and strata share theirs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mlmshrink.arrays import Floats, Ints, diagonals, offsets, rank_keys, run_sizes, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.residuals.series import (
    Positions,
    Series,
    Term,
    Whitening,
    numbered,
    patterns,
    series_bounds,
)
from mlmshrink.limits import MAX_VISITS, require_memory

# About this many arrays have a number for each pair of rows in a series.
_COPIES = 12


class Stack(NamedTuple):
    """The series of one length, which follow each other pattern by pattern.

    Attributes
    ----------
    pattern, starts
        Each series' pattern, and each pattern's first series.
    entries
        Patterns × length × length: which of R's distinct entries each one is.
    counts
        How many series each pattern stands for.
    """

    rows: slice
    pattern: Ints
    starts: Ints
    entries: Ints
    counts: Floats

    def of(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of columns × rows as series × columns × length."""
        shape = len(values), len(self.pattern), self.entries.shape[1]
        return values[:, self.rows].reshape(shape).swapaxes(0, 1)

    def products(self, left: Floats, right: Floats) -> Floats:
        """Patterns × length × length: outer products, summed over the columns and the series."""
        return np.add.reduceat(transposed(self.of(left)) @ self.of(right), self.starts)


class Entries(NamedTuple):
    """The distinct entries of R: a row at each end, and whether those are one row."""

    first: Ints
    second: Ints
    diagonal: Ints


class Grid(NamedTuple):
    """Series padded to all of a few *visits*, which are the combinations of a place and a stratum.

    Attributes
    ----------
    rows, pairs
        Where each row is in series × visits, and each pattern's R in patterns × visits × visits.
    entries
        Visits × visits: which of R's distinct entries each pair has. Any, if no series has both.
    starts, counts
        Each pattern's first series, and how many it stands for.
    """

    rows: Ints
    pairs: Ints
    entries: Ints
    starts: Ints
    counts: Floats


class Blocks(Series):
    """Series with any correlation, at a cost in proportion to the cubes of their lengths."""

    def _sorted(self, positions: Positions) -> Ints:
        cells = numbered(*positions.places, positions.strata)
        order = np.argsort(positions.series * (cells.max() + 1) + cells, kind="stable")
        bounds = series_bounds(positions.series[order])
        what = f"A correlation matrix for series of up to {run_sizes(bounds).max():,} rows"
        pairs = float((run_sizes(bounds) ** 2).sum())
        require_memory(8 * _COPIES * pairs, what, "Split them with within=, or use AR1.")
        self._by_length = []
        for rows, pattern in patterns(bounds, cells[order]):
            ranks = np.argsort(pattern, kind="stable")
            self._by_length.append((order[rows[ranks]], pattern[ranks]))
        order = np.concatenate([rows for rows, _ in self._by_length], axis=None)
        self._cell = cells[order]
        return order

    def _cells(self) -> Ints:
        return self._cell

    @cached_property
    def layout(self) -> tuple[list[Stack], Entries]:
        """The stacks, and the entries that their matrices are made of."""
        count, stacks, first = self._cell.max() + 1, [], 0
        for rows, pattern in self._by_length:
            span, starts = slice(first, first := first + rows.size), series_bounds(pattern)[:-1]
            cells = self._cell[span].reshape(rows.shape)[starts, :, None]
            low, high = np.minimum(cells, cells.mT), np.maximum(cells, cells.mT)
            counts = np.add.reduceat(self.repeats[span][:: rows.shape[1]], starts)
            keys = 2 * (low * count + high) + np.eye(rows.shape[1], dtype=int)
            stacks.append(Stack(span, pattern, starts, keys, counts))
        keys, numbers = rank_keys(np.concatenate([s.entries for s in stacks], None), 2 * count**2)
        for stack in stacks:
            own, numbers = np.split(numbers, [stack.entries.size])
            stack.entries[:] = own.reshape(stack.entries.shape)
        row_of = np.empty(count, int)
        row_of[self._cell] = np.arange(len(self._cell))
        return stacks, Entries(row_of[keys // 2 // count], row_of[keys // 2 % count], keys % 2)

    @cached_property
    def ends(self) -> tuple[Floats, Floats, Floats]:
        """The places at both ends of each entry, and the matrix from ψ to the log of their sds."""
        (first, second, _), (places, _, strata) = self.layout[1], self.positions
        what = (
            f"The derivatives of {len(first):,} covariances in {self.structure.size:,} parameters"
        )
        require_memory(48 * len(first) * self.structure.size, what, "Merge levels of variance_by=.")
        log_sds = self.structure.log_sds
        return places[:, first], places[:, second], log_sds[strata[first]] + log_sds[strata[second]]

    @cached_property
    def by_entry(self) -> tuple[Ints, Ints, Ints]:
        """R in compressed sparse rows: its columns, its entries, and where each row starts."""
        rows, entries, lengths = [], [], run_sizes(self.bounds)
        for stack in self.layout[0]:
            own = np.arange(stack.rows.start, stack.rows.stop).reshape(len(stack.pattern), 1, -1)
            rows.append(own.repeat(own.shape[2], axis=1))
            entries.append(stack.entries[stack.pattern])
        starts = offsets(lengths.repeat(lengths))
        return np.concatenate(rows, None), np.concatenate(entries, None), starts

    @cached_property
    def grid(self) -> Grid | None:
        """The series on their visits, unless those are many or a series has one twice."""
        (stacks, ends), cell, lengths = self.layout, self._cell, run_sizes(self.bounds)
        first, second, visits = cell[ends.first], cell[ends.second], cell.max() + 1
        if visits > MAX_VISITS or ((first == second) != ends.diagonal).any():
            return None
        entries = np.zeros((visits, visits), int)
        entries[first, second] = entries[second, first] = np.arange(len(first))
        pairs, starts, done = [], [], 0
        for stack in stacks:
            cells = stack.of(cell[None])[stack.starts]
            numbers = np.arange(done, done := done + len(cells))[:, None, None]
            pairs.append((numbers * visits + cells.mT) * visits + cells)
            starts.append(self.bounds.searchsorted(stack.rows.start) + stack.starts)
        rows = np.arange(len(lengths)).repeat(lengths) * visits + cell
        counts = np.concatenate([stack.counts for stack in stacks])
        return Grid(rows, np.concatenate(pairs, None), entries, np.concatenate(starts), counts)

    def at(self, psi: Floats) -> "Block":  # noqa: D102
        return Block(self, psi)

    def guess(self, residuals: Floats) -> Floats:  # noqa: D102
        (stacks, entries), (first, second, _) = self.layout, self.ends
        sums, counts = np.zeros((2, len(entries.first)))
        for stack in stacks:
            numbers, products = stack.entries.ravel(), stack.products(residuals, residuals)
            sums += np.bincount(numbers, products.ravel(), len(sums))
            counts += np.bincount(numbers, stack.counts.repeat(stack.entries[0].size), len(sums))
        used = (entries.diagonal == 0) & (counts > 0)
        pairs = first[:, used], second[:, used], sums[used] / counts[used], counts[used] / 2
        return self.structure.correlation.guess(*pairs)


class Block(Whitening):
    """The inverse of the Cholesky factor of each pattern's R."""

    def __init__(self, series: Blocks, psi: Floats) -> None:
        self.series, (self._stacks, entries) = series, series.layout
        correlation, (first, second, log_sds) = series.structure.correlation, series.ends
        self._x, self._sds = psi[: correlation.size], np.exp(log_sds @ psi)
        correlations = correlation.between(self._x[None], first, second)[0]
        self._values = np.where(entries.diagonal, 1, correlations) * self._sds

    @cached_property
    def roots(self) -> list[Floats]:
        """For each stack, its patterns' D."""
        return [inverse_cholesky(self._values[stack.entries]) for stack in self._stacks]

    @cached_property
    def _each(self) -> list[Floats]:
        return self._for_series(self.roots)

    @property
    def log_determinant(self) -> float:  # noqa: D102
        pairs = zip(self._stacks, self.roots, strict=True)
        return -2 * sum(float((s.counts @ np.log(diagonals(roots))).sum()) for s, roots in pairs)

    def _for_series(self, matrices: Sequence[Floats]) -> list[Floats]:
        return [
            each if len(each) in (1, len(stack.pattern)) else each[stack.pattern]
            for stack, each in zip(self._stacks, matrices, strict=True)
        ]

    def _times(self, matrices: Sequence[Floats], values: Floats, transpose: bool) -> Floats:
        result = np.empty(values.shape)
        for stack, each in zip(self._stacks, matrices, strict=True):
            np.matmul(stack.of(values), each if transpose else transposed(each), stack.of(result))
        return result

    def whiten(self, own: Floats, passed: Floats | None = None) -> Floats:  # noqa: D102
        return self._times(self._each, own, False)

    def transposed(self, values: Floats) -> Floats:  # noqa: D102
        return self._times(self._each, values, True)

    def unwhiten(self, values: Floats, *, transpose: bool = False) -> Floats:  # noqa: D102
        return self._times(
            self._for_series(list(map(np.linalg.inv, self.roots))), values, transpose
        )

    def entries(self) -> list[tuple[Ints, Floats]]:  # noqa: D102
        rows = np.arange(len(self.series.order))
        weights = np.zeros((self.roots[-1].shape[1], len(rows)))
        for stack, roots in zip(self._stacks, self._each, strict=True):
            later, earlier = np.tril_indices(roots.shape[1])
            stack.of(weights)[:, later - earlier, later] = roots[:, later, earlier]
        return [(np.where(values, rows - lag, rows), values) for lag, values in enumerate(weights)]

    @cached_property
    def jacobian(self) -> Floats:
        """Entries × ψ."""
        series, (first, second, log_sds) = self.series, self.series.ends
        slopes = series.structure.correlation.slopes(self._x, first, second)
        jacobian = self._values[:, None] * log_sds
        jacobian[:, : len(slopes)] = (slopes * (self._sds * (1 - series.layout[1].diagonal))).T
        return jacobian

    def in_entries(self, terms: Sequence[Term]) -> Floats:
        """The gradient in R's entries, D'(I - Σ whitened columns × weights)D for each series."""
        gradient = np.zeros(len(self._values))
        for stack, roots in zip(self._stacks, self.roots, strict=True):
            inner = stack.counts[:, None, None] * np.eye(roots.shape[1])
            for _, white, weights in terms:
                inner -= stack.products(white, weights)
            in_matrices = transposed(roots) @ inner @ roots
            gradient += np.bincount(stack.entries.ravel(), in_matrices.ravel(), len(gradient))
        return gradient

    def gradient(self, terms: Sequence[Term]) -> Floats:  # noqa: D102
        return self.in_entries(terms) @ self.jacobian

    def changes(self, directions: Floats, values: Floats) -> Floats:  # noqa: D102
        slopes, result = self.jacobian @ directions.T, np.empty((len(directions), *values.shape))
        if len(values) > 1:
            for out, change in zip(result, slopes.T, strict=True):
                pairs = zip(self._stacks, self.roots, strict=True)
                white = [
                    roots @ change[stack.entries] @ transposed(roots) for stack, roots in pairs
                ]
                out[:] = self._times(self._for_series(white), values, True)
            return result
        # One column meets each row's entries once, for all directions together.
        rows, *places = self.series.by_entry
        shape = values.shape[1], len(slopes)
        gathered = sparse.csr_array((self.transposed(values)[0].take(rows), *places), shape=shape)
        return self.whiten((gathered @ slopes).T)[:, None]
