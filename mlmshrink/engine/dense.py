"""Stacks of dense matrices, where one that fails gives NaN instead of stopping the others."""

import math
from collections.abc import Iterable

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import TILE, fortran, kernel, subroutine

# BLAS copies its operands first, which for a few long rows takes most of its time.
_FEW_PRODUCTS = 64
# Up to this order a loop is quicker than a call of BLAS or LAPACK.
_TINY = 6


def inverse_cholesky(stack: Floats) -> Floats:
    """``L⁻¹`` of each ``LL'``, with NaN for a matrix that is not positive definite."""
    result = np.array(stack, float, order="C")
    _invert_each(result)
    return result


def absolute(stack: Floats) -> Floats:
    """Each symmetric matrix with the signs of its eigenvalues dropped."""
    values, axes = np.linalg.eigh(np.where(np.isfinite(stack), stack, 0))
    return axes * np.abs(values)[..., None, :] @ axes.swapaxes(-1, -2) + 0 * stack


def triangular_root(matrix: Floats) -> Floats:
    """The R of a QR decomposition, for which R'R = A'A."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def stacked_root(chunks: Iterable[Floats]) -> Floats:
    """The R of a QR decomposition of a matrix whose rows come in chunks, each as columns × rows."""
    root: Floats = np.zeros((0, 0))
    for chunk in chunks:
        root = triangular_root(np.vstack([root, chunk.T]) if root.size else chunk.T)
    return root


def row_products(left: Floats, right: Floats) -> Floats:
    """``left @ right.T`` for each pair of contiguous matrices."""
    if left.shape[1] * right.shape[1] > _FEW_PRODUCTS:
        return left @ right.swapaxes(1, 2)
    result = np.zeros((len(left), left.shape[1], right.shape[1]))
    _row_products(left, right, left is right, result)
    return result


@kernel
def _row_products(left: Floats, right: Floats, symmetric: bool, result: Floats) -> None:
    length = left.shape[2]
    for member in range(len(left)):
        for first in range(0, length, TILE):
            tile = range(np.uint64(first), np.uint64(min(first + TILE, length)))
            for i in range(left.shape[1]):
                for j in range(i + 1 if symmetric else right.shape[1]):
                    total = 0.0
                    for column in tile:
                        total += left[member, i, column] * right[member, j, column]
                    result[member, i, j] += total
                    if symmetric:
                        result[member, j, i] = result[member, i, j]


@kernel(vectorised=False)
def _invert_each(stack: Floats) -> None:
    for member in range(len(stack)):
        invert_cholesky(stack[member])


@subroutine
def invert_cholesky(matrix: Floats) -> None:
    """Overwrite ``LL'`` with ``L⁻¹``, or with NaN if it is not positive definite."""
    size = len(matrix)
    # LAPACK reads by columns, so its upper triangle is our lower one.
    failed = fortran("dpotrf", ("U", size, matrix, max(size, 1))) != 0
    fortran("dtrtri", ("UN", size, matrix, max(size, 1)))
    for i in range(size):
        for j in range(size):
            if failed:
                matrix[i, j] = np.nan
            elif j > i:
                matrix[i, j] = 0.0


@subroutine
def product(out: Floats, left: Floats, right: Floats) -> None:
    """Write ``left @ right.T`` for square matrices."""
    n = len(out)
    if n > _TINY:
        fortran("dgemm", ("TN", n, n, n, 1.0, right, n, left, n, 0.0, out, n))
        return
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(n):
                total += left[i, k] * right[j, k]
            out[i, j] = total


@subroutine
def eigen(matrix: Floats, bounds: Ints, values: Floats, work: Floats) -> None:
    """Overwrite a block-diagonal symmetric matrix with its eigenvectors, as columns.

    The eigenvalues ascend within each block. ``work`` needs three numbers for each column.
    """
    size = len(matrix)
    for block in range(len(bounds) - 1):
        i, width = bounds[block], bounds[block + 1] - bounds[block]
        if width == 1:
            values[i], matrix[i, i] = matrix[i, i], 1.0
        elif width == 2:
            # An intercept and a slope need one rotation, which is quicker than the call.
            a, b, c = matrix[i, i], matrix[i + 1, i], matrix[i + 1, i + 1]
            angle = math.atan2(2 * b, c - a) / 2
            cos, sin = math.cos(angle), math.sin(angle)
            values[i] = a * cos * cos - 2 * b * sin * cos + c * sin * sin
            values[i + 1] = a * sin * sin + 2 * b * sin * cos + c * cos * cos
            matrix[i, i] = matrix[i + 1, i + 1] = cos
            matrix[i, i + 1], matrix[i + 1, i] = sin, -sin
        else:
            fortran("dsyev", ("VU", width, matrix[i, i:], size, values[i:], work, len(work)))
            for r in range(i, i + width):
                for s in range(i, r):
                    matrix[r, s], matrix[s, r] = matrix[s, r], matrix[r, s]


@subroutine
def from_eigen(out: Floats, vectors: Floats, values: Floats, work: Floats) -> None:
    """Write the matrix that has these eigenvectors and eigenvalues. ``work`` is of its shape."""
    for i in range(len(out)):
        for j in range(len(out)):
            work[i, j] = vectors[i, j] * values[j]
    product(out, work, vectors)


@subroutine
def times(out: Floats, matrix: Floats, vector: Floats) -> float:
    """Write a square matrix times a vector, and return that times the vector again."""
    form = 0.0
    for i in range(len(matrix)):
        total = 0.0
        for j in range(len(matrix)):
            total += matrix[i, j] * vector[j]
        out[i] = total
        form += total * vector[i]
    return form
