"""The matrix D, for rows that are sorted by series and time."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import kernel

# Whitening loses digits as one less the correlation falls to this.
_SMALLEST = 1e-8
# And as two strata's log sds get this far apart, at which the smaller variance counts as zero.
WIDEST = -np.log(1e-9) / 2


class Band(NamedTuple):
    """D's diagonal, and each row's entry for the row before it."""

    diagonal: Floats
    back: Floats

    def whiten(self, now: Floats, before: Floats | None = None) -> Floats:
        """D times columns × rows. ``before`` has what each row passes on, if not its own."""
        result = np.empty(now.shape)
        _whiten(self.diagonal, self.back, now, now if before is None else before, result)
        return result

    def unwhiten(self, values: Floats) -> Floats:
        """D⁻¹ times columns × rows."""
        return linalg.solve_banded((1, 0), [self.diagonal, np.roll(self.back, -1)], values.T).T

    def covariance_times(self, values: Floats) -> Floats:
        """V times columns × rows."""
        return self.unwhiten(linalg.solve_banded((0, 1), [self.back, self.diagonal], values.T).T)


@kernel
def _whiten(diagonal: Floats, back: Floats, now: Floats, before: Floats, out: Floats) -> None:
    for column in range(len(out)):
        here, earlier, result = now[column, 1:], before[column], out[column, 1:]
        out[column, 0] = diagonal[0] * now[column, 0]
        for row in range(len(here)):
            result[row] = diagonal[row + 1] * here[row] + back[row + 1] * earlier[row]


def shifted(values: Floats) -> Floats:
    """Each row's predecessor, along the last axis. The first row's has no weight."""
    return np.roll(values, 1, axis=-1)


def correlations(x: float, gaps: Floats) -> tuple[Floats, Floats]:
    """The correlation φ across gaps that are counted in steps, and 1 - φ² with all its digits."""
    logs = gaps * -np.log1p(2 / max(np.expm1(2 * abs(x)), 1e-300))
    signs = 1 - 2 * (np.minimum(gaps, 2.0**53) % 2) if x < 0 else 1
    return signs * np.exp(logs), -np.expm1(2 * logs)


@dataclass(frozen=True)
class Structure:
    """Sorted rows.

    Attributes
    ----------
    order
        Their positions among the fitted rows.
    gaps
        The steps since the row before, which are infinite at the start of a series.
    regular
        Whether all gaps are whole, so that the correlation may be negative.
    roots
        Those of the weights.
    """

    order: Ints
    gaps: Floats
    regular: bool
    strata: Ints
    n_strata: int
    roots: Floats

    @cached_property
    def correlated(self) -> bool:
        """Whether any row has a predecessor."""
        return bool(np.isfinite(self.gaps).any())

    @cached_property
    def typical_gap(self) -> float:
        """The median."""
        return float(np.median(self.gaps[np.isfinite(self.gaps)])) if self.correlated else 1.0

    def coordinate(self, typical: float) -> float:
        """The ψ at which rows a typical gap apart have this correlation, but for its sign."""
        log_rho = np.log(max(abs(typical), 1e-300)) / self.typical_gap
        return float(np.sign(typical) * np.log1p(2 / np.expm1(-log_rho)) / 2)

    @cached_property
    def bounds(self) -> Floats:
        """The lowest and the highest ψ."""
        most = self.coordinate(1 - _SMALLEST) * self.correlated
        each = np.full(self.n_strata, WIDEST / 2 * (self.n_strata > 1))
        return np.array([[-most * self.regular, *-each], [most, *each]])

    def units(self, psi: Floats) -> Floats:
        """Changes of ψ along which the criterion has a curvature of about one."""
        phi, left, slopes = self._correlations(psi[0])
        of_x = max(2 * ((slopes / left) ** 2 @ (1 + phi**2)), 1)
        return np.r_[of_x, 4 * np.bincount(self.strata, minlength=self.n_strata)] ** -0.5

    def _correlations(self, x: float) -> tuple[Floats, Floats, Floats]:
        """φ, 1 - φ², and the derivative of φ."""
        phi, left = correlations(x or 1e-100, self.gaps)
        return phi, left, np.minimum(self.gaps, 1e150) * phi * (2 / np.sinh(2 * (x or 1e-100)))

    def band(self, psi: Floats) -> Band:
        """D."""
        scales = self.roots * np.exp(-psi[1:]).take(self.strata)
        if not self.correlated:
            return Band(scales, np.zeros(len(scales)))
        phi, left = correlations(psi[0], self.gaps)
        stretch = 1 / np.sqrt(left)
        return Band(scales * stretch, -shifted(scales) * phi * stretch)

    def gradient(self, psi: Floats, band: Band, in_diagonal: Floats, in_back: Floats) -> Floats:
        """That in ψ, of log|V| plus a function with these derivatives in D's entries."""
        of_diagonal, of_back = in_diagonal * band.diagonal - 2, in_back * band.back
        in_sds = -np.bincount(self.strata, of_diagonal + np.roll(of_back, -1), self.n_strata)
        if not self.correlated:
            return np.r_[0, in_sds]
        phi, left, slopes = self._correlations(psi[0])
        earlier = shifted(band.diagonal * np.sqrt(left))
        in_phi = (phi * (of_diagonal + of_back) / left) - in_back * earlier / np.sqrt(left)
        return np.r_[slopes @ in_phi, in_sds]

    @cached_property
    def shares(self) -> Floats:
        """Each stratum's part of the mean of 1/w."""
        return np.bincount(self.strata, self.roots**-2, self.n_strata) / len(self.strata)
