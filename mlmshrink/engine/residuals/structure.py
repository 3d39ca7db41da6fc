"""The parameters ψ of a residual structure: their bounds, and what they say without the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.residuals.correlations import Correlation

# Whitening loses digits as two strata's log sds get this far apart. The smaller variance then
# counts as zero.
WIDEST = -np.log(1e-9) / 2
_ON_BOUND = 1e-7


@dataclass(frozen=True)
class Structure:
    """A correlation, and standard deviations.

    Attributes
    ----------
    log_sds
        Strata × ψ: the matrix that gives each stratum's log sd. A stratum has one of the ``main``
        entries of ψ, and may have one of those that follow as a further factor.
    main
        The entries whose common shift is a change of σ. A known σ is the first one's.
    """

    correlation: Correlation
    log_sds: Floats
    main: slice

    @property
    def size(self) -> int:
        """The length of ψ."""
        return int(self.log_sds.shape[1])

    @cached_property
    def shift(self) -> Floats:
        """The change of ψ that multiplies every sd by e."""
        shift = np.zeros(self.size)
        shift[self.main] = 1
        return shift

    def joined(self, x: Floats, psi: Floats | None = None) -> Floats:
        """The ψ that has these parameters of the correlation, and another's sds or equal ones."""
        return np.r_[x, np.zeros(self.size - len(x)) if psi is None else psi[len(x) :]]

    def ratios(self, psi: Floats) -> Floats:
        """Each stratum's variance over σ², with any batch axis."""
        return np.exp(2 * psi @ self.log_sds.T)

    def reference(self, psi: Floats, known_scale: bool) -> int:
        """The entry that σ stands for in a search. The largest sd cannot run to zero."""
        return int(self.main.start + (0 if known_scale else psi[self.main].argmax()))

    def rescaled(self, psi: Floats, lambdas: Floats, entry: int) -> tuple[Floats, Floats]:
        """The same model with σ as the sd of one of the main entries."""
        return psi - psi[entry] * self.shift, lambdas / np.exp(psi[entry])

    def bounds(self, reference: int) -> Floats:
        """The lowest and the highest ψ, where one entry is held at zero."""
        bounds = np.outer([-WIDEST, WIDEST], np.ones(self.size))
        bounds[:, : self.main.start], bounds[:, reference] = self.correlation.bounds, 0
        return bounds

    def at_bounds(self, psi: Floats, known_scale: bool) -> Flags:
        """The entries that have run into a bound."""
        reference = self.reference(psi, known_scale)
        gaps = np.abs(psi - psi[reference] * self.shift - self.bounds(reference)).min(axis=0)
        return (gaps < _ON_BOUND) & (np.arange(self.size) != reference)

    def extreme(self, psi: Floats, gap: float) -> Flags:
        """The entries with a correlation or a ratio of variances within ``gap`` of its bound."""
        x, relative = psi[: self.main.start], psi - psi[self.main].max() * self.shift
        apart = np.abs(relative[len(x) :]) > -np.log(gap) / 2
        return np.concatenate([self.correlation.extreme(x, gap), apart])

    def off_bounds(self, psi: Floats, known_scale: bool) -> Floats:
        """A start like ψ. On a bound the criterion is so flat that a search would stay there."""
        relative = psi - (centre := psi[self.reference(psi, known_scale)] * self.shift)
        inside = np.sign(relative) * np.maximum(np.abs(relative) - 6, 0) + centre
        return np.where(self.at_bounds(psi, known_scale), inside, psi)

    def reported(self, psi: Floats) -> Floats:
        """For a batch, the correlation's parameters and then the ratios of variances."""
        first, sds = self.main.start, psi - psi[:, self.main.start, None] * self.shift
        return np.c_[self.correlation.reported(psi[:, :first]), np.exp(2 * sds[:, first + 1 :])]

    @np.errstate(all="ignore")
    def coordinates(self, reported: Floats) -> Floats:
        """The ψ that has those values. It is not finite if there is none."""
        x = self.correlation.coordinates(reported[: self.main.start])
        return np.r_[x, 0, np.log(reported[self.main.start :]) / 2]
