"""Correcting a Hessian by the last few steps' changes of the gradient."""

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.step import Local

_MEMORY = 8
# Across a larger change of the reliabilities, a secant says little about the curvature here.
_LONG = 0.2


class Secants:
    """Each member's last points and their gradients, in the working covariance itself."""

    def __init__(self, layout: Layout, count: int, n_extras: int) -> None:
        self._layout = layout
        # Points and gradients × members × memory × (parameters and extras).
        self._kept = np.full((2, count, _MEMORY, layout.n_parameters + n_extras), np.nan)
        self._trial = self._kept

    def corrected(self, members: Ints, point: Point, local: Local, hessian: Floats) -> Floats:
        """Apply BFGS's update for each of the steps that led to these points."""
        layout, m = self._layout, self._layout.n_parameters
        basis = np.where(np.isfinite(local.basis), local.basis, np.eye(layout.n_columns))[:, None]
        # Row i is the change of the working covariance that the step's i-th coordinate makes.
        outward = layout.to_vector(basis @ layout.directions @ transposed(basis))
        inverse = np.linalg.pinv(basis, rtol=0)
        inward = layout.to_vector(inverse @ layout.directions @ transposed(inverse))
        place = layout.to_vector(point.lambdas @ transposed(point.lambdas))
        slope = (inward @ local.gradient[:, :, None])[:, :, 0]
        own = np.concatenate([[place, slope], [point.extras, point.gradient]], axis=2)
        self._trial = np.concatenate([self._kept[:, members], own[:, :, None]], axis=2)
        steps, changes = self._trial[:, :, 1:] - self._trial[:, :, :-1]
        steps[:, :, :m] = steps[:, :, :m] @ inward
        changes[:, :, :m] = changes[:, :, :m] @ transposed(outward)
        usable = np.abs(steps[:, :, :m]).max(axis=2, initial=0) + 0 * changes.sum(axis=2) < _LONG
        usable = np.logical_and.accumulate(usable[:, ::-1], axis=1)[:, ::-1]
        for pair in np.flatnonzero(usable.any(axis=0)):
            hessian = _updated(
                hessian, steps[:, pair, None], changes[:, pair, None], usable[:, pair]
            )
        return hessian

    def keep(self, members: Ints, better: Flags) -> None:
        """Remember the points that were accepted."""
        self._kept[:, members[better]] = self._trial[:, better, 1:]


def _updated(hessian: Floats, step: Floats, change: Floats, usable: Flags) -> Floats:
    """The step and the change are batch × 1 × size."""
    modelled = step @ hessian
    expected, found = modelled @ transposed(step), change @ transposed(step)
    # Powell's damping keeps the matrix positive definite.
    damped = np.maximum(found, 0.2 * expected)
    change = change + (modelled - change) * np.where(
        damped > found, (damped - found) / (expected - found), 0
    )
    update = transposed(change) * (change / damped) - transposed(modelled) * (modelled / expected)
    return np.where(usable[:, None, None] & (expected > 1e-12), hessian + update, hessian)
