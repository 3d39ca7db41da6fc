"""The integral over u, by Laplace's approximation or by adaptive Gauss-Hermite quadrature."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.modes import Modes
from mlmshrink.engine.rows.crossproducts import Blocks

_VALUES_AT_A_TIME = 50_000


class Integral(NamedTuple):
    """What the criterion and its gradient need of either method.

    Attributes
    ----------
    excess
        What to add to -2ℓ + u'u + log|C|.
    spread
        The blocks S̃ through which a change of C acts. For Laplace's, those of C⁻¹.
    squares
        The K × K sums of the posterior mean of uu'. With S̃, they make up u's second moments.
    score, drift, alpha_slope
        The posterior means of the rows' scores, of the gradient in u, and of dℓ/dα.
    pending
        A change of u that the first and last of those have yet to follow.
    """

    excess: Floats
    spread: Blocks
    squares: Floats
    score: Floats
    drift: Floats | float
    alpha_slope: Floats | float
    pending: Floats | float


def laplace(model: Model, modes: Modes, alpha: Floats) -> Integral:
    """One node, at the mode itself."""
    trial, outcome = modes.trial, model.outcome
    alpha_slope: Floats | float = 0.0
    if outcome.dispersed:
        alpha_slope = outcome.loglik_slope(trial.eta, alpha).sum(axis=1)
    return Integral(
        excess=-(modes.residual * modes.step).sum(axis=1),
        spread=modes.cholesky.selected_inverse,
        squares=model.layout.outer_sums(trial.u + modes.step, trial.u + modes.step),
        score=trial.terms.score,
        drift=0.0,
        alpha_slope=alpha_slope,
        pending=modes.step,
    )


@lru_cache(maxsize=16)
def _grid(nodes: int, width: int) -> tuple[Floats, Floats]:
    """The nodes × width points, and the logarithms of their weights over the normal density."""
    points, weights = special.roots_hermitenorm(nodes)
    chosen = np.array(list(product(range(nodes), repeat=width)))
    return points[chosen], (np.log(weights / weights.sum()) + points**2 / 2)[chosen].sum(axis=1)


def _roots(lambdas: Floats, inverse: Floats) -> Floats:
    """Each level's T with TT' = C⁻¹, as batch × levels × k × k, turned to make ΛT triangular.

    The nodes then depend on the covariance alone, and not on the origins of the slopes.
    """
    blocks = inverse.transpose(0, 3, 1, 2)
    if blocks.shape[-1] == 1:
        return np.sqrt(blocks)
    sound = np.isfinite(blocks).all(axis=(2, 3), keepdims=True)
    values, axes = np.linalg.eigh(np.where(sound, blocks, 0))
    roots = axes * np.sqrt(np.abs(values))[:, :, None]
    return roots @ np.linalg.qr(transposed(lambdas[:, None, ::-1] @ roots))[0]


def quadrature(model: Model, modes: Modes, lambdas: Floats, alpha: Floats) -> Integral:
    """For one grouping factor. The nodes' own movement with the parameters is in the result."""
    layout, outcome, trial = model.layout, model.outcome, modes.trial
    (batch, n), (levels,), (width,) = trial.eta.shape, layout.levels, layout.widths
    roots = _roots(lambdas, modes.cholesky.inverse_blocks[0])
    centre, codes = layout.of_factor(trial.u, 0), model.refill.codes[0]
    by_row = (lambdas[:, None] @ roots).transpose(2, 3, 0, 1).take(codes, axis=3)
    loads = np.einsum("acbn,an->cbn", by_row, model.random[0])
    at_centre = model.refill.level_sums(trial.terms.loglik) - (centre**2).sum(axis=1) / 2

    # Sums over the nodes of the integrand times 1, the gradient, it times the node, and uu'.
    total, drift = np.zeros((batch, levels)), np.zeros(centre.shape)
    stretch, squares = np.zeros((2, batch, width, width, levels))
    score, alpha_slope = np.zeros((batch, n)), np.zeros((batch, levels))
    all_points, log_weights = _grid(model.nodes, width)
    size = max(_VALUES_AT_A_TIME // (batch * n), 1)
    for first in range(0, len(all_points), size):
        points = all_points[first : first + size]
        eta = trial.eta + np.tensordot(points, loads, 1)
        loglik, scores, _, _ = outcome.terms(eta, alpha)
        u = centre + np.einsum("blac,qc->qbal", roots, points)
        heights = model.refill.level_sums(loglik) - (u**2).sum(axis=2) / 2 - at_centre
        mass = np.exp(heights + log_weights[first : first + size, None, None])
        # A node at which the mean overflows has no mass.
        lost = ~(mass > 0)
        mass[lost] = 0
        scores = np.nan_to_num(scores, posinf=0, neginf=0) if lost.any() else scores
        scores *= mass.take(codes, axis=2)
        level_scores = model.z_transposed_times(scores.reshape(-1, n)).reshape(u.shape)
        weighted = u * mass[:, :, None]
        gradient = transposed(lambdas) @ level_scores - weighted
        total += mass.sum(axis=0)
        drift += gradient.sum(axis=0)
        stretch += np.einsum("qbal,qc->bacl", gradient, points)
        squares += np.einsum("qbal,qbcl->bacl", weighted, u)
        score += scores.sum(axis=0)
        if outcome.dispersed:
            slopes = model.refill.level_sums(outcome.loglik_slope(eta, alpha))
            alpha_slope += np.where(lost, 0, mass * slopes).sum(axis=0)

    shape = np.eye(width) + np.einsum("blad,bacl,bl->bldc", roots, stretch, 1 / total)
    shape = np.tril(shape) + transposed(np.tril(shape, -1))
    return Integral(
        excess=-2 * np.log(total).sum(axis=1),
        spread=Blocks((np.einsum("blad,blde,blce->bacl", roots, shape, roots),), {}),
        squares=(squares / total[:, None, None]).sum(axis=3),
        score=score / total.take(codes, axis=1),
        drift=(drift / total[:, None]).reshape(batch, -1),
        alpha_slope=(alpha_slope / total).sum(axis=1),
        pending=0.0,
    )
