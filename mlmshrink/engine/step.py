"""One Newton step for the covariance matrices, which may end on the boundary.

The step is taken in the covariances themselves, where the criterion is close to quadratic, and
in coordinates that make each block's expected Σuᵢuᵢ' a multiple of the identity. There an
eigenvalue of the covariance is the mean reliability of that direction, whatever the units.
"""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, diagonals, transposed
from mlmshrink.engine.cone import minimise_on_cone
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.curvature import observed_curvature, same_zeros
from mlmshrink.engine.dense import block_eigh, inverse_cholesky
from mlmshrink.engine.layout import Layout

# A zero variance is evaluated at this reliability, since at zero itself Λ hides the gradient.
# Rounding in I - S and the distance from zero then both cost eight digits.
FLOOR = 1e-8
_NEGLIGIBLE = 10 * FLOOR
# One step lets σ² fall to this share of its value at most.
_MAX_FALL = 0.01
# A squared gradient this small, as a balanced design has after one step, needs no Hessian.
_STATIONARY = 1e-12
_LENGTHS = np.array([2, 1, 0.4, 0.1, 0.02])


class Step(NamedTuple):
    """A step for each member of a batch, from the covariance ``basis @ origin @ basis.T``.

    Attributes
    ----------
    value
        The criterion at the origin, with the variances that are at the floor taken as zero.
    slope
        Its derivative along the step.
    gain
        The fall that the quadratic model predicts. It is zero only where the gradient vanishes
        inside the cone and points outwards on its boundary.
    """

    basis: Floats
    origin: Floats
    change: Floats
    value: Floats
    slope: Floats
    gain: Floats


def move(layout: Layout, basis: Floats, covariance: Floats) -> tuple[Floats, Flags]:
    """Λ along the axes of a covariance, and which of its columns stand for a zero variance."""
    values, vectors = block_eigh(covariance, layout.bounds)
    zero = values < _NEGLIGIBLE
    return basis @ vectors * np.sqrt(np.where(zero, FLOOR, values))[:, None], zero


def _whitener(reliability: Floats) -> Floats:
    return inverse_cholesky(reliability + 1e-14 * np.eye(reliability.shape[1]))


def natural_coordinates(point: Evaluation) -> tuple[Floats, Floats]:
    """For a batch of one, a step's basis B and the root A of its origin, with Λ = BA."""
    reliability = point.moments()[0] / point.criterion.layout.column_levels
    whiten = _whitener(reliability)[0]
    return point.lambdas[0] @ whiten.T, np.linalg.inv(whiten).T


def in_coordinates(moments: Floats, roots: Floats) -> Floats:
    """Take moments at Λ = BA, or the gradient that they make, to the coordinates AA'."""
    inverse = np.linalg.inv(roots)
    return transposed(inverse) @ moments @ inverse


class Local:
    """A batch of points in a step's coordinates, from the criterion's value and its moments.

    ``tilt`` is whatever else there is in the gradient.
    """

    def __init__(
        self, layout: Layout, lambdas: Floats, value: Floats,
        moments: tuple[Floats, Floats], tilt: Floats | float = 0.0,
    ) -> None:  # fmt: skip
        (expected, observed), levels = moments, layout.column_levels
        reliability, gradient = expected / levels, expected - observed + tilt
        free = diagonals(reliability) >= _NEGLIGIBLE
        self.value = value - (diagonals(gradient) * ~free).sum(axis=1)

        self._layout, self._whiten = layout, (whiten := _whitener(reliability))
        unwhiten = whiten @ reliability
        self.origin = unwhiten * free[:, None] @ transposed(unwhiten)
        self._surprise = whiten @ (observed / levels) @ transposed(whiten)
        self.gradient = layout.to_vector(whiten @ gradient @ transposed(whiten))
        self.basis = lambdas @ transposed(whiten)

    def maps(self, near: Flags) -> Floats:
        """The maps of u whose average information imitates another Hessian.

        Far from the optimum that is Fisher's, which solves a balanced design in one step from
        anywhere. For the members that are ``near`` it is the observed one, twice the average
        less Fisher's.
        """
        layout, whiten = self._layout, self._whiten
        ratios, axes = block_eigh(self._surprise, layout.bounds)
        wanted = np.where(near[:, None], np.maximum(2 * ratios - 1, 0.1), 1)
        rescale = axes * np.sqrt(wanted / np.maximum(ratios, 1e-9))[:, None] @ transposed(axes)
        return transposed(whiten)[:, None] @ layout.directions @ (rescale @ whiten)[:, None]


def newton_step(point: Evaluation, near: Flags) -> Step:
    """The step to the minimum of a quadratic model over positive semidefinite covariances."""
    criterion, layout = point.criterion, point.criterion.layout
    local = Local(layout, point.lambdas, point.value, point.moments())
    basis, origin, value, gradient = local.basis, local.origin, local.value, local.gradient
    if (gradient**2 @ layout.inverse_levels < _STATIONARY).all():
        return Step(basis, origin, np.zeros_like(origin), value, 0 * value, 0 * value)

    hessian = point.information(local.maps(near), point.modes)
    start = layout.to_vector(origin)
    if (broken := ~np.isfinite(value + hessian.sum(axis=(1, 2)))).any():
        value[broken], start[broken], gradient[broken] = np.inf, 0, 0
        hessian[broken] = np.eye(layout.n_parameters)
    if criterion.scale is None:
        change, gain = _step_with_sigma(layout, criterion.df, start, gradient, hessian)
    else:
        change, gain = minimise_on_cone(layout, start, gradient, hessian)
    slope = (gradient * change).sum(axis=1)
    return Step(basis, origin, layout.to_matrix(change), value, slope, gain)


def _step_with_sigma(
    layout: Layout, df: int | Floats, start: Floats, gradient: Floats, hessian: Floats
) -> tuple[Floats, Floats]:
    """Let σ² change too, by the share d, with the covariances held in units of the old σ².

    Stepping in the ratios themselves would need many steps wherever σ² has far to go.
    """
    cross = layout.traces - (hessian @ start[:, :, None])[:, :, 0]
    # The imitated Hessian must leave σ some information of its own, as the real one does.
    steadied = hessian + 1e-6 * layout.traces.max() * np.eye(layout.n_parameters)
    shared = np.minimum(layout.traces @ np.linalg.inv(steadied) @ layout.traces, 4 * df)
    own = np.maximum(df, shared + 0.3 * (df - start @ layout.traces))
    curvature = np.maximum(own - ((layout.traces + cross) * start).sum(axis=1), 1e-3 * df)
    pull, tilt = (gradient * start).sum(axis=1) / curvature, cross / curvature[:, None]
    change, gain = minimise_on_cone(
        layout, start, gradient + cross * pull[:, None], hessian - cross[:, :, None] * tilt[:, None]
    )
    d = pull - (tilt * change).sum(axis=1)
    length = (1 - _MAX_FALL) / np.maximum(-d, 1 - _MAX_FALL)
    in_ratios = (change - d[:, None] * start) * (length / (1 + length * d))[:, None]
    return in_ratios, gain + pull**2 * curvature / 2


def exact_newton_points(criterion: Criterion, lambdas: Floats) -> tuple[Floats, Flags]:
    """For a batch, Λ of the same rank from the observed Hessian itself, and whether each is better.

    That costs a gradient for each parameter. It is for the flat and curved valleys that few
    groups can give, where the imitation crawls.
    """
    layout, everyone = criterion.layout, criterion.at(lambdas)
    zero = diagonals(everyone.moments()[0]) < _NEGLIGIBLE * layout.column_levels
    trials = np.repeat(lambdas[None], len(_LENGTHS) + 1, axis=0)
    for pattern, own in same_zeros(zero):
        centre = everyone if len(own) == len(zero) else criterion.members(own).at(lambdas[own])
        local = observed_curvature(centre, pattern)
        direction = -local.gradient / np.maximum(np.abs(local.curvatures), 1e-6)
        step = lambdas[own] @ np.einsum("bi,bijk->bjk", direction, local.moves)
        trials[1:, own] += _LENGTHS[:, None, None, None] * step
    trials, members = trials * ~zero[:, None], np.arange(len(lambdas))
    size = max(criterion.batch_size // len(members), 1)
    parts = (trials[first : first + size] for first in range(0, len(trials), size))
    values = [
        criterion.members(np.tile(members, len(p))).at(np.concatenate(p)).value for p in parts
    ]
    best = np.nan_to_num(np.concatenate(values), nan=np.inf).reshape(len(trials), -1).argmin(axis=0)
    return trials[best, members], best > 0
