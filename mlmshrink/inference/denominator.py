"""What the methods for a test's denominator degrees of freedom have in common."""

from abc import ABC, abstractmethod

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.solution import Solution


@np.errstate(divide="ignore", invalid="ignore")
def degrees_of_freedom(spreads: Floats, slopes: Floats) -> Floats:
    """Those of each contrast, given as its product with G', with any batch axis."""
    unit = (spreads / np.linalg.norm(spreads, axis=-1, keepdims=True))[..., None, :, :]
    return 1 / ((unit @ slopes * unit).sum(axis=-1) ** 2).sum(axis=-2)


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

    @property
    def listed(self) -> "Denominator":
        """The same for contrasts of all the reported coefficients, and not only of the mean's."""
        return self

    def widened(self, errors: Floats) -> Floats:
        """Estimates' loadings on the fit's own errors of β, as loadings on the rows of G."""
        return errors

    def df(self, contrasts: Floats) -> Floats:
        """The degrees of freedom of each row of a matrix of contrasts."""
        return degrees_of_freedom(contrasts @ self._estimated_root.T, self.slopes)

    def spread(self, rows: Floats, others: Floats) -> tuple[Floats, Floats]:
        """A root of the covariance, and the df, of contrasts plus loadings on known unit errors."""
        spread = rows @ self.cov_root.T
        added = np.nan_to_num((others**2).sum(axis=1) / (spread**2).sum(axis=1), posinf=np.inf)
        df = np.where(np.isinf(added), np.inf, self.df(rows) * (1 + added) ** 2)
        return np.c_[spread, others], df

    @abstractmethod
    def joint(self, contrasts: Floats) -> tuple[float, float]:
        """For a test of independent rows, the denominator df and a multiplier of F."""


class Normal(Denominator):
    """Wald's tests, in which the variances have no errors and the degrees of freedom no end."""

    def __init__(self, solution: Solution, root: Floats | None = None) -> None:
        self._solution, root = solution, solution.cov_root if root is None else root
        super().__init__(root, root, np.zeros((0, len(root), len(root))))

    @property
    def listed(self) -> Denominator:
        """The same for contrasts of all the reported coefficients."""
        return Normal(self._solution, self._solution.coefficients.cov_root)

    def joint(self, contrasts: Floats) -> tuple[float, float]:
        """A chi-squared test."""
        return np.inf, 1.0
