"""The covariance of β from the full Hessian, and the linear model that has the same estimates."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.crossproducts import CrossProducts
from mlmshrink.engine.curvature import RankMoves
from mlmshrink.engine.dense import inverse_cholesky, row_products
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.sparse.cholesky import Cholesky

# In standard errors, and at most in η: a separated coefficient's standard error is huge.
_STEP, _MOST_IN_ETA = 2e-5, 1e-4
# A direction in which the criterion is flat adds nothing.
_FLAT = 1e-6


def fixed_precision(centre: Point, zero: Flags) -> Floats:
    """The inverse of Cov(β), allowing for the variances and the dispersion that are not zero."""
    model, layout = centre.model, centre.model.layout
    rank, (alpha, _) = RankMoves(layout, zero, centre.moments[0][0]), model.split(centre.extras)
    information = centre.fixed_information()[0]
    root = inverse_cholesky(information[None])[0]
    m, p, free = len(rank.moves), len(root), int(alpha[0, 0] > 0)
    # The variables: the moves, log α, and β in units of the working model's errors.
    shifts = np.zeros((m + free + p, centre.extras.shape[1]))
    shifts[m : m + free, :1], shifts[m + free :, shifts.shape[1] - p :] = alpha, root
    moves = np.concatenate([rank.moves, np.zeros((free + p, *rank.moves.shape[1:]))])
    reach = np.array([np.abs(row @ model.fixed).max() for row in root])
    steps = np.r_[np.full(m + free, _STEP / 4), np.minimum(_STEP, _MOST_IN_ETA / reach)]

    def gradient(point: Point, growth: Floats) -> Floats:
        return np.c_[rank.gradient(growth, point.gradient_in_e), point.gradient @ shifts[m:].T]

    identity = np.eye(layout.n_columns)
    hessian, here = np.empty((len(steps),) * 2), gradient(centre, identity[None])
    for first in range(0, len(steps), model.batch_size):
        own = slice(first, first + model.batch_size)
        growth = identity + steps[own, None, None] * moves[own]
        extras = centre.extras + steps[own, None] * shifts[own]
        ahead = Point(model, centre.lambdas @ growth, extras, centre.linear)
        hessian[own] = (gradient(ahead, growth) - here) / steps[own, None]
    hessian = (hessian + hessian.T) / 4
    if not np.isfinite(hessian).all():
        return information

    size = np.sqrt(np.abs(hessian.diagonal()[: m + free])) + 1e-150
    curvatures, axes = np.linalg.eigh(hessian[: m + free, : m + free] / size / size[:, None])
    curved = curvatures > _FLAT
    shared = hessian[m + free :, : m + free] / size @ axes[:, curved] / np.sqrt(curvatures[curved])
    left = hessian[m + free :, m + free :] - shared @ shared.T
    # Away from an optimum the Hessian may be indefinite, and the fit has then said so.
    values, vectors = np.linalg.eigh(left)
    half = np.linalg.solve(root, vectors * np.sqrt(np.maximum(values, _FLAT)))
    return half @ half.T


def equivalent_products(centre: Point, exact: Floats, precision: Floats) -> CrossProducts:
    """The working model's, with X's part set so that β and Cov(β) come out as they are here.

    Whatever is said of a linear fit's random effects then holds for this one too.
    """
    model = centre.model
    products = model.products(centre.linear, model.split(centre.extras)[1][0])
    border = model.layout.multiply(exact.T, products.random_fixed)[None]
    border = Cholesky(model.pattern, products, exact[None]).solve(border)
    fixed = row_products(border, border)[0]
    fixed[:-1, :-1] += precision
    fixed[-1, -1] += 1 + fixed[-1, -1]
    return replace(products, fixed=fixed)
