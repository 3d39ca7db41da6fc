"""Reading a covariance matrix that the user gives for the rows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

from mlmshrink.arrays import Floats, Ints
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples

# Correlations that were printed to six digits may differ by this between the two triangles.
_ASYMMETRY = 1e-5
_SINGULAR = 1e-10


def known_matrix(given: Any, table: Table, kept: Ints) -> tuple[Floats, sparse.csr_array]:
    """The variances and the correlation matrix of a table's rows at some positions."""
    count = len(table)
    if isinstance(given, pd.DataFrame) and given.shape == (count, count):
        given = _aligned(given, table.index)
    try:
        matrix = sparse.csr_array(
            given if sparse.issparse(given) else np.asarray(given, float), dtype=float
        )
    except (TypeError, ValueError):
        raise ValueError("KnownCovariance takes a square matrix of numbers.") from None
    if matrix.shape != (count, count):
        raise ValueError(
            f"KnownCovariance has a matrix of the shape {matrix.shape}, and the data has {count:,} "
            "rows. Give a row and a column for each. For variances alone, pass weights=1/variance "
            "and scale=1."
        )
    matrix, index = matrix[kept][:, kept], table.index[kept]
    matrix.eliminate_zeros()
    variances = matrix.diagonal()
    if (unfit := ~(variances > 0) | ~np.isfinite(abs(matrix).sum(axis=1))).any():
        raise ValueError(
            "KnownCovariance needs finite values and positive variances, which the rows "
            f"{examples(index[unfit].tolist())} do not have. Drop them from the data and the "
            "matrix."
        )
    scaling = sparse.dia_array((variances[None] ** -0.5, [0]), shape=matrix.shape)
    matrix = scaling @ matrix @ scaling
    if abs(matrix - matrix.T).max() > _ASYMMETRY:
        raise ValueError("KnownCovariance's matrix is not symmetric. Fill in both triangles.")
    _require_definite(matrix := sparse.csr_array((matrix + matrix.T) / 2), index)
    return variances, matrix


def _aligned(given: pd.DataFrame, index: pd.Index) -> pd.DataFrame:
    """In the order of the data. Columns that are labelled unlike the rows are in their order."""
    same = given.columns.is_unique and given.index.isin(given.columns).all()
    given = given.loc[:, given.index] if same and given.index.is_unique else given
    if given.index.equals(index):
        return given
    if (
        not given.index.is_unique
        or (order := given.index.get_indexer(index)).min() < 0
        or not index.is_unique
    ):
        raise ValueError(
            "KnownCovariance's DataFrame does not have the data's index. Label it as the data is, "
            "or pass V.to_numpy() if it is in the same order."
        )
    return given.iloc[order, order]


def _require_definite(matrix: sparse.csr_array, index: pd.Index) -> None:
    blocks = csgraph.connected_components(sparse.csr_matrix(matrix), directed=False)[1]
    order, sizes = np.argsort(blocks, kind="stable"), np.bincount(blocks)
    for size in np.unique(sizes[sizes > 1]):
        rows = order[sizes[blocks[order]] == size].reshape(-1, size)
        stack = matrix[rows.repeat(size), np.tile(rows, size).ravel()].reshape(-1, size, size)
        if len(unfit := rows[np.linalg.eigvalsh(stack)[:, 0] < _SINGULAR]):
            raise ValueError(
                f"KnownCovariance's matrix is not positive definite in the rows "
                f"{examples(index[unfit[0]].tolist())}. Check their correlations, or drop a row "
                "that the others determine."
            )
