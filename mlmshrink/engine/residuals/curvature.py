"""The observed Hessian in ψ with Λ at its best."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.linear.curvature import Curvature, observed_curvature
from mlmshrink.engine.optimiser.differences import differences, principal_axes
from mlmshrink.engine.residuals.visits import curved_part, second_order
from mlmshrink.engine.residuals.whitened import Whitened

_CENTRAL_STEP, _FORWARD_STEP = 1e-4, 1e-6
# Up to this many parameters, the digits of central differences are worth twice the gradients.
_FEW = 12
# As in lmerTest, a direction in which the criterion is flat adds nothing.
FLAT = 1e-8


class ResidualCurvature(NamedTuple):
    """Changes of ψ, as rows, that make the Hessian diagonal with ``curvatures`` of about one.

    Attributes
    ----------
    moves, cov_slopes, scale_slopes
        What goes with each, as in `Curvature`, while Λ stays at its best.
    at_fixed_psi
        The curvature in Λ.
    """

    psi: Floats
    curvatures: Floats
    moves: Floats
    cov_slopes: Floats
    scale_slopes: Floats
    at_fixed_psi: Curvature


def residual_curvature(
    white: Whitened, centre: Evaluation, zero: Flags, free: Flags, added: Floats | None = None
) -> ResidualCurvature:
    """Differentiate in the ``free`` entries, at the best Λ.

    Away from the minimum, a search gives what its spring has ``added`` to the Hessian.
    """
    local, structure = observed_curvature(centre, zero), white.rows.structure
    # A correlation that cannot be negative may be next to zero.
    longest = np.where(
        structure.bounds(-1)[0, : structure.main.start], 1, white.psi[: structure.main.start] / 9
    )
    steps = np.minimum(_CENTRAL_STEP, structure.joined(longest, np.ones(structure.size)))
    if (exact := second_order(white, centre)) is None:
        hessian, between, cov_slopes, scale_slopes = _by_differences(
            white, centre, local, free, steps
        )
    else:
        hessian, cov_slopes, scale_slopes, _ = exact
        # At the minimum over a free covariance matrix, the gradient in its entries is zero.
        if added is not None or free.sum() + (centre.criterion.scale is None) < exact.n_entries:
            hessian = hessian + curved_part(white, centre, steps)
        hessian, between = hessian[np.ix_(free, free)], np.zeros((free.sum(), 0))
        cov_slopes, scale_slopes = cov_slopes[free], scale_slopes[free]
    follow = -between / np.where(local.curvatures[0] > FLAT, local.curvatures[0], np.inf)
    curvatures, axes = principal_axes(
        hessian + follow @ between.T + (0 if added is None else added)
    )
    psi, follow = np.zeros((len(axes), len(free))), axes.T @ follow
    psi[:, free] = axes.T
    return ResidualCurvature(
        psi,
        curvatures,
        np.tensordot(follow, local.moves[0], 1),
        np.tensordot(axes.T, cov_slopes, 1) + np.tensordot(follow, local.cov_slopes[0], 1),
        axes.T @ scale_slopes + follow @ local.scale_slopes[0],
        local,
    )


def _by_differences(
    white: Whitened, centre: Evaluation, local: Curvature, free: Flags, steps: Floats
) -> list[Floats]:
    """At a fixed Λ, the derivatives of the gradients in ψ and in Λ, of Cov(β) and of log σ²."""
    criterion, unroot = centre.criterion, np.linalg.inv(centre.cov_root[0])
    scale = None if criterion.scale is None else float(criterion.scale)

    def derivatives(changes: Floats) -> list[Floats]:
        rows, point, psi = white, centre, white.psi.copy()
        if changes.any():
            psi[free] += changes[0]
            rows = white.rows.at(psi)
            point = rows.problem.criterion(reml=criterion.reml, scale=scale).at(centre.lambdas)
        relative = point.cov_root @ unroot
        return [
            rows.gradient(point)[None, free],
            2 * np.tensordot(np.subtract(*point.moments()), local.moves[0], ((1, 2), (1, 2))),
            transposed(relative) @ relative,
            np.log(point.scale),
        ]

    central, at_centre = bool(free.sum() <= _FEW), derivatives(np.zeros((1, free.sum())))
    steps = steps if central else np.minimum(steps, _FORWARD_STEP)
    return differences(derivatives, steps[free], at_centre, 1, central=central)
