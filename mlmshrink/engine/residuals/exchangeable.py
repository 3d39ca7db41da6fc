"""A symmetric D for compound symmetry, which scales a series' mean and its deviations from it."""

from collections.abc import Sequence

import numpy as np

from mlmshrink.arrays import Floats, Ints, run_sizes
from mlmshrink.engine.residuals.correlations import CompoundSymmetry
from mlmshrink.engine.residuals.series import Positions, Series, Term, Whitening
from mlmshrink.limits import require_memory


class Exchangeable(Series):
    """Series of any length with one correlation, at a cost in proportion to their rows."""

    def _sorted(self, positions: Positions) -> Ints:
        return np.lexsort((positions.strata, positions.series))

    def _cells(self) -> Ints:
        return self.positions.strata

    def at(self, psi: Floats) -> "Centring":  # noqa: D102
        return Centring(self, psi)

    def sums(self, values: Floats) -> Floats:
        """Those of each series, along the last axis."""
        return np.add.reduceat(values, self.bounds[:-1], axis=-1)

    def guess(self, residuals: Floats) -> Floats:  # noqa: D102
        pairs = self.sums(self.repeats) @ (run_sizes(self.bounds) - 1)
        mean = ((self.sums(residuals) ** 2).sum() - (residuals**2).sum()) / pairs
        places = self.positions.places[:, :1]
        return self.structure.correlation.guess(places, places, np.array([mean]), np.ones(1))


class Centring(Whitening):
    """R is SCS, with the sds in S and the correlations in C, and D is C to the -1/2 times S⁻¹."""

    def __init__(self, series: Exchangeable, psi: Floats) -> None:
        structure, self._series, self._lengths = series.structure, series, run_sizes(series.bounds)
        assert isinstance(structure.correlation, CompoundSymmetry)
        self._spectrum, self._slopes = structure.correlation.spectrum(psi[0], self._lengths)
        self._roots, self._strata = np.sqrt(self._spectrum), series.positions.strata
        self._sds = np.sqrt(structure.ratios(psi)).take(self._strata)

    def _times(self, spectrum: Floats, values: Floats) -> Floats:
        """Multiply each series' deviations by the first row, and its mean by the second."""
        means = self._series.sums(values) / self._lengths
        result = (values - means.repeat(self._lengths, -1)) * spectrum[0].repeat(self._lengths)
        return result + (means * spectrum[1]).repeat(self._lengths, -1)

    def _diagonal(self, spectrum: Floats) -> Floats:
        """That of the matrix which `_times` multiplies by."""
        return (spectrum[0] + (spectrum[1] - spectrum[0]) / self._lengths).repeat(self._lengths)

    @property
    def log_determinant(self) -> float:  # noqa: D102
        logs = self._diagonal(np.log(self._spectrum)) + 2 * np.log(self._sds)
        return float(self._series.repeats @ logs)

    def whiten(self, own: Floats, passed: Floats | None = None) -> Floats:  # noqa: D102
        return self._times(1 / self._roots, own / self._sds)

    def transposed(self, values: Floats) -> Floats:  # noqa: D102
        return self._times(1 / self._roots, values) / self._sds

    def unwhiten(self, values: Floats, *, transpose: bool = False) -> Floats:  # noqa: D102
        if transpose:
            return self._times(self._roots, values * self._sds)
        return self._times(self._roots, values) * self._sds

    def entries(self) -> list[tuple[Ints, Floats]]:  # noqa: D102
        lengths, longest = self._lengths.repeat(self._lengths), self._lengths.max()
        what = f"The weights of whitened series of up to {longest:,} rows"
        require_memory(100.0 * len(lengths) * longest, what, "Fit a subset of the rows.")
        first = self._series.bounds[:-1].repeat(self._lengths)
        own, mean = (1 / self._roots).repeat(self._lengths, axis=1)
        lags = np.arange(longest)[:, None]
        rows = first + (np.arange(len(first)) - first + lags) % lengths
        weights = own * (lags == 0) + (mean - own) / lengths * (lags < lengths)
        return list(zip(rows, weights / self._sds[rows], strict=True))

    def precisions(self) -> Floats:  # noqa: D102
        return self._diagonal(1 / self._spectrum) / self._sds**2

    def gradient(self, terms: Sequence[Term]) -> Floats:  # noqa: D102
        log_sds, repeats = self._series.structure.log_sds, self._series.repeats
        by_row = repeats - self.leverages(terms)
        gradient = 2 * np.bincount(self._strata, by_row, len(log_sds)) @ log_sds
        moved = sum(np.vdot(self._times(self._slopes, white), by) for _, white, by in terms)
        gradient[0] = repeats @ self._diagonal(self._slopes) - moved
        return gradient

    def changes(self, directions: Floats, values: Floats) -> Floats:
        """With A = D dS S⁻¹D⁻¹, the sds add A + A' to the change of the eigenvalues' logarithms."""
        result = directions[:, :1, None] * self._times(self._slopes, values)
        plain, pulled = self.unwhiten(values), self.transposed(values)
        for out, change in zip(result, directions @ self._series.structure.log_sds.T, strict=True):
            if change.any():
                of_rows = change.take(self._strata)
                out += self.whiten(of_rows * plain)
                out += self.unwhiten(of_rows * pulled, transpose=True)
        return result
