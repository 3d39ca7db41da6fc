"""Gauss-Hermite sums over each block of rows, and within those over each cell."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.outcome import Outcome
from mlmshrink.engine.generalized.cells import Cells
from mlmshrink.engine.rows.refill import sums_by_code

# Nodes times rows: few enough for the second cache, and enough to hide the cost of NumPy's calls.
_VALUES_AT_A_TIME, _FEWEST_ROWS = 40_000, 64
_NO_MASS = -1e100


class Grid(NamedTuple):
    """Nodes w for standard normal channels: each of the blocks' with each of the cells'.

    Attributes
    ----------
    basis, squares
        Each node's (1, w), and the outer product of that with itself, flattened.
    outer, inner
        The logarithms of the weights of the blocks' nodes, and of the cells'.
    """

    basis: Floats
    squares: Floats
    outer: Floats
    inner: Floats


@lru_cache(maxsize=32)
def grid_of(nodes: int, n_shared: int, cell_nodes: int = 1, n_others: int = 0) -> Grid:
    """The product of so many nodes for each shared channel, and for each of the others."""
    rules = [special.roots_hermitenorm(n) for n in [nodes] * n_shared + [cell_nodes] * n_others]
    basis = np.array(list(product([1.0], *(points for points, _ in rules))))
    logs = [np.log(weights / weights.sum()) for _, weights in rules]
    outer, inner = (
        np.array([sum(c) for c in product(*p)]) for p in (logs[:n_shared], logs[n_shared:])
    )
    return Grid(basis, (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1), outer, inner)


class Tilted(NamedTuple):
    """The normal distribution of w, times the rows' likelihood, over some quadratics.

    Attributes
    ----------
    log_mass
        For each member, the sum over the blocks of the logarithm of that integral.
    moments
        Batch × (1 + D) × (1 + D) × cells: the mean of the outer product of (1, w).
    scores
        Batch × 1 or more × J × rows: the mean of the rows' scores times the first of (1, w).
    """

    log_mass: Floats
    moments: Floats
    scores: Floats


def tilt(
    cells: Cells, outcome: Outcome, fixed: Floats, centre: Floats, root: Floats,
    quadratics: Floats, grid: Grid, n_moments: int = 1,
) -> Tilted:  # fmt: skip
    """Integrate over the channels ``centre + root @ w``.

    ``quadratics`` has each cell's matrix A, for a divisor of exp((1, w)'A(1, w)).
    """
    (batch, n_fixed, n), r, count = fixed.shape, cells.loads.shape[1], len(grid.basis)
    log_mass, moments = np.zeros(batch), np.empty(quadratics.shape)
    scores, flat = np.empty((batch, n_moments, n_fixed, n)), (batch, grid.squares.shape[1], -1)
    steps = np.concatenate([centre[:, :, None], root], axis=2)
    for rows in cells.runs(max(_VALUES_AT_A_TIME // (batch * count), _FEWEST_ROWS)):
        order, cell_of = cells.order[rows], cells.cell_of[rows]
        own = slice(cell_of[0], cell_of[-1] + 1)
        some, size = fixed.take(order, axis=2), own.stop - own.start
        merged = size < len(order)
        of_rows = steps.take(cell_of, axis=3) if merged else steps[..., own]
        lines = np.einsum("drn,bdkn->bkrn", cells.loads[..., rows], of_rows)
        lines[:, 0] += some[:, :r]
        eta = (grid.basis @ lines.reshape(batch, -1, r * len(order))).reshape(batch * count, r, -1)
        logs, score = Outcome(outcome.response, outcome.data.take(order, axis=2)).scores(eta, some)

        cell_of = (cell_of - own.start).astype(np.uint32)
        logs = (sums_by_code(logs, cell_of, size) if merged else logs).reshape(batch, count, size)
        logs -= grid.squares @ quadratics[..., own].reshape(flat)
        block_of = (cells.block_of[own] - cells.block_of[own.start]).astype(np.uint32)
        total, mass = _masses(np.fmax(logs, _NO_MASS, out=logs), block_of, grid)
        log_mass += total
        moments.reshape(flat)[..., own] = grid.squares.T @ mass

        score = score.reshape(batch, count, n_fixed, -1)
        score *= (mass.take(cell_of, axis=2) if merged else mass)[:, :, None]
        means = grid.basis.T[:n_moments] @ score.reshape(batch, count, -1)
        if not np.isfinite(means).all():
            # A node at which the mean overflows has no mass.
            means = grid.basis.T[:n_moments] @ np.nan_to_num(score).reshape(batch, count, -1)
        scores[..., order] = means.reshape(batch, n_moments, n_fixed, -1)
    return Tilted(log_mass, moments, scores)


def _masses(logs: Floats, block_of: np.ndarray, grid: Grid) -> tuple[Floats, Floats]:
    """From batch × nodes × cells of the integrand: the blocks' log integrals, and nodes' shares."""
    shape, n_blocks = logs.shape, int(block_of[-1]) + 1
    logs = logs.reshape(len(logs), len(grid.outer), len(grid.inner), -1)
    of_cells, mass = _softmax(logs, grid.inner, 2)
    several = n_blocks < len(block_of)
    of_blocks = sums_by_code(of_cells, block_of, n_blocks) if several else of_cells
    total, shares = _softmax(of_blocks, grid.outer, 1)
    shares = shares.take(block_of, axis=2) if several else shares
    mass = mass * shares[:, :, None] if len(grid.inner) > 1 else shares
    return total.sum(axis=1), mass.reshape(shape)


def _softmax(logs: Floats, weights: Floats, axis: int) -> tuple[Floats, Floats]:
    """The log of a weighted sum of exponentials along the last axis but one, and its shares."""
    if len(weights) == 1:
        return logs.squeeze(axis), np.ones(logs.shape)
    logs += weights[:, None]
    logs -= (largest := logs.max(axis=axis, keepdims=True))
    shares = np.exp(logs, out=logs)
    shares /= (total := shares.sum(axis=axis, keepdims=True))
    return (largest + np.log(total)).squeeze(axis), shares
