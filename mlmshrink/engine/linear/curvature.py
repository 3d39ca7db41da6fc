"""The observed Hessian among covariances of one rank, by differences of the gradient."""

from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals, transposed
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.optimiser.differences import differences, principal_axes

# Forward differences keep five digits. Central ones keep eight, and are used where they are cheap.
_FORWARD_STEP, _CENTRAL_STEP = 1e-5, 1e-4
# The shares of a Newton step from that Hessian that are worth trying.
LENGTHS = np.array([2, 1, 0.4, 0.1, 0.02])


@dataclass(frozen=True)
class Curvature:
    """Derivatives in the entries of a triangular N in Λ(I + N), except those of zero columns.

    The parameters are turned and scaled so that the Hessian is diagonal, with ``curvatures``
    of about one where the data determines them. Every field has a batch axis.

    Attributes
    ----------
    moves
        The N of each parameter.
    cov_slopes
        The derivatives of F⁻ᵀ Cov(β) F⁻¹, with Cov(β) = F'F at the centre.
    scale_slopes
        The derivatives of log σ².
    """

    moves: Floats
    gradient: Floats
    curvatures: Floats
    cov_slopes: Floats
    scale_slopes: Floats


class RankMoves:
    """The entries of N that keep the rank, where ``zero`` columns come first in their blocks.

    Attributes
    ----------
    moves
        The N of each, for each member of a batch.
    """

    def __init__(self, layout: Layout, zero: Flags, expected: Floats) -> None:
        pairs = np.array([(j, i) for i, j in layout.cone.entries if not zero[i]], int)
        self._rows, self._columns = pairs.reshape(-1, 2).T
        # Turning a column towards a small one needs a large N.
        reliability = diagonals(expected)
        self._units = np.sqrt(reliability[:, self._columns] / reliability[:, self._rows])
        self.moves = np.zeros((*self._units.shape, layout.n_columns, layout.n_columns))
        self.moves[:, np.arange(len(pairs)), self._rows, self._columns] = self._units

    def gradient(self, growth: Floats, in_e: Floats) -> Floats:
        """The gradient in them at I + N = ``growth``, from that in E. Members come last."""
        gradient = 2 * np.linalg.solve(transposed(growth), in_e)
        return gradient[..., self._rows, self._columns] * self._units


def same_zeros(zero: Flags) -> list[tuple[Flags, Ints]]:
    """Each pattern of zero columns in a batch, and the members that have it."""
    keys = zero @ (1 << np.arange(zero.shape[1]))
    groups = (np.flatnonzero(keys == key) for key in set(keys.tolist()))
    return [(zero[members[0]], members) for members in groups]


def observed_curvature(centre: Evaluation, zero: Flags) -> Curvature:
    """Differentiate around a batch whose members have the same zero columns."""
    criterion, layout, count = centre.criterion, centre.criterion.layout, len(centre.lambdas)
    if not layout.factors:
        none, slopes = np.zeros((count, 0)), np.zeros((count, 0, *centre.cov_root.shape[1:]))
        return Curvature(
            moves=np.zeros((count, 0, 0, 0)),
            gradient=none,
            curvatures=none,
            cov_slopes=slopes,
            scale_slopes=none,
        )
    rank = RankMoves(layout, zero, centre.moments()[0])
    moves, unroot = rank.moves.swapaxes(0, 1), np.linalg.inv(centre.cov_root)

    central, size = criterion.batch_size >= len(moves), max(criterion.batch_size // count, 1)
    # Groups that dwarf the residual cost the gradient digits, and then longer steps are better.
    shortest, power = (_CENTRAL_STEP, 1 / 3) if central else (_FORWARD_STEP, 1 / 2)
    step = np.maximum(shortest, centre.noise**power)

    def derivatives(changes: Floats) -> list[Floats]:
        """Over each member's step, so that all members can take steps of one."""
        growth = np.eye(layout.n_columns) + step[:, None, None] * np.tensordot(changes, moves, 1)
        point = centre
        if changes.any():
            repeated = criterion.members(np.tile(np.arange(count), len(changes)))
            point = repeated.at(np.concatenate(centre.lambdas @ growth))
        relative = point.cov_root.reshape(len(changes), *unroot.shape) @ unroot
        gradient = rank.gradient(growth, np.subtract(*point.moments()).reshape(growth.shape))
        return [
            gradient / step[:, None],
            transposed(relative) @ relative / step[:, None, None],
            np.log(point.scale).reshape(len(changes), count) / step,
        ]

    at_centre = derivatives(np.zeros((1, len(moves))))
    found = differences(derivatives, np.ones(len(moves)), at_centre, size, central=central)
    curvatures, axes = principal_axes(found[0].swapaxes(0, 1))
    return Curvature(
        moves=np.einsum("bij,ib...->bj...", axes, moves, optimize=len(moves) > 10),
        gradient=np.einsum("bij,bi->bj", axes, at_centre[0][0] * step[:, None]),
        curvatures=curvatures,
        cov_slopes=np.einsum("bij,ib...->bj...", axes, found[1], optimize=len(moves) > 10),
        scale_slopes=np.einsum("bij,ib->bj", axes, found[2]),
    )
