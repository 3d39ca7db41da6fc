"""The observed Hessian among covariances of one rank, by differences of the gradient."""

from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.criterion import Evaluation
from mlmshrink.engine.layout import Layout

# Forward differences keep five digits. Central ones keep eight, and are used where they are cheap.
_FORWARD_STEP, _CENTRAL_STEP = 1e-5, 1e-4


@dataclass(frozen=True)
class Curvature:
    """Derivatives in the entries of a triangular N in Λ(I + N), except those of zero columns.

    The parameters are turned and scaled so that the Hessian is diagonal, with ``curvatures``
    of about one where the data determines them.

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
        The N of each.
    """

    def __init__(self, layout: Layout, zero: Flags, expected: Floats) -> None:
        pairs = np.array([(j, i) for i, j in layout.entries if not zero[i]], int)
        self._rows, self._columns = pairs.reshape(-1, 2).T
        # Turning a column towards a small one needs a large N.
        reliability = expected.diagonal()
        self._units = np.sqrt(reliability[self._columns] / reliability[self._rows])
        self.moves = np.zeros((len(pairs), layout.n_columns, layout.n_columns))
        self.moves[np.arange(len(pairs)), self._rows, self._columns] = self._units

    def gradient(self, growth: Floats, in_e: Floats) -> Floats:
        """The gradient in them at I + N = ``growth``, from that in E."""
        gradient = 2 * np.linalg.solve(transposed(growth), in_e)
        return gradient[:, self._rows, self._columns] * self._units


def observed_curvature(centre: Evaluation, zero: Flags) -> Curvature:
    """Differentiate around a batch of one."""
    criterion, layout = centre.criterion, centre.criterion.layout
    rank = RankMoves(layout, zero, centre.moments()[0][0])
    moves = rank.moves
    unroot = np.linalg.inv(centre.cov_root[0])

    def derivatives(steps: Floats) -> tuple[Floats, Floats, Floats]:
        growth = np.eye(layout.n_columns) + steps
        point = criterion.at(centre.lambdas @ growth) if steps.any() else centre
        relative = point.cov_root @ unroot
        return (
            rank.gradient(growth, np.subtract(*point.moments())),
            transposed(relative) @ relative,
            np.log(point.scale),
        )

    at_centre = derivatives(np.zeros_like(centre.lambdas))
    hessian, slopes = np.empty((len(moves),) * 2), np.empty((len(moves), *unroot.shape))
    scales = np.empty(len(moves))
    central = criterion.batch_size >= len(moves)
    # Groups that dwarf the residual cost the gradient digits, and then longer steps are better.
    step = (
        max(_CENTRAL_STEP, centre.noise ** (1 / 3))
        if central
        else max(_FORWARD_STEP, centre.noise**0.5)
    )
    for first in range(0, len(moves), criterion.batch_size):
        batch = slice(first, first + criterion.batch_size)
        ahead = derivatives(step * moves[batch])
        behind = derivatives(-step * moves[batch]) if central else at_centre
        for out, a, b in zip((hessian, slopes, scales), ahead, behind, strict=True):
            out[batch] = (a - b) / (step * (1 + central))

    size = np.sqrt(np.abs(hessian.diagonal())) + 1e-150
    scaled = np.nan_to_num((hessian + hessian.T) / 2 / size / size[:, None])
    curvatures, axes = np.linalg.eigh(scaled)
    axes = axes / size[:, None]
    return Curvature(
        moves=np.tensordot(axes, moves, (0, 0)),
        gradient=at_centre[0][0] @ axes,
        curvatures=curvatures,
        cov_slopes=np.tensordot(axes, slopes, (0, 0)),
        scale_slopes=scales @ axes,
    )
