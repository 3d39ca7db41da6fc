"""Satterthwaite's degrees of freedom, from the observed Hessian of the fitted criterion."""

import numpy as np

from mlmshrink.arrays import Floats, diagonals, transposed
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.threads import single_threaded_blas

# Forward differences keep five digits, and central ones, where they are cheap, eight.
_FORWARD_STEP, _CENTRAL_STEP = 1e-5, 1e-4
_WORK_PER_BATCH = 2e6


class Satterthwaite:
    """How uncertain Cov(β) is, given that the variances were estimated.

    The covariance parameters are the entries of a triangular N in Λ(I + N), without those that
    only move a zero variance. At an optimum the result does not depend on this choice. σ is
    profiled out and adds a part of its own, which is all there is without random effects.
    """

    @single_threaded_blas()
    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        layout, criterion, centre = solution.layout, solution.criterion, solution.near_final
        # A block's zeros come first, and N is upper triangular, so they are turned but not grown.
        free = [(j, i) for i, j in layout.entries if not solution.optimum.zero[i]]
        rows, columns = np.array(free, int).reshape(-1, 2).T
        # A unit of each parameter moves the covariance by about its standard error times √levels.
        reliability = diagonals(centre.moments()[0])[0] / layout.column_levels
        units = np.where(rows == columns, 1, np.sqrt(reliability[columns] / reliability[rows]))
        moves = np.zeros((len(free), layout.n_columns, layout.n_columns))
        moves[np.arange(len(free)), rows, columns] = units
        unroot = np.linalg.inv(centre.cov_root[0])

        def derivatives(steps: Floats) -> tuple[Floats, Floats]:
            """The gradient in N, and Cov(β) relative to the estimated one."""
            growth = np.eye(layout.n_columns) + steps
            point = criterion.at(solution.optimum.lambdas @ growth) if steps.any() else centre
            expected, observed = point.moments()
            gradient = 2 * np.linalg.solve(transposed(growth), expected - observed)
            relative = point.cov_root @ unroot
            return gradient[:, rows, columns] * units, transposed(relative) @ relative

        def differences(steps: Floats) -> list[Floats]:
            base = derivatives(0 * steps[:1] if not central else -steps)
            spacing = 2 * _CENTRAL_STEP if central else _FORWARD_STEP
            return [(a - b) / spacing for a, b in zip(derivatives(steps), base, strict=True)]

        batch = int(_WORK_PER_BATCH // (criterion.pattern.work * (criterion.n_fixed + 1)))
        central = batch >= len(free)
        moves *= _CENTRAL_STEP if central else _FORWARD_STEP
        batch = max(batch, 1)
        parts = [differences(moves[first : first + batch]) for first in range(0, len(free), batch)]
        hessian = np.concatenate([np.zeros((0, len(free))), *(part[0] for part in parts)])
        slopes = np.concatenate([np.zeros((0, *unroot.shape)), *(part[1] for part in parts)])

        size = np.sqrt(np.abs(hessian.diagonal())) + 1e-300
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 / size / size[:, None])
        curved = values > 1e-8
        independent = vectors[:, curved] / size[:, None] / np.sqrt(values[curved])
        self._slopes = np.tensordot(independent, slopes, (0, 0))
        self._from_sigma = 1 / criterion.df if criterion.scale is None else 0.0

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
