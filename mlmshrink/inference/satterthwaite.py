"""Satterthwaite's degrees of freedom, from the observed Hessian of the fitted criterion."""

from collections.abc import Iterator

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.curvature import Curvature, observed_curvature, same_zeros
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.residuals.solution import ResidualErrors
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


def batch_slopes(
    criterion: Criterion, lambdas: Floats, zero: Flags
) -> Iterator[tuple[Ints, Floats, Floats]]:
    """The optima of a batch that share their zeros, with their roots of Cov(β) and its slopes."""
    for pattern, chosen in same_zeros(zero):
        centre = criterion.members(chosen).at(lambdas[chosen])
        _, slopes, _ = _along_errors(observed_curvature(centre, pattern), centre.criterion)
        yield chosen, centre.cov_root, slopes


@np.errstate(divide="ignore", invalid="ignore")
def combined_df(each: Floats) -> Floats:
    """Fai and Cornelius' combination of the df along a test's principal axes, which come last."""
    if each.shape[-1] == 1:
        return each[..., 0]
    excess = (2 / (each - 2)).sum(axis=-1)
    return np.where((each <= 2).any(axis=-1), 2.0, 2 * (each.shape[-1] + excess) / excess)


def coefficient_df(criterion: Criterion, lambdas: Floats, zero: Flags, contrasts: Floats) -> Floats:
    """The degrees of freedom of some contrasts of the working β, at each of a batch of optima."""
    df = np.empty((len(lambdas), len(contrasts)))
    for chosen, cov_roots, slopes in batch_slopes(criterion, lambdas, zero):
        df[chosen] = degrees_of_freedom(contrasts @ transposed(cov_roots), slopes)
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
        """The df along the contrasts' principal axes, combined."""
        axes = np.linalg.svd(contrasts @ self.cov_root.T, full_matrices=False)[0]
        return float(combined_df(self.df(axes.T @ contrasts))), 1.0
