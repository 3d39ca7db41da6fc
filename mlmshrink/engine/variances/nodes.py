"""A few weighted values of the variances that stand for their posterior.

Nothing here is random: the nodes are a fixed lattice around the peak, with importance weights.
"""

import math
from functools import cache

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.solution import Nodes
from mlmshrink.engine.variances.posterior import VariancePosterior

# The nodes for one parameter, for several, and for several where evaluations cost next to nothing.
_LINE, _FEW, _MANY = 16, 48, 256
_CHEAP_BATCH, _CHEAP_ROWS = 50, 5000
# The residuals' parameters take only this many values, since each has its own cross-products.
_RESIDUAL_VALUES = 8
# The weights are flattened until at least this share of the nodes counts.
_LEAST_EFFICIENCY = 0.2
# In sds: where the posterior's skew is measured.
_REACH = 3.5


def posterior_nodes(posterior: VariancePosterior) -> Nodes:
    """Place the nodes and weigh them."""
    peak, n_residual = posterior.climb(), len(posterior.likelihood.start)
    criterion = posterior.likelihood.criterion(peak[:n_residual])
    at_peak = Nodes([(criterion.products, posterior.lambdas(peak[None]))], np.ones(1))
    if not len(peak):
        return at_peak
    cheap = criterion.batch_size >= _CHEAP_BATCH and criterion.nobs <= _CHEAP_ROWS
    count = _LINE if len(peak) == 1 else _MANY if cheap else _FEW * (1 + len(peak) // 30)
    points, log_proposal = _lattice(count, n_residual, len(peak) - n_residual)
    root = _covariance_root(posterior.curvature, n_residual)
    stretch = np.where(points > 0, *_side_scales(posterior, peak, root))
    positions = peak + np.einsum("ni,ij->nj", points * stretch, root)

    log_weights = posterior.at(positions, gradient=False)[0] - log_proposal
    log_weights += np.log(stretch).sum(axis=1)
    if not (sound := np.isfinite(log_weights)).any():
        return at_peak
    log_weights = log_weights[sound]
    while 1 / (special.softmax(log_weights) ** 2).sum() < _LEAST_EFFICIENCY * len(log_weights):
        log_weights *= 0.9
    runs = posterior.runs(positions[sound])
    parts = [
        (posterior.likelihood.criterion(residual).products, lambdas) for residual, lambdas in runs
    ]
    return Nodes(parts, special.softmax(log_weights))


def _covariance_root(hessian: Floats, n_residual: int) -> Floats:
    """R with R'R the inverse curvature, whose later rows leave the residuals' parameters alone."""
    curvatures, axes = np.linalg.eigh(hessian)
    root = axes / np.sqrt(curvatures) @ axes.T
    return np.linalg.cholesky(root @ root).T if n_residual else root


def _side_scales(posterior: VariancePosterior, peak: Floats, root: Floats) -> Floats:
    """How much wider than that the posterior is, above and below on each axis (Geweke 1989)."""
    heights, _ = posterior.at(peak + _REACH * np.vstack([0 * peak, root, -root]), gradient=False)
    falls = np.nan_to_num(heights[0] - heights[1:], nan=np.inf)
    return np.clip(_REACH / np.sqrt(2 * np.maximum(falls, 0)), 0.3, 3).reshape(2, -1)


@cache
def _lattice(count: int, n_residual: int, n_random: int) -> tuple[Floats, Floats]:
    """Evenly spread points of independent t distributions, and their log density.

    The tails are heavy where there are few parameters. With many, that would waste the nodes.
    """
    df, values = 2.0 + n_residual + n_random, _RESIDUAL_VALUES
    residual = _shares(values, n_residual).repeat(count // values, axis=0)
    random = _shares(count, n_random + bool(n_residual))[:, bool(n_residual) :]
    points = special.stdtrit(df, np.hstack([residual, random]))
    return points, -(df + 1) / 2 * np.log1p(points**2 / df).sum(axis=1)


def _shares(count: int, size: int) -> Floats:
    """Points that fill a unit cube evenly, and each of its sides too."""
    numbers = range(2, 10 * size + 3)
    primes = [n for n in numbers if all(n % m for m in range(2, math.isqrt(n) + 1))]
    turns = np.arange(count)[:, None] * np.r_[1 / count, np.sqrt(primes)][:size] % 1
    return (turns.argsort(axis=0).argsort(axis=0) + 0.5) / count
