"""Rows in the order of their series, and the interface of the matrix D that whitens them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from mlmshrink.arrays import Floats, Ints, rank_keys, run_sizes
from mlmshrink.engine.residuals.structure import Structure
from mlmshrink.limits import require_memory

# Series with one pattern are worth condensing from this many rows on, up to so many values each.
_MANY_ROWS, _MOST_VALUES = 100, 600


class Positions(NamedTuple):
    """Each row's place (as coordinates × rows), series and stratum."""

    places: Floats
    series: Ints
    strata: Ints

    def take(self, rows: Ints) -> "Positions":
        """Those of some rows."""
        return Positions._make(values.take(rows, axis=-1) for values in self)


class Columns(NamedTuple):
    """Columns × rows: what each row has in its own whitened row, and passes on to later ones.

    They differ only where a band splits a factor's columns between two levels.
    """

    own: Floats
    passed: Floats


# The criterion changes by twice the sum of some columns, times the change of D, times weights.
# A term has the columns, the whitened columns and the weights.
Term = tuple[Columns, Floats, Floats]


class Whitening(ABC):
    """D at one ψ. Its methods take and return columns × rows, in the order of the series."""

    @property
    @abstractmethod
    def log_determinant(self) -> float:
        """That of R. It is NaN if rounding has left R without a factor."""

    @abstractmethod
    def whiten(self, own: Floats, passed: Floats | None = None) -> Floats:
        """D times some columns."""

    @abstractmethod
    def transposed(self, values: Floats) -> Floats:
        """D' times some columns."""

    @abstractmethod
    def unwhiten(self, values: Floats, *, transpose: bool = False) -> Floats:
        """D⁻¹, or its transpose, times some columns."""

    @abstractmethod
    def entries(self) -> list[tuple[Ints, Floats]]:
        """The terms of each whitened row: the positions of the rows in it, and their weights."""

    def precisions(self) -> Floats:
        """The diagonal of R⁻¹."""
        return np.sum([np.bincount(rows, by**2, len(rows)) for rows, by in self.entries()], axis=0)

    @abstractmethod
    def gradient(self, terms: Sequence[Term]) -> Floats:
        """That in ψ, of log|R| plus a function of the whitened rows that changes by these terms."""

    def leverages(self, terms: Sequence[Term]) -> Floats:
        """The part of each row's own values in the sum of the whitened columns times weights."""
        parts = [(own * self.transposed(by)).sum(axis=0) for (own, _), _, by in terms]
        return np.sum(parts, axis=0)

    @abstractmethod
    def changes(self, directions: Floats, values: Floats) -> Floats:
        """Directions × columns × rows: D dR D' times some columns, for some changes of ψ."""


class Series(ABC):
    """Rows that are sorted by series, and within those by place.

    Attributes
    ----------
    order, positions
        Which of the given rows each one is, and where it is.
    bounds
        Where each series starts, followed by the number of rows.
    repeats
        How many rows each one stands for. It is the same throughout a series.
    """

    def __init__(
        self, structure: Structure, positions: Positions, repeats: Floats | None = None
    ) -> None:
        self.structure, self.order = structure, self._sorted(positions)
        self.positions = positions.take(self.order)
        self.repeats = np.ones(len(self.order)) if repeats is None else repeats[self.order]
        self.bounds = series_bounds(self.positions.series)

    @abstractmethod
    def _sorted(self, positions: Positions) -> Ints:
        """The order of the rows."""

    @abstractmethod
    def _cells(self) -> Ints:
        """A number for each row, such that series with the same numbers have the same R."""

    @abstractmethod
    def at(self, psi: Floats) -> Whitening:
        """D at one ψ."""

    def split(self, levels: Ints, columns: Floats) -> list[tuple[Ints, Columns]]:
        """A factor's columns in parts, each of which gives a whitened row one level.

        A whitened row mixes rows, and so has all their levels. They ascend from part to part. Here
        one part is for the first level of each series, one for the second, and so on.
        """
        lengths, count = run_sizes(self.bounds), levels.max() + 1
        series = np.arange(len(lengths)).repeat(lengths)
        keys, own = rank_keys(series * count + levels, len(lengths) * count)
        bounds = series_bounds(keys // count)
        first, last, parts = bounds[series], bounds[series + 1] - 1, run_sizes(bounds).max()
        what = f"A grouping factor with {parts:,} levels in one series"
        size = 16.0 * len(levels) * parts * (parts + 2 * len(columns))
        require_memory(size, what, "Drop its random term, or split the series with within=.")
        masked = [columns * (own == first + part) for part in range(parts)]
        return [
            (keys[np.minimum(first + part, last)] % count, Columns(values, values))
            for part, values in enumerate(masked)
        ]

    def guess(self, residuals: Floats) -> Floats:
        """A start for the correlation's parameters, from residuals with variances of one."""
        return self.structure.correlation.scan(False)[0]

    def condensed(self, columns: Floats) -> tuple[Self, Floats]:
        """Fewer series, and their columns, that have the same cross-products at every ψ.

        Series with one R enter through the sum of the outer products of their values, and the rows
        of a root of that sum can stand in for them. There are as many as its rank.
        """
        columns, repeats = columns.copy(), self.repeats.copy()
        kept = np.ones(len(repeats), bool)
        for rows, pattern in patterns(self.bounds, self._cells()):
            length, counts = rows.shape[1], np.bincount(pattern)
            if length * len(columns) > _MOST_VALUES:
                continue
            rows, ends = rows[np.argsort(pattern, kind="stable")], counts.cumsum()
            for number in np.flatnonzero(counts * length >= _MANY_ROWS):
                alike = rows[ends[number] - counts[number] : ends[number]]
                root = _short_root(columns[:, alike.T].reshape(-1, len(alike)))
                if 0 < (rank := root.shape[1]) < len(alike):
                    columns[:, alike[:rank].T] = root.reshape(len(columns), length, rank)
                    repeats[alike[:rank]] = repeats[alike[:, 0]].sum() / rank
                    kept[alike[rank:]] = False
        if kept.all():
            return self, columns
        chosen = np.flatnonzero(kept)
        fewer = type(self)(self.structure, self.positions.take(chosen), repeats[chosen])
        return fewer, columns.take(chosen[fewer.order], axis=1)


def _short_root(values: Floats) -> Floats:
    """A with AA' = BB', for B in ``values``, and as few columns as B's rank."""
    gram = values @ values.T
    sizes = np.sqrt(gram.diagonal()) + 1e-150
    lower, pivots, rank, _ = lapack.dpstrf(gram / sizes / sizes[:, None], tol=1e-14, lower=True)
    return np.tril(lower)[np.argsort(pivots), :rank] * sizes[:, None]


def series_bounds(series: Ints) -> Ints:
    """Where each run of equal codes starts, followed by their number."""
    return np.flatnonzero(np.r_[True, series[1:] != series[:-1], True])


def numbered(*coordinates: Floats | Ints) -> Ints:
    """Number the distinct combinations of some values, in their order."""
    codes = np.zeros(len(coordinates[0]), int)
    for values in coordinates:
        distinct, own = np.unique(values, return_inverse=True)
        codes = rank_keys(codes * len(distinct) + own, (codes.max() + 1) * len(distinct))[1]
    return codes


def patterns(bounds: Ints, cells: Ints) -> Iterator[tuple[Ints, Ints]]:
    """For each length, its series' rows as series × length, and each series' pattern of cells."""
    lengths = run_sizes(bounds)
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        rows = bounds[:-1][lengths == length, None] + np.arange(length)
        keys = cells[rows].view(f"V{length * cells.itemsize}") if length > 1 else cells[rows]
        yield rows, np.unique(keys.ravel(), return_inverse=True)[1]
