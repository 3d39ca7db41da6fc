"""Stacks of dense matrices, where one that fails gives NaN instead of stopping the others."""

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import fortran, kernel


def inverse_cholesky(stack: Floats) -> Floats:
    """``L⁻¹`` of each ``LL'``, with NaN for a matrix that is not positive definite."""
    result = np.array(stack, order="C")
    _inverse_cholesky(result, np.zeros(1, np.int32))
    return result


def block_eigh(stack: Floats, bounds: Ints) -> tuple[Floats, Floats]:
    """Eigenvalues, ascending within each diagonal block, and block-diagonal eigenvectors."""
    rows = np.array(stack, order="C")
    values = np.empty(stack.shape[:2])
    _block_eigh(rows, bounds, values, np.empty(3 * stack.shape[1]), np.zeros(1, np.int32))
    return values, rows.swapaxes(1, 2)


@kernel
def _inverse_cholesky(stack: Floats, status: Ints) -> None:
    size = stack.shape[1]
    for member in range(len(stack)):
        matrix = stack[member]
        # LAPACK reads by columns, so its upper triangle is our lower one.
        fortran("dpotrf", ("U", size, matrix, size, status))
        failed = status[0] != 0
        fortran("dtrtri", ("U", "N", size, matrix, size, status))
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
            fortran("dsyev", ("V", "U", width, corner, size, out, work, len(work), status))
