"""What Satterthwaite's and Kenward and Roger's approximations have in common."""

from abc import ABC, abstractmethod

import numpy as np

from mlmshrink.arrays import Floats


class Denominator(ABC):
    """The degrees of freedom that estimating the variances leaves a test of the fixed effects.

    Attributes
    ----------
    cov_root
        F, where F'F is the covariance of β that the method's tests use.
    slopes
        With Cov(β) = G'G as estimated, how G⁻ᵀCov(β)G⁻¹ moves along each of some independent
        errors of the variances, each of variance two.
    """

    def __init__(self, estimated_root: Floats, cov_root: Floats, slopes: Floats) -> None:
        self._estimated_root, self.cov_root, self.slopes = estimated_root, cov_root, slopes

    def df(self, contrasts: Floats) -> Floats:
        """The degrees of freedom of each row of a matrix of contrasts."""
        unit = contrasts @ self._estimated_root.T
        with np.errstate(divide="ignore", invalid="ignore"):
            unit /= np.linalg.norm(unit, axis=1, keepdims=True)
            return 1 / ((unit @ self.slopes * unit).sum(axis=2) ** 2).sum(axis=0)

    @abstractmethod
    def joint(self, contrasts: Floats) -> tuple[float, float]:
        """For a test of independent rows, the denominator df and a multiplier of F."""
