"""The minimum of a quadratic over block-diagonal positive semidefinite matrices."""

import numpy as np

from mlmshrink.arrays import Floats, diagonals, transposed
from mlmshrink.engine.dense import block_eigh
from mlmshrink.engine.layout import Layout

_MAX_ITERATIONS = 20
# Curvatures below this share of the typical one are raised to it.
_FLAT = 1e-7


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def minimise_on_cone(
    layout: Layout, start: Floats, gradient: Floats, hessian: Floats
) -> tuple[Floats, Floats]:
    """The change from ``start`` that minimises the quadratic, and how far that lowers it.

    This is Newton's method on Robinson's normal map: the answer is the projection Π(w) of the
    w that solves ∇q(Π(w)) + w - Π(w) = 0. For variances alone it is an active-set method.
    """
    # One scale for each block leaves the cone as it is and makes the curvatures about one.
    scale = np.sqrt(np.maximum(diagonals(hessian) @ layout.block_means, _FLAT))
    start, gradient = start * scale, gradient / scale
    curvatures, axes = np.linalg.eigh(hessian / scale[:, None] / scale[:, :, None])
    curvatures = np.maximum(np.abs(curvatures), _FLAT)
    hessian = axes * curvatures[:, None] @ transposed(axes)

    w = start - _times(axes, _times(transposed(axes), gradient) / curvatures)
    values, vectors = block_eigh(layout.to_matrix(w), layout.bounds)
    if values.min(initial=0) >= 0:
        return (w - start) / scale, (gradient * (start - w)).sum(axis=1) / 2

    def projected(values: Floats, vectors: Floats) -> tuple[Floats, Floats, Floats]:
        inside = vectors * np.maximum(values, 0)[:, None] @ transposed(vectors)
        change = layout.to_vector(inside) - start
        slope = gradient + _times(hessian, change)
        return change, slope, -((gradient + slope) * change).sum(axis=1) / 2

    # A projected gradient step always descends, so it is the answer to beat.
    safe = start - gradient / curvatures.max(axis=1, keepdims=True)
    best, _, gain = projected(*block_eigh(layout.to_matrix(safe), layout.bounds))
    identity = np.eye(layout.n_parameters)
    for _ in range(_MAX_ITERATIONS):
        change, slope, fall = projected(values, vectors)
        best, gain = np.where((fall > gain)[:, None], change, best), np.maximum(fall, gain)
        residual = slope + w - start - change
        if ((residual**2).sum(axis=1) <= 1e-4 * np.maximum(gain, 1e-12)).all():
            break
        jacobian = _projection_derivative(layout, values, vectors)
        system = identity + (hessian - identity) @ jacobian
        w = w - np.linalg.solve(system, residual[:, :, None])[:, :, 0]
        values, vectors = block_eigh(layout.to_matrix(w), layout.bounds)
    return best / scale, gain


def _projection_derivative(layout: Layout, values: Floats, vectors: Floats) -> Floats:
    """The derivative of clipping a symmetric matrix's negative eigenvalues to zero."""
    rows, columns = np.transpose(layout.entries)
    positive, size = np.maximum(values, 0), np.abs(values) + 1e-300
    passed = (positive[:, rows] + positive[:, columns]) / (size[:, rows] + size[:, columns])
    turned = layout.to_vector(vectors[:, None] @ layout.directions @ transposed(vectors)[:, None])
    return transposed(turned) * passed[:, None] @ turned
