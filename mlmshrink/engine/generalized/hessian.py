"""The observed Hessian in all parameters that are off the boundary, by differences."""

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.linear.curvature import LENGTHS, RankMoves
from mlmshrink.engine.optimiser.differences import differences, principal_axes

# A step moves no predictor more than this times its size in standard errors, since a separated
# coefficient's standard error is huge.
_MOST_IN_ETA = 5
# A direction in which the criterion is flat adds nothing.
_FLAT = 1e-6


class Observed:
    """Around a batch of one, in the moves of Λ and in the working model's errors of the rest.

    Attributes
    ----------
    free
        The auxiliary parameters that are further from their bounds than a step could take them.
    """

    def __init__(self, centre: Point, zero: Flags) -> None:
        model, step, information = centre.model, centre.integral.step, centre.information.matrix[0]
        self._centre, self._rank = centre, RankMoves(model.layout, zero, centre.moments[0])
        self.free = centre.auxiliary[0] * np.sqrt(np.abs(information.diagonal())) > 2 * step
        self.free[model.parameters.n_bounded :] = True
        self._information = information[self.free][:, self.free]
        self._root = root = inverse_cholesky(self._information[None])[0]
        self._first = m = len(self._rank.moves[0])
        self._shifts = np.zeros((m + len(root), len(self.free)))
        self._shifts[m:, self.free] = root
        steps = np.r_[np.full(m, 1 / 4), np.minimum(1, _MOST_IN_ETA / self._reach())] * step

        def gradients(changes: Floats) -> list[Floats]:
            growth = self._growth(changes)
            return [self._gradients(centre.nearby(growth, changes @ self._shifts), growth)]

        self._gradient = self._gradients(centre, np.eye(model.layout.n_columns)[None])[0]
        batch_size = model.batch_size // centre.integral.rule.cost + 1
        (hessian,) = differences(gradients, steps, [self._gradient[None]], batch_size)
        self._hessian = (hessian + hessian.T) / 2

    def _reach(self) -> Floats:
        """The most that each of the errors moves a predictor that has a formula."""
        model, shifts = self._centre.model, self._shifts[self._first :]
        units = [model.outcome.unit] + [1.0] * (len(model.formulas) - 1)
        moves = [
            [np.abs(row[place] @ columns.matrix).max() / unit for row in shifts]
            for (place, columns), unit in zip(model.predictors, units, strict=False)
        ]
        return np.max(moves, axis=0, initial=1e-9)

    def _growth(self, changes: Floats) -> Floats:
        moves = self._rank.moves[0]
        return np.eye(moves.shape[1]) + np.tensordot(changes[:, : len(moves)], moves, 1)

    def _gradients(self, point: Point, growth: Floats) -> Floats:
        in_moves = self._rank.gradient(growth, point.gradient_in_e)
        return np.hstack([in_moves, point.gradient @ self._shifts[self._first :].T])

    def precision(self) -> Floats:
        """The inverse of the free auxiliary parameters' covariance, allowing for Λ's errors."""
        if not np.isfinite(self._hessian).all():
            return self._information
        first = self._first
        curvatures, axes = principal_axes(self._hessian[:first, :first])
        curved = curvatures > _FLAT
        shared = self._hessian[first:, :first] @ axes[:, curved] / np.sqrt(curvatures[curved])
        # Away from an optimum the Hessian may be indefinite, and the fit has then said so.
        values, vectors = np.linalg.eigh((self._hessian[first:, first:] - shared @ shared.T) / 2)
        half = np.linalg.solve(self._root, vectors * np.sqrt(np.maximum(values, _FLAT)))
        return half @ transposed(half)

    def newton_point(self) -> tuple[Floats, Floats] | None:
        """A better Λ of the same rank and its other parameters, for valleys where secants crawl."""
        if not np.isfinite(self._hessian).all():
            return None
        centre, (curvatures, axes) = self._centre, principal_axes(self._hessian)
        direction = axes @ (-self._gradient @ axes / np.maximum(np.abs(curvatures), _FLAT))
        changes = LENGTHS[:, None] * direction
        auxiliary = centre.model.parameters.feasible(centre.auxiliary + changes @ self._shifts)
        lambdas = centre.lambdas @ self._growth(changes)
        values = centre.integral.at(centre.model, lambdas, auxiliary, centre.linear).value
        best = np.argmin(np.nan_to_num(values, nan=np.inf))
        return (lambdas[best], auxiliary[best]) if values[best] < centre.value[0] else None
