"""The REML criterion as a function of ψ too, for the posterior of the variances."""

from dataclasses import replace

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.serial.search import Profiled
from mlmshrink.engine.serial.solution import SerialSolution
from mlmshrink.engine.serial.structure import correlations
from mlmshrink.engine.variances.posterior import Likelihood

# The sd of the normal prior of a stratum's log sd, around its estimate.
_STRATUM_PRIOR_SD = 2.0
_DIFFERENCE = 1e-6


class SerialLikelihood(Likelihood):
    """The parameters are the logit of the correlation across a typical gap, and strata's log sds.

    That correlation's prior is uniform over its range, which is from -1 or from 0 to 1.
    """

    def __init__(self, profiled: Profiled, solution: SerialSolution) -> None:
        self._rows, self._scale, self._psi = profiled.rows, profiled.scale, solution.psi
        structure, self._varied = profiled.rows.structure, solution.free.copy()
        self._varied[0], self._lowest = structure.correlated, -1.0 * structure.regular
        if profiled.scale is None and self._varied[1:].any():
            # σ is integrated out already, so the largest stratum's sd is held.
            self._varied[1 + np.argmax(np.bincount(structure.strata) * self._varied[1:])] = False
        size = correlations(abs(self._psi[0]), np.array([structure.typical_gap]))[0][0]
        share = (np.sign(self._psi[0]) * size - self._lowest) / (1 - self._lowest)
        self._centre = np.r_[special.logit(np.clip(share, 0.02, 0.98)), self._psi[1:]]
        self.start = self._centre[self._varied]

    def _psi_and_prior(self, residual: Floats) -> tuple[Floats, Floats]:
        """ψ, and minus twice the log prior of each of its entries."""
        psi, structure = self._centre.copy(), self._rows.structure
        psi[self._varied] = residual
        penalty = ((psi - self._centre) / _STRATUM_PRIOR_SD) ** 2
        penalty[0] = 2 * (np.logaddexp(0, psi[0]) + np.logaddexp(0, -psi[0]))
        typical = self._lowest + (1 - self._lowest) * special.expit(np.clip(psi[0], -18, 18))
        psi[0] = structure.coordinate(typical) * structure.correlated
        return psi, penalty

    def criterion(self, residual: Floats) -> Criterion:
        """That of the rows as these parameters whiten them, less twice their log prior."""
        psi, penalty = self._psi_and_prior(residual)
        criterion = self._rows.at(psi).criterion(reml=True, scale=self._scale)
        return replace(criterion, constant=criterion.constant + penalty.sum())

    def gradient(self, residual: Floats, point: Evaluation) -> Floats:
        """Its gradient in those parameters, at a batch of one."""
        ahead, behind = (
            self._psi_and_prior(residual + step) for step in (_DIFFERENCE, -_DIFFERENCE)
        )
        of_psi, of_penalty = np.subtract(ahead, behind) / (2 * _DIFFERENCE)
        in_psi = self._rows.gradient(self._psi_and_prior(residual)[0], point)
        return (in_psi * of_psi + of_penalty)[None, self._varied]
