"""The minimum of a quadratic whose first variables must stay in a cone of covariances."""

import math

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.dense import eigen, from_eigen, product, times
from mlmshrink.engine.jit import fortran, kernel, subroutine
from mlmshrink.engine.optimiser.cone import Cone, congruence_map, to_matrix, to_vector

_MAX_ITERATIONS = 20
# Curvatures are kept within this factor of the typical one.
_FLAT = 1e-7


def minimise_quadratic(cone: Cone, start: Floats, model: Floats) -> tuple[Floats, Floats]:
    """For a batch, the change from ``start`` to the minimum, and how far the quadratic falls.

    ``model`` has each member's gradient as its first row and then the Hessian, and is overwritten.
    The variables after the cone's are free. A member without a minimum has a fall of NaN.
    """
    (batch, _, n), m, k = model.shape, cone.n_parameters, cone.n_columns
    change, gain = np.empty((batch, n)), np.empty(batch)
    scratch = np.zeros((4, m, m)), np.zeros((3, k, k)), np.empty((10, 3 * m + 1))
    _minimise(cone.entries, cone.bounds, cone.whole, start, model, change, gain, *scratch)
    return change, gain


@kernel(vectorised=False)
def _minimise(
    entries: Ints, bounds: Ints, whole: Ints, starts: Floats, models: Floats,
    changes: Floats, gains: Floats, squares: Floats, corners: Floats, vectors: Floats,
) -> None:  # fmt: skip
    m, n = len(entries), changes.shape[1]
    hessian, axes, scale, curvatures = squares[0], squares[1], vectors[3], vectors[4]
    start, gradient, w = vectors[0], vectors[1], vectors[2]
    for member in range(len(models)):
        model, change, fall = models[member], changes[member], 0.0
        # The free variables go first. Their columns become H₂₂⁻¹ times what they were.
        for j in range(m, n):
            change[j] = model[0, j]
        if n > m and fortran("dposv", ("L", n - m, m + 1, model[m + 1, m:], n, model[0, m:], n)):
            fall = math.nan
        for j in range(m, n):
            fall += change[j] * model[0, j] / 2
            for row in range(m + 1):
                for i in range(m):
                    model[row, i] -= model[row, j] * model[j + 1, i]

        # One scale for each block leaves the cone as it is and makes the curvatures about one.
        first = 0
        for block in range(len(bounds) - 1):
            width, total = bounds[block + 1] - bounds[block], 0.0
            last = first + width * (width + 1) // 2
            for i in range(first, last):
                total += model[i + 1, i] / (last - first)
            for i in range(first, last):
                scale[i] = math.sqrt(_FLAT if total < _FLAT else total)
            first = last
        for i in range(m):
            start[i], gradient[i] = starts[member, i] * scale[i], model[0, i] / scale[i]
            for j in range(m):
                axes[i, j] = model[i + 1, j] / (scale[i] * scale[j])
                fall += 0.0 * (axes[i, j] + start[i] + gradient[i])
        gains[member] = fall
        if math.isnan(fall):
            continue

        eigen(axes, whole, curvatures, vectors[9])
        steepest = 0.0
        for i in range(m):
            curvatures[i] = min(max(abs(curvatures[i]), _FLAT), 1 / _FLAT)
            w[i], steepest = 1 / curvatures[i], max(steepest, curvatures[i])
        from_eigen(hessian, axes, curvatures, squares[3])
        from_eigen(squares[2], axes, w, squares[3])
        times(w, squares[2], gradient)
        gains[member] += _on_cone(entries, bounds, steepest, change, squares, corners, vectors)
        for i in range(m):
            change[i] /= scale[i]
        for j in range(m, n):
            change[j] = -model[0, j]
            for i in range(m):
                change[j] -= model[i + 1, j] * change[i]


@subroutine
def _on_cone(
    entries: Ints, bounds: Ints, steepest: float, best: Floats,
    squares: Floats, corners: Floats, vectors: Floats,
) -> float:  # fmt: skip
    """Write the best change and return its fall, given the unconstrained step backwards in w.

    This is Newton's method on Robinson's normal map: the answer is the projection Π(w) of the
    w that solves ∇q(Π(w)) + w - Π(w) = 0. For variances alone it is an active-set method.
    """
    m, hessian, system, derivative = len(entries), squares[0], squares[1], squares[2]
    start, gradient, w = vectors[0], vectors[1], vectors[2]
    axes, values, clipped = corners[0], vectors[4], vectors[5]
    change, residual, safe, work = vectors[6], vectors[7], vectors[8], vectors[9]
    for i in range(m):
        w[i], safe[i] = start[i] - w[i], start[i] - gradient[i] / steepest
    gain = -math.inf
    # A projected gradient step always descends, so it comes first as the answer to beat.
    for iteration in range(_MAX_ITERATIONS + 1):
        to_matrix(axes, w if iteration else safe, entries)
        eigen(axes, bounds, values, work)
        for i in range(len(axes)):
            clipped[i] = max(values[i], 0.0)
        from_eigen(corners[1], axes, clipped, corners[2])
        to_vector(change, corners[1], entries)
        for i in range(m):
            change[i] -= start[i]
        fall, size = -times(residual, hessian, change) / 2, 0.0
        for i in range(m):
            residual[i] += gradient[i] + w[i] - start[i] - change[i]
            fall, size = fall - gradient[i] * change[i], size + residual[i] * residual[i]
        if fall > gain:
            gain = fall
            for i in range(m):
                best[i] = change[i]
        if not iteration:
            continue
        if not size > 1e-4 * max(gain, 1e-12):
            break
        # Along the eigenvectors, Π's derivative passes a share of each coordinate.
        for entry in range(m):
            i, j = entries[entry, 0], entries[entry, 1]
            work[entry] = (clipped[i] + clipped[j]) / (abs(values[i]) + abs(values[j]) + 1e-300)
        congruence_map(system, axes, entries)
        from_eigen(derivative, system, work, squares[3])
        product(system, derivative, hessian)
        for i in range(m):
            for j in range(m):
                system[i, j] += (i == j) - derivative[i, j]
        if fortran("dgesv", (m, 1, system, m, work, residual, m)):
            break
        for i in range(m):
            w[i] -= residual[i]
    return gain
