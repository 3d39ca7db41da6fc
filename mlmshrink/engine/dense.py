"""Stacks of dense matrices, where one that fails gives NaN instead of stopping the others."""

from collections.abc import Iterable

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import fortran, kernel

# BLAS copies its operands first, which for a few long rows takes most of its time.
_FEW_PRODUCTS = 64


def inverse_cholesky(stack: Floats) -> Floats:
    """``L⁻¹`` of each ``LL'``, with NaN for a matrix that is not positive definite."""
    result = np.array(stack, order="C")
    _inverse_cholesky(result, np.zeros(1, np.int32))
    return result


def triangular_root(matrix: Floats) -> Floats:
    """The R of a QR decomposition, for which R'R = A'A."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def stacked_root(chunks: Iterable[Floats]) -> Floats:
    """The same for a matrix whose rows come in chunks, each as columns × rows."""
    root: Floats = np.zeros((0, 0))
    for chunk in chunks:
        root = triangular_root(np.vstack([root, chunk.T]) if root.size else chunk.T)
    return root


def block_eigh(stack: Floats, bounds: Ints) -> tuple[Floats, Floats]:
    """Eigenvalues, ascending within each diagonal block, and block-diagonal eigenvectors."""
    rows = np.array(stack, order="C")
    values = np.empty(stack.shape[:2])
    _block_eigh(rows, bounds, values, np.empty(3 * stack.shape[1]), np.zeros(1, np.int32))
    return values, rows.swapaxes(1, 2)


def sandwich(left: Floats, blocks: Floats, right: Floats) -> Floats:
    """``left' A right`` for each block A along the last axis, for a batch of left and right."""
    rows, columns, count = blocks.shape[-3:]
    if rows * columns == 1:
        return (left * right)[..., None] * blocks
    both = left[:, :, None, :, None] * right[:, None, :, None, :]
    both = both.reshape(-1, rows * columns, rows * columns)
    flat = blocks.reshape(*blocks.shape[:-3], rows * columns, count)
    return (both.swapaxes(1, 2) @ flat).reshape(len(both), rows, columns, count)


def row_products(left: Floats, right: Floats) -> Floats:
    """``left @ right.T`` for each pair of contiguous matrices."""
    if left.shape[1] * right.shape[1] > _FEW_PRODUCTS:
        return left @ right.swapaxes(1, 2)
    result = np.zeros((len(left), left.shape[1], right.shape[1]))
    _row_products(left, right, result)
    return result


@kernel
def _row_products(left: Floats, right: Floats, result: Floats) -> None:
    length = left.shape[2]
    for member in range(len(left)):
        for first in range(0, length, 2048):
            tile = range(np.uint64(first), np.uint64(min(first + 2048, length)))
            for i in range(left.shape[1]):
                for j in range(right.shape[1]):
                    total = 0.0
                    for column in tile:
                        total += left[member, i, column] * right[member, j, column]
                    result[member, i, j] += total


@kernel
def _inverse_cholesky(stack: Floats, status: Ints) -> None:
    size = stack.shape[1]
    for member in range(len(stack)):
        matrix = stack[member]
        # LAPACK reads by columns, so its upper triangle is our lower one.
        fortran("dpotrf", ("U", size, matrix, max(size, 1), status))
        failed = status[0] != 0
        fortran("dtrtri", ("UN", size, matrix, max(size, 1), status))
        for i in range(size):
            for j in range(size):
                if failed:
                    matrix[i, j] = np.nan
                elif j > i:
                    matrix[i, j] = 0.0


@kernel
def _block_eigh(stack: Floats, bounds: Ints, values: Floats, work: Floats, status: Ints) -> None:
    size = stack.shape[1]
    for member in range(len(stack)):
        for block in range(len(bounds) - 1):
            first = bounds[block]
            corner, out = stack[member, first, first:], values[member, first:]
            width = bounds[block + 1] - first
            if width != 2:
                fortran("dsyev", ("VU", width, corner, size, out, work, len(work), status))
                continue
            # An intercept and a slope need one rotation, which is quicker than the call.
            below = stack[member, first + 1, first:]
            a, b, c = corner[0], below[0], below[1]
            angle = np.arctan2(2 * b, c - a) / 2
            cos, sin = np.cos(angle), np.sin(angle)
            out[0] = a * cos * cos - 2 * b * sin * cos + c * sin * sin
            out[1] = a * sin * sin + 2 * b * sin * cos + c * cos * cos
            corner[0], corner[1], below[0], below[1] = cos, -sin, sin, cos
