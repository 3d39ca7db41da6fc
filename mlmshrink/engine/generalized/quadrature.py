"""Adaptive Gauss-Hermite quadrature around the modes, for one grouping factor."""

from collections.abc import Iterator, Sequence

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.generalized.cells import Cells
from mlmshrink.engine.generalized.grid import grid_of, tilt
from mlmshrink.engine.generalized.laplace import AroundModes, Laplace
from mlmshrink.engine.generalized.modes import Modes
from mlmshrink.engine.generalized.point import Integral, Point, Rule
from mlmshrink.engine.rows.crossproducts import Blocks
from mlmshrink.limits import MAX_GRID


class Quadrature(Laplace):
    """Each level is a block and a cell. The gradient includes the movement of the nodes."""

    def __init__(self, rule: Rule, cells: Cells) -> None:
        self.rule, self.cells = rule, cells

    def finer(self, ladder: Sequence[int]) -> Iterator[Integral]:
        """With the next count of nodes, if the grid has room for it."""
        for nodes in [n for n in ladder if n > self.rule.nodes][:1]:
            if nodes**self.cells.n_shared <= MAX_GRID:
                yield Quadrature(Rule(nodes), self.cells)

    def around(self, point: Point, modes: Modes) -> AroundModes:
        """The integral over u = û + Tw, where TT' is the inverse of the curvature at û."""
        model, lambdas, trial = point.model, point.lambdas, modes.trial
        layout, batch, width = model.layout, len(lambdas), model.layout.n_columns
        roots = _roots(lambdas, modes.solver.inverse_blocks[0])
        # Batch × k × (1 + k) × levels, which takes (1, w) to u.
        to_u = np.concatenate([layout.of_factor(trial.u, 0)[:, :, None], roots], axis=2)
        to_b = np.einsum("bac,bckl->bakl", lambdas, to_u)
        prior = np.einsum("bakl,baml->bkml", to_u, to_u) - np.diag([0] + [1] * width)[:, :, None]
        grid = grid_of(self.rule.nodes, width)
        log_mass, moments, scores = tilt(
            self.cells, model.outcome, point.fixed, to_b[:, :, 0], to_b[:, :, 1:], prior / 2, grid,
            1 + width,
        )  # fmt: skip

        # The posterior means of u, and of the integrand's gradient in u, each times (1, w).
        of_u = np.einsum("bakl,bkml->bmal", to_u, moments)
        sums = model.z_transposed_times(
            scores[:, :, : model.n_random].reshape(-1, *trial.eta.shape[1:])
        )
        pulls = transposed(lambdas)[:, None] @ sums.reshape(batch, 1 + width, width, -1) - of_u
        shape = np.eye(width) + np.einsum("badl,bcal->bldc", roots, pulls[:, 1:])
        shape = np.tril(shape) + transposed(np.tril(shape, -1))
        half = np.einsum("badl,blde->bael", roots, shape)
        return AroundModes(
            excess=-2 * log_mass - trial.value,
            spread=Blocks((np.einsum("bael,bcel->bacl", half, roots),), {}),
            squares=np.einsum("bmal,bcml->bac", of_u, to_u),
            score=scores[:, 0],
            drift=pulls[:, 0].reshape(batch, -1),
            pending=0.0,
        )


def _roots(lambdas: Floats, inverse: Floats) -> Floats:
    """Each level's T with TT' = C⁻¹, as batch × k × k × levels, turned to make ΛT triangular.

    The nodes then depend on the covariance alone, and not on the origins of the slopes.
    """
    if inverse.shape[1] == 1:
        return np.sqrt(inverse)
    blocks = inverse.transpose(0, 3, 1, 2)
    sound = np.isfinite(blocks).all(axis=(2, 3), keepdims=True)
    values, axes = np.linalg.eigh(np.where(sound, blocks, 0))
    roots = axes * np.sqrt(np.abs(values))[:, :, None]
    turned = roots @ np.linalg.qr(transposed(lambdas[:, None, ::-1] @ roots))[0]
    return turned.transpose(0, 2, 3, 1)
