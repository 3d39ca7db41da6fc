"""The Hessian in closed form, for series on a few common visits and without random effects.

Every series' R is then a part of one matrix over the visits. Its inverse Q, padded with zeros, lets
sums over the series be products of matrices, whose cost does not grow with the parameters.
"""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.optimiser.differences import differences
from mlmshrink.engine.residuals.blocks import Block
from mlmshrink.engine.residuals.whitened import Whitened

# Of visits times the columns of [X y]. One array has the square of this many numbers.
_MOST_VALUES = 2500


class SecondOrder(NamedTuple):
    """Derivatives in ψ, as `Curvature` has them, and the number of R's distinct entries.

    The Hessian leaves out R's second derivatives.
    """

    hessian: Floats
    cov_slopes: Floats
    scale_slopes: Floats
    n_entries: int


def second_order(white: Whitened, point: Evaluation) -> SecondOrder | None:
    """With P = Q - U'U and u = Py, the Hessian is 2u'RₖPRₗu - tr(PRₖPRₗ). ML's trace has Q for P.

    None is for the models that do not have this form.
    """
    block, criterion, p = white.whitening, point.criterion, point.criterion.n_fixed
    if (
        criterion.layout.factors
        or not isinstance(block, Block)
        or (grid := block.series.grid) is None
    ):
        return None
    if (visits := len(grid.entries)) * (p + 1) > _MOST_VALUES:
        return None
    padded = np.zeros((len(block.series.bounds) - 1, visits, p + 1))
    padded.reshape(-1, p + 1)[grid.rows] = block.transposed(white.terms(point, slice(None))[0][1]).T
    flat, slopes = padded.reshape(len(padded), -1), block.jacobian[grid.entries.ravel()]
    # For each parameter, [U; u] Rₖ [U; u]'.
    forms = (slopes.T @ _regrouped(flat.T @ flat, visits, p + 1)).reshape(-1, p + 1, p + 1)

    inverses = np.zeros((len(grid.counts), visits**2))
    inverses.ravel()[grid.pairs] = np.concatenate([transposed(r) @ r for r in block.roots], None)
    used = np.ascontiguousarray(padded[:, :, 0 if criterion.reml else p :])
    others = 2 * np.add.reduceat((used @ transposed(used)).reshape(len(used), -1), grid.starts)
    others -= grid.counts[:, None] * inverses
    hessian = slopes.T @ _regrouped(inverses.T @ others, visits, visits) @ slopes

    fixed, between, with_sigma = forms[:, :p, :p], forms[:, p, :p], forms[:, p, p]
    scale_slopes, flat = (
        -with_sigma * (criterion.scale is None) / criterion.df,
        fixed.reshape(len(fixed), -1),
    )
    hessian += (
        np.outer(with_sigma, scale_slopes)
        - 2 * between @ between.T
        - criterion.reml * (flat @ flat.T)
    )
    return SecondOrder(
        hessian, fixed + scale_slopes[:, None, None] * np.eye(p), scale_slopes, len(block.jacobian)
    )


def curved_part(white: Whitened, point: Evaluation, steps: Floats) -> Floats:
    """What R's second derivatives add to that Hessian, by central differences of its first."""
    block = white.whitening
    assert isinstance(block, Block)
    gradient = block.in_entries(white.terms(point))[None]

    def chained(changes: Floats) -> list[Floats]:
        return [gradient @ block.series.at(white.psi + changes[0]).jacobian]

    return differences(chained, steps, [white.psi[None]], 1, central=True)[0]


def _regrouped(matrix: Floats, outer: int, inner: int) -> Floats:
    """A matrix with the rows (a, i) and the columns (b, j), as one with (a, b) and (i, j)."""
    return matrix.reshape(outer, inner, outer, inner).swapaxes(1, 2).reshape(outer**2, inner**2)
