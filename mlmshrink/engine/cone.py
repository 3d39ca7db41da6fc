"""The minimum of a quadratic over block-diagonal positive semidefinite matrices."""

import numpy as np

from mlmshrink.arrays import Floats, diagonals, transposed
from mlmshrink.engine.dense import block_eigh
from mlmshrink.engine.layout import Layout

_MAX_ITERATIONS = 20
# Curvatures are kept within this factor of the typical one.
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
    curvatures = np.clip(np.abs(curvatures), _FLAT, 1 / _FLAT)
    hessian = axes * curvatures[:, None] @ transposed(axes)

    w = start - _times(axes, _times(transposed(axes), gradient) / curvatures)
    change, gain = w - start, (gradient * (start - w)).sum(axis=1) / 2
    values, vectors = block_eigh(layout.to_matrix(w), layout.bounds)
    if len(outside := np.flatnonzero(values.min(axis=1, initial=0) < 0)):
        parts = start, gradient, hessian, curvatures, w, values, vectors
        own = parts if len(outside) == len(w) else (part[outside] for part in parts)
        change[outside], gain[outside] = _on_boundary(layout, *own)
    return change / scale, gain


def _on_boundary(
    layout: Layout, start: Floats, gradient: Floats, hessian: Floats, curvatures: Floats,
    w: Floats, values: Floats, vectors: Floats,
) -> tuple[Floats, Floats]:  # fmt: skip
    """From the unconstrained minimum w, with its eigenvalues and eigenvectors."""

    def projected(values: Floats, vectors: Floats) -> tuple[Floats, Floats, Floats]:
        inside = vectors * np.maximum(values, 0)[:, None] @ transposed(vectors)
        change = layout.to_vector(inside) - start
        slope = gradient + _times(hessian, change)
        return change, slope, -((gradient + slope) * change).sum(axis=1) / 2

    # A projected gradient step always descends, so it is the answer to beat.
    safe = start - gradient / curvatures.max(axis=1, keepdims=True)
    best, _, gain = projected(*block_eigh(layout.to_matrix(safe), layout.bounds))
    identity, members = np.eye(layout.n_parameters), np.arange(len(w))
    for _ in range(_MAX_ITERATIONS):
        change, slope, fall = projected(values, vectors)
        better = fall > gain[members]
        best[members[better]], gain[members[better]] = change[better], fall[better]
        residual: Floats = slope + w - start - change
        going = (residual**2).sum(axis=1) > 1e-4 * np.maximum(gain[members], 1e-12)
        if not going.any():
            break
        if not going.all():
            members = members[going]
            parts = (start, gradient, hessian, w, values, vectors, residual)
            start, gradient, hessian, w, values, vectors, residual = (part[going] for part in parts)
        system = identity + (hessian - identity) @ _projection_derivative(layout, values, vectors)
        w = w - np.linalg.solve(system, residual[:, :, None])[:, :, 0]
        values, vectors = block_eigh(layout.to_matrix(w), layout.bounds)
    return best, gain


def _projection_derivative(layout: Layout, values: Floats, vectors: Floats) -> Floats:
    """The derivative of clipping a symmetric matrix's negative eigenvalues to zero."""
    rows, columns = np.transpose(layout.entries)
    positive, size = np.maximum(values, 0), np.abs(values) + 1e-300
    passed = (positive[:, rows] + positive[:, columns]) / (size[:, rows] + size[:, columns])
    turned = layout.to_vector(vectors[:, None] @ layout.directions @ transposed(vectors)[:, None])
    return transposed(turned) * passed[:, None] @ turned
