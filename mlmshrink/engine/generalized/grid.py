"""Gauss-Hermite sums over each block of rows, and within those over each cell."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats, Ints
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
        The weights of the blocks' nodes, and of the cells'.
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
    each = [weights / weights.sum() for _, weights in rules]
    parts = each[:n_shared], each[n_shared:]
    outer, inner = (np.array([math.prod(node) for node in product(*p)], float) for p in parts)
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
        total, mass = _masses(logs, block_of, grid)
        log_mass += total
        moments.reshape(flat)[..., own] = grid.squares.T @ mass

        score = score.reshape(batch, count, n_fixed, -1)
        mass = mass.take(cell_of, axis=2) if merged else mass
        for k, factors in enumerate(grid.basis.T[:n_moments]):
            weights = mass * factors[:, None] if k else mass
            means = np.einsum("bqn,bqjn->bjn", weights, score)
            if not np.isfinite(means).all():
                # A node at which the mean overflows has no mass.
                counted = (mass > 0)[:, :, None]
                means = np.einsum("bqn,bqjn->bjn", weights, np.where(counted, score, 0))
            scores[:, k, :, rows] = means
    return Tilted(log_mass, moments, scores.take(cells.places, axis=3))


def _masses(logs: Floats, block_of: Ints, grid: Grid) -> tuple[Floats, Floats]:
    """From batch × nodes × cells of the integrand: the blocks' log integrals, and nodes' shares."""
    shape, n_blocks, of_cells = logs.shape, int(block_of[-1]) + 1, logs
    if within := len(grid.inner) > 1:
        mass = logs.reshape(len(logs), len(grid.outer), len(grid.inner), -1)
        of_cells, sums = _log_sum(mass, grid.inner)
    several = n_blocks < len(block_of)
    shares = sums_by_code(of_cells, block_of, n_blocks) if several else of_cells
    total, of_blocks = _log_sum(shares, grid.outer)
    shares *= grid.outer[:, None] / of_blocks[:, None]
    shares = shares.take(block_of, axis=2) if several else shares
    if not within:
        return total.sum(axis=1), shares
    mass *= (shares / sums)[:, :, None]
    mass *= grid.inner[:, None]
    return total.sum(axis=1), mass.reshape(shape)


def _log_sum(logs: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The log of a weighted sum of exponentials along the last axis but one.

    ``logs`` become the exponentials over their largest, and the second result is the sum of those.
    """
    largest = np.fmax(np.fmax.reduce(logs, axis=-2), _NO_MASS)
    logs -= largest[..., None, :]
    sums = weights @ np.exp(np.fmax(logs, -np.inf, out=logs), out=logs) + 1e-300
    return largest + np.log(sums), sums
