"""Coordinates for the covariance matrices in which a Newton step is well scaled.

They are linear in the covariances, where the criterion is close to quadratic, and they make each
block's expected Σuᵢuᵢ' a multiple of the identity. There an eigenvalue of the covariance is the
mean reliability of that direction, whatever the units.
"""

import math
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.dense import (
    absolute,
    eigen,
    from_eigen,
    inverse_cholesky,
    invert_cholesky,
    product,
)
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.optimiser.cone import Cone, to_matrix, to_vector

# A zero variance is evaluated at this reliability, since at zero itself Λ hides the gradient.
# Rounding in I - S and the distance from zero then both cost eight digits.
FLOOR = 1e-8
NEGLIGIBLE = 10 * FLOOR
_RIDGE = 1e-14


class Local(NamedTuple):
    """A batch of points, each with the covariance ``basis @ origin @ basis.T``.

    Attributes
    ----------
    value
        The criterion, with the variances that are at the floor taken as zero.
    origin, gradient
        In the cone's coordinates.
    left, right
        The average information of the maps left' D right of u, for the cone's directions D,
        imitates another Hessian. Far from the optimum that is Fisher's, which solves a balanced
        design in one step. Near it, it is the observed one: twice the average less Fisher's.
    """

    value: Floats
    basis: Floats
    origin: Floats
    gradient: Floats
    left: Floats
    right: Floats

    def mapped(self, layout: Layout, modes: Floats) -> Floats:
        """Batch × parameters × q: those maps, applied to u."""
        return layout.mapped(self.left, layout.multiply(self.right, modes))


def local_coordinates(
    layout: Layout, lambdas: Floats, value: Floats, moments: Floats, slopes: Floats, near: Flags
) -> Local:
    """From the expected and observed Σuᵢuᵢ', and ``slopes``, the gradient in E of Λ(I + E)Λ'."""
    cone, batch, k = layout.cone, len(value), layout.n_columns
    value, matrices = value.copy(), np.empty((3, batch, k, k))
    vectors = np.empty((2, batch, cone.n_parameters))
    _whiten(
        cone.entries, cone.bounds, layout.column_levels, np.ascontiguousarray(lambdas), moments,
        slopes, near, value, matrices, vectors, np.empty((3, k, k)), np.empty((2, 3 * k)),
    )  # fmt: skip
    return Local(value, matrices[0], vectors[0], vectors[1], matrices[1], matrices[2])


@kernel(vectorised=False)
def _whiten(
    entries: Ints, bounds: Ints, levels: Floats, lambdas: Floats, moments: Floats, slopes: Floats,
    near: Flags, value: Floats, matrices: Floats, vectors: Floats, squares: Floats, lines: Floats,
) -> None:  # fmt: skip
    k, first, second, work, sizes = len(levels), squares[0], squares[1], squares[2], lines[0]
    for member in range(len(value)):
        whiten, right = matrices[1, member], matrices[2, member]
        for i in range(k):
            for j in range(k):
                first[i, j] = whiten[i, j] = moments[0, member, i, j] / levels[i]
                right[i, j] = moments[1, member, i, j] / levels[i]
            whiten[i, i] += _RIDGE
            sizes[i] = first[i, i] >= NEGLIGIBLE
            value[member] -= slopes[member, i, i] * (1 - sizes[i])
        invert_cholesky(whiten)
        product(matrices[0, member], lambdas[member], whiten)
        product(second, whiten, first)
        from_eigen(first, second, sizes, work)
        to_vector(vectors[0, member], first, entries)
        product(work, whiten, slopes[member])
        product(first, work, whiten)
        to_vector(vectors[1, member], first, entries)

        # The eigenvalues of the whitened observed moments are their ratios to the expected ones.
        product(work, whiten, right)
        product(first, work, whiten)
        eigen(first, bounds, sizes, lines[1])
        for i in range(k):
            wanted = max(2 * sizes[i] - 1, 0.1) if near[member] else 1.0
            sizes[i] = math.sqrt(wanted / max(sizes[i], 1e-9))
        from_eigen(second, first, sizes, work)
        for i in range(k):
            for j in range(k):
                work[i, j] = whiten[j, i]
        product(right, second, work)


def principal_roots(cone: Cone, basis: Floats, places: Floats) -> tuple[Floats, Flags]:
    """For a batch, Λ along the axes of a covariance, and its columns that stand for a zero.

    ``places`` starts with the covariance's coordinates in ``basis``.
    """
    k = cone.n_columns
    lambdas, zero = np.empty(basis.shape), np.empty((len(basis), k), bool)
    scratch = np.zeros((2, k, k)), np.empty((2, 3 * k))
    _roots(cone.entries, cone.bounds, basis, places, lambdas, zero, *scratch)
    return lambdas, zero


@kernel(vectorised=False)
def _roots(
    entries: Ints, bounds: Ints, basis: Floats, places: Floats, lambdas: Floats, zero: Flags,
    squares: Floats, lines: Floats,
) -> None:  # fmt: skip
    axes, root, values = squares[0], squares[1], lines[0]
    for member in range(len(basis)):
        to_matrix(axes, places[member], entries)
        eigen(axes, bounds, values, lines[1])
        for i in range(len(axes)):
            zero[member, i] = values[i] < NEGLIGIBLE
            size = math.sqrt(FLOOR if zero[member, i] else values[i])
            for j in range(len(axes)):
                root[i, j] = axes[j, i] * size
        product(lambdas[member], basis[member], root)


def natural_coordinates(layout: Layout, lambdas: Floats, expected: Floats) -> tuple[Floats, Floats]:
    """For one Λ and its expected Σuᵢuᵢ', the basis B and the root A of the origin, with Λ = BA."""
    reliability = absolute(expected) / layout.column_levels + _RIDGE * np.eye(layout.n_columns)
    whiten = inverse_cholesky(reliability[None])[0]
    return lambdas @ whiten.T, np.linalg.inv(whiten).T


def in_coordinates(moments: Floats, roots: Floats) -> Floats:
    """Take moments at Λ = BA, or the gradient that they make, to the coordinates AA'."""
    inverse = np.linalg.inv(roots)
    return transposed(inverse) @ moments @ inverse
