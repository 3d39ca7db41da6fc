"""The REML criterion as a function of ψ too, for the posterior of the variances."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.residuals.newton import StructuredCriterion
from mlmshrink.engine.residuals.solution import StructuredSolution
from mlmshrink.engine.variances.posterior import Likelihood

# The sd of the normal prior of a stratum's log sd, around its estimate.
_STRATUM_PRIOR_SD = 2.0
_DIFFERENCE = 1e-6


class Unbounded:
    """Coordinates without bounds for ψ, less one entry that σ stands for and that is held."""

    def __init__(self, solution: StructuredSolution, held: int) -> None:
        self._correlation, self._size = (
            solution.structure.correlation,
            solution.structure.main.start,
        )
        self._varied = np.arange(len(solution.psi)) != held
        x = self._correlation.unbounded(solution.psi[: self._size])
        self._centre = solution.structure.joined(x, solution.psi)
        self.start = self._centre[self._varied]

    def psi(self, free: Floats) -> Floats:
        """ψ for a batch."""
        psi = np.tile(self._centre, (len(free), 1))
        psi[:, self._varied] = free
        psi[:, : self._size] = self._correlation.bounded(free[:, : self._size])
        return psi

    def log_prior(self, free: Floats) -> Floats:
        """That of the correlation, for a batch."""
        return self._correlation.log_prior(free[:, : self._size])

    def chained(self, free: Floats, in_psi: Floats) -> Floats:
        """A batch of gradients in these coordinates, each of which moves one entry of ψ."""
        slopes = (self.psi(free + _DIFFERENCE) - self.psi(free - _DIFFERENCE)) / (2 * _DIFFERENCE)
        return (in_psi * slopes)[:, self._varied]


class StructuredLikelihood(Likelihood):
    """σ is integrated out, so the sd of the largest part of the residuals' variance is held."""

    def __init__(self, criterion: StructuredCriterion, solution: StructuredSolution) -> None:
        self._structured, structure = replace(criterion, reml=True), solution.structure
        sizes = solution.shares @ structure.log_sds * structure.shift * ~solution.at_bounds
        held = structure.main.start if criterion.known else int(sizes.argmax())
        self._free, self._sds = Unbounded(solution, held), slice(structure.main.start, None)
        self.start = self._free.start

    def _penalty(self, free: Floats) -> Floats:
        """Minus twice the log prior, for a batch."""
        sds = ((free - self.start)[:, self._sds] / _STRATUM_PRIOR_SD) ** 2
        return sds.sum(axis=1) - 2 * self._free.log_prior(free)

    def criterion(self, residual: Floats) -> Criterion:
        """That of the rows as these parameters whiten them, less twice their log prior."""
        white = self._structured.rows.at(self._free.psi(residual[None])[0])
        criterion = self._structured.linear(white)
        return replace(criterion, constant=criterion.constant + self._penalty(residual[None])[0])

    def gradient(self, residual: Floats, point: Evaluation) -> Floats:
        """Its gradient in those parameters, at a batch of one if there are any."""
        if not len(residual):
            return super().gradient(residual, point)
        in_psi = self._structured.rows.at(self._free.psi(residual[None])[0]).gradient(point)
        steps = _DIFFERENCE * np.eye(len(residual))
        prior = (self._penalty(residual + steps) - self._penalty(residual - steps)) / (
            2 * _DIFFERENCE
        )
        return self._free.chained(residual[None], in_psi[None]) + prior
