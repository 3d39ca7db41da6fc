"""A bidiagonal D, for series in which each row depends on the earlier ones through the last."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from mlmshrink.arrays import Floats, Ints, rank_keys, series_order
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.residuals.correlations import Decaying
from mlmshrink.engine.residuals.series import Columns, Positions, Series, Term, Whitening

# Whole gaps up to this long are tabulated.
_LONGEST_TABULATED = 10_000


class Bands(Series):
    """Series of any length along a time, at a cost in proportion to their rows."""

    def _sorted(self, positions: Positions) -> Ints:
        return series_order(positions.places[0], positions.series)

    @cached_property
    def gaps(self) -> tuple[Floats, Ints]:
        """Numbers of steps, and which is each row's since the one before. The first is infinite."""
        correlation, count = self.structure.correlation, len(self.order)
        if not isinstance(correlation, Decaying):
            return np.array([np.inf]), np.zeros(count, int)
        steps = correlation.steps(np.diff(self.positions.places[0], prepend=0))
        steps[self.bounds[:-1]] = 0
        if correlation.regular and steps.max() < _LONGEST_TABULATED:
            distinct, which = rank_keys(steps.astype(int), _LONGEST_TABULATED)
        else:
            distinct, which = np.unique(steps, return_inverse=True)
        return np.r_[np.inf, distinct[1:]], which

    def _cells(self) -> Ints:
        return self.gaps[1] * len(self.structure.log_sds) + self.positions.strata

    def at(self, psi: Floats) -> "Band":  # noqa: D102
        return Band(self, psi)

    def split(self, levels: Ints, columns: Floats) -> list[tuple[Ints, Columns]]:
        """Where the level changes, one part has each row's values."""
        earlier = np.where(self.gaps[1], np.roll(levels, 1), levels)
        if np.array_equal(earlier, levels):
            return [(levels, Columns(columns, columns))]
        lower = Columns(columns * (levels <= earlier), columns * np.roll(earlier <= levels, -1))
        upper = Columns(columns - lower.own, columns - lower.passed)
        return [(np.minimum(levels, earlier), lower), (np.maximum(levels, earlier), upper)]


class Band(Whitening):
    """With φ the correlation with the row before, a row is (εᵢ/sᵢ - φεᵢ₋₁/sᵢ₋₁)/√(1 - φ²)."""

    def __init__(self, series: Bands, psi: Floats) -> None:
        structure, (steps, self._gap) = series.structure, series.gaps
        self._series, self._strata = series, series.positions.strata
        across: Sequence[Floats] = np.zeros(1), np.ones(1), np.zeros(1)
        if isinstance(structure.correlation, Decaying):
            across = structure.correlation.across(psi[0], steps)
        self._phi, self._left, self._slope = across
        self._precisions, stretch = structure.ratios(psi) ** -0.5, self._left**-0.5
        self._diagonal = self._scaled(stretch, 0)
        self._back = self._scaled(-self._phi * stretch, 1)

    @property
    def log_determinant(self) -> float:  # noqa: D102
        return -2 * float(self._series.repeats @ np.log(self._diagonal))

    def _scaled(self, of_gaps: Floats, lag: int) -> Floats:
        """For each row, a value of its gap over the sd of the row that is ``lag`` before it."""
        if len(self._precisions) == 1:
            return (of_gaps * self._precisions).take(self._gap)
        return of_gaps.take(self._gap) * np.roll(self._precisions.take(self._strata), lag)

    def whiten(self, own: Floats, passed: Floats | None = None) -> Floats:  # noqa: D102
        return _times(self._diagonal, self._back, own, own if passed is None else passed)

    def transposed(self, values: Floats) -> Floats:  # noqa: D102
        return _transposed_times(self._diagonal, self._back, values)

    @cached_property
    def _banded(self) -> Floats:
        return np.column_stack([self._diagonal, np.roll(self._back, -1)]).T

    def unwhiten(self, values: Floats, *, transpose: bool = False) -> Floats:  # noqa: D102
        return np.asarray(lapack.dtbtrs(self._banded, values.T, "L", "NT"[transpose])[0].T)

    def entries(self) -> list[tuple[Ints, Floats]]:  # noqa: D102
        rows: Ints = np.arange(len(self._back))
        return [(rows, self._diagonal), (np.roll(rows, 1), self._back)][: 1 + (len(self._phi) > 1)]

    @cached_property
    def _in_correlation(self) -> tuple[Floats, Floats]:
        """The derivatives of the diagonal and of the entries beside it."""
        slope = self._slope * self._left**-1.5
        return self._scaled(slope * self._phi, 0), self._scaled(-slope, 1)

    def _sums(self, terms: Sequence[Term]) -> tuple[Floats, Floats]:
        """What the diagonal and the entries beside it multiply in the sum of the terms."""
        on, beside = np.zeros((2, len(self._back)))
        for (own, passed), _, weights in terms:
            on += np.einsum("cn,cn->n", own, weights)
            beside[1:] += np.einsum("cn,cn->n", passed[:, :-1], weights[:, 1:])
        return on, beside

    def gradient(self, terms: Sequence[Term]) -> Floats:  # noqa: D102
        (on, beside), structure = self._sums(terms), self._series.structure
        on -= self._series.repeats / self._diagonal
        by_row = on * self._diagonal + np.roll(beside * self._back, -1)
        gradient = -np.bincount(self._strata, by_row, len(structure.log_sds)) @ structure.log_sds
        if structure.correlation.size:
            gradient[0] = on @ self._in_correlation[0] + beside @ self._in_correlation[1]
        return 2 * gradient

    def leverages(self, terms: Sequence[Term]) -> Floats:  # noqa: D102
        on, beside = self._sums(terms)
        return on * self._diagonal + np.roll(beside * self._back, -1)

    def changes(self, directions: Floats, values: Floats) -> Floats:
        """With A = dD D⁻¹, that matrix is -A - A'."""
        structure, result = self._series.structure, np.empty((len(directions), *values.shape))
        size, plain = structure.correlation.size, self.unwhiten(values)
        for out, direction in zip(result, directions, strict=True):
            log_sds = structure.log_sds @ direction
            if not direction[:size].any() and (not size or np.ptp(log_sds) == 0):
                np.multiply(values, 2 * log_sds.take(self._strata), out=out)
                continue
            diagonal, back = (-direction[0] * slopes for slopes in self._in_correlation)
            if log_sds.any():
                diagonal += self._diagonal * (of_rows := log_sds.take(self._strata))
                back += self._back * np.roll(of_rows, 1)
            behind = self.unwhiten(_transposed_times(diagonal, back, values), transpose=True)
            np.add(_times(diagonal, back, plain, plain), behind, out=out)
        return result


def _times(diagonal: Floats, back: Floats, own: Floats, passed: Floats) -> Floats:
    result = np.empty(own.shape)
    _multiply(diagonal, back, np.ascontiguousarray(own), np.ascontiguousarray(passed), result)
    return result


def _transposed_times(diagonal: Floats, back: Floats, values: Floats) -> Floats:
    result = values * diagonal
    result[:, :-1] += values[:, 1:] * back[1:]
    return result


@kernel
def _multiply(diagonal: Floats, back: Floats, own: Floats, passed: Floats, out: Floats) -> None:
    for column in range(len(out)):
        here, earlier, result = own[column, 1:], passed[column], out[column, 1:]
        out[column, 0] = diagonal[0] * own[column, 0]
        for row in range(len(here)):
            result[row] = diagonal[row + 1] * here[row] + back[row + 1] * earlier[row]
