"""Satterthwaite's degrees of freedom, from the observed Hessian of the fitted criterion."""

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.curvature import observed_curvature
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.threads import single_threaded_blas

# As in lmerTest, a direction in which the criterion is flat adds nothing.
_FLAT = 1e-8


class Satterthwaite:
    """How uncertain Cov(β) is, given that the variances were estimated.

    Zero variances drop out. Among the rest, at an optimum, the choice of parameters does not
    matter. σ is profiled out and adds a part of its own, which is all there is in least squares.
    """

    @single_threaded_blas()
    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        local = observed_curvature(solution.near_final, solution.optimum.zero)
        curved = local.curvatures > _FLAT
        self._slopes = local.cov_slopes[curved] / np.sqrt(local.curvatures[curved])[:, None, None]
        self._from_sigma = 1 / solution.criterion.df if solution.criterion.scale is None else 0.0

    def df(self, contrasts: Floats) -> Floats:
        """The degrees of freedom of each row of a matrix of contrasts."""
        unit = contrasts @ self._solution.cov_root.T
        with np.errstate(divide="ignore", invalid="ignore"):
            unit /= np.linalg.norm(unit, axis=1, keepdims=True)
            changes = (unit @ self._slopes * unit).sum(axis=2)
            return 1 / ((changes**2).sum(axis=0) + self._from_sigma)

    def joint_df(self, contrasts: Floats) -> float:
        """The denominator degrees of freedom of a test of independent rows (Fai and Cornelius)."""
        axes = np.linalg.svd(contrasts @ self._solution.cov_root.T, full_matrices=False)[0]
        each = self.df(axes.T @ contrasts)
        if len(each) == 1 or np.isinf(each).all():
            return float(each[0])
        if (each <= 2).any():
            return 2.0
        excess = (2 / (each - 2)).sum()
        return float(2 * (len(each) + excess) / excess)
