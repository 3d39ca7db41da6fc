"""Satterthwaite's degrees of freedom, from the observed Hessian of the fitted criterion."""

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.curvature import Curvature, observed_curvature, same_zeros
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.serial.solution import ResidualErrors
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.inference.denominator import Denominator, degrees_of_freedom

# As in lmerTest, a direction in which the criterion is flat adds nothing.
_FLAT = 1e-8


def _along_errors(local: Curvature, criterion: Criterion) -> tuple[Floats, Floats, Floats]:
    """For a batch: each error's size, and the slopes of Cov(β) and log σ², with σ's own last."""
    size = np.where(local.curvatures > _FLAT, local.curvatures, np.inf) ** -0.5
    from_sigma = np.full(
        (len(size), 1), (criterion.scale is None) / np.sqrt(np.reshape(criterion.df, (-1, 1)))
    )
    slopes = (
        local.cov_slopes * size[:, :, None, None],
        from_sigma[:, :, None, None] * np.eye(criterion.n_fixed),
    )
    return size, np.concatenate(slopes, axis=1), np.c_[local.scale_slopes * size, from_sigma]


def coefficient_df(criterion: Criterion, lambdas: Floats, zero: Flags, contrasts: Floats) -> Floats:
    """The degrees of freedom of some contrasts of the working β, at each of a batch of optima."""
    df = np.empty((len(lambdas), len(contrasts)))
    for pattern, chosen in same_zeros(zero):
        centre = criterion.members(chosen).at(lambdas[chosen])
        _, slopes, _ = _along_errors(observed_curvature(centre, pattern), centre.criterion)
        df[chosen] = degrees_of_freedom(contrasts @ transposed(centre.cov_root), slopes)
    return df


class Satterthwaite(Denominator):
    """Zero variances drop out. Among the rest, the choice of parameters does not matter.

    σ is profiled out and adds an error of its own, which is all there is in least squares.

    Attributes
    ----------
    scale_slopes, strata_slopes, random_slopes
        How the logarithm of the residual variance, that of each stratum's, and the K × K
        covariance of the random effects move along the same errors.
    """

    @single_threaded_blas()
    def __init__(self, solution: Solution, residual: ResidualErrors | None) -> None:
        local = observed_curvature(solution.near_final, solution.optimum.zero)
        (size,), (slopes,), (self.scale_slopes,) = _along_errors(local, solution.criterion)
        root = solution.problem.random_map @ solution.optimum.lambdas * solution.scale**0.5
        half = root @ (local.moves[0] * size[:, None, None]) @ solution.root.T
        self.random_slopes = self.scale_slopes[:, None, None] * (solution.root @ solution.root.T)
        self.random_slopes[:-1] += half + transposed(half)
        self.strata_slopes = self.scale_slopes[:, None]
        if residual is not None:
            slopes = np.r_[slopes, residual.fixed]
            self.random_slopes = np.r_[self.random_slopes, residual.random]
            self.strata_slopes = np.r_[
                self.strata_slopes.repeat(residual.strata.shape[1], axis=1), residual.strata
            ]
            self.scale_slopes = self.strata_slopes.mean(axis=1)
        super().__init__(solution.cov_root, solution.cov_root, slopes)

    def joint(self, contrasts: Floats) -> tuple[float, float]:
        """Fai and Cornelius' combination of the df along the contrasts' principal axes."""
        axes = np.linalg.svd(contrasts @ self.cov_root.T, full_matrices=False)[0]
        each = self.df(axes.T @ contrasts)
        if len(each) == 1 or np.isinf(each).all():
            return float(each[0]), 1.0
        if (each <= 2).any():
            return 2.0, 1.0
        excess = (2 / (each - 2)).sum()
        return float(2 * (len(each) + excess) / excess), 1.0
