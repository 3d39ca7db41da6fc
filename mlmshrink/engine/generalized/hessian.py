"""The observed Hessian in all parameters that are off the boundary, by differences."""

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.model import Linearised
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.linear.curvature import LENGTHS, RankMoves
from mlmshrink.engine.optimiser.differences import differences, principal_axes

# In standard errors, and at most in η: a separated coefficient's standard error is huge.
_STEP, _MOST_IN_ETA = 2e-5, 1e-4
# A direction in which the criterion is flat adds nothing.
_FLAT = 1e-6


class Observed:
    """Around a batch of one, in the moves of Λ, log α, and β over the working model's errors."""

    def __init__(self, centre: Point, zero: Flags) -> None:
        model, (alpha, _) = centre.model, centre.model.split(centre.auxiliary)
        self._centre, self._rank = centre, RankMoves(model.layout, zero, centre.moments[0])
        self._information = centre.fixed_information()[0]
        self._root = root = inverse_cholesky(self._information[None])[0]
        m, p = len(self._rank.moves[0]), len(root)
        self._first = first = m + int(alpha[0, 0] > 0)
        self._shifts = np.zeros((first + p, centre.auxiliary.shape[1]))
        self._shifts[m:first, :1], self._shifts[first:, self._shifts.shape[1] - p :] = alpha, root
        reach = np.array([np.abs(row @ model.fixed).max() for row in root])
        steps = np.r_[np.full(first, _STEP / 4), np.minimum(_STEP, _MOST_IN_ETA / reach)]

        def gradients(changes: Floats) -> list[Floats]:
            # The prediction leaves α out.
            near = centre.linear if first > m else self._predicted_modes(changes)
            return [self._gradients(self._at(changes, near), changes)]

        self._gradient = self._gradients(centre, np.zeros((1, len(steps))))[0]
        (hessian,) = differences(gradients, steps, [self._gradient[None]], model.batch_size)
        self._hessian = (hessian + hessian.T) / 2

    def _growth(self, changes: Floats) -> Floats:
        moves = self._rank.moves[0]
        return np.eye(moves.shape[1]) + np.tensordot(changes[:, : len(moves)], moves, 1)

    def _at(self, changes: Floats, near: Linearised | Floats) -> Point:
        centre = self._centre
        auxiliary = centre.model.feasible(centre.auxiliary + changes @ self._shifts)
        return Point(centre.model, centre.lambdas @ self._growth(changes), auxiliary, near)

    def _predicted_modes(self, changes: Floats) -> Floats:
        """To first order in Λ and β, which for so small a step leaves nothing to iterate."""
        centre, layout = self._centre, self._centre.model.layout
        moves = self._growth(changes) - np.eye(layout.n_columns)
        right_sides = layout.multiply(moves + transposed(moves), centre.modes)
        right_sides -= changes[:, self._first :] @ self._root @ centre.border[0]
        solved = centre.cholesky.solve(centre.cholesky.solve(right_sides[None]), transpose=True)[0]
        return centre.modes + solved - layout.multiply(moves, centre.modes)

    def _gradients(self, point: Point, changes: Floats) -> Floats:
        in_moves = self._rank.gradient(self._growth(changes), point.gradient_in_e)
        return np.c_[in_moves, point.gradient @ self._shifts[in_moves.shape[1] :].T]

    def fixed_precision(self) -> Floats:
        """The inverse of Cov(β), allowing for the errors of the other parameters."""
        if not np.isfinite(self._hessian).all():
            return self._information
        first = self._first
        curvatures, axes = principal_axes(self._hessian[:first, :first])
        curved = curvatures > _FLAT
        shared = self._hessian[first:, :first] @ axes[:, curved] / np.sqrt(curvatures[curved])
        # Away from an optimum the Hessian may be indefinite, and the fit has then said so.
        values, vectors = np.linalg.eigh((self._hessian[first:, first:] - shared @ shared.T) / 2)
        half = np.linalg.solve(self._root, vectors * np.sqrt(np.maximum(values, _FLAT)))
        return half @ half.T

    def newton_point(self) -> tuple[Floats, Floats] | None:
        """A better Λ of the same rank and its α and β, for valleys in which secants crawl."""
        if not np.isfinite(self._hessian).all():
            return None
        curvatures, axes = principal_axes(self._hessian)
        direction = axes @ (-self._gradient @ axes / np.maximum(np.abs(curvatures), _FLAT))
        trials = self._at(LENGTHS[:, None] * direction, self._centre.linear)
        best = np.argmin(np.nan_to_num(trials.value, nan=np.inf))
        better = trials.value[best] < self._centre.value[0]
        return (trials.lambdas[best], trials.auxiliary[best]) if better else None
