"""The criterion by expectation propagation (Minka 2001), with quadrature within each block.

Each cell's likelihood is replaced by a quadratic in its channels, its *site*, so that the sites
make a linear mixed model. A sweep puts each block's true likelihood in the place of its sites, and
moves them so that the linear model gives the channels the same means and covariances. The cells of
a block count as independent given s, which is exact in a nested design.

At the end the criterion is stationary in the sites. So its gradient in Λ is the linear model's,
and that in the auxiliary parameters is the mean of the scores.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.generalized.cells import Cells
from mlmshrink.engine.generalized.grid import Grid, Tilted, grid_of, tilt
from mlmshrink.engine.generalized.information import Information
from mlmshrink.engine.generalized.laplace import LAPLACE
from mlmshrink.engine.generalized.model import Linearised, Model, weighted
from mlmshrink.engine.generalized.modes import EXACT, ROUNDING, find_modes
from mlmshrink.engine.generalized.point import Integral, Point, Rule
from mlmshrink.engine.optimiser.minimise import Pace
from mlmshrink.limits import MAX_GRID

_MAX_SWEEPS = 20
# A sweep's *change* is the sum of the squared moves of the standardised moments. Its root bounds
# the gradient's error in standard errors. It may be this many times the modes' decrement.
_LOOSER, _SETTLED = 1000, 1e-8
# For differences, the error allowed as a share of the step.
_SHARE_OF_STEP = 0.05
# Sweeps that stop short of their tolerance still count, if their change is below this.
_UNSETTLED = 1e-3
_SHARES = 0.2, 1.5
# A cell that changes this much had its nodes in the wrong place, and the modes are a better start.
_OFF_THE_GRID = 1.0


class Sites(Linearised):
    """The linear model of the cells' channels, which include their share of the fixed part."""


class Sweep(NamedTuple):
    """The integrals, the sites' slopes at the centre, and what to add to those and the weights.

    ``misfit`` has the errors of the channels' standardised moments, with the cells last.
    """

    tilted: Tilted
    centre: Floats
    score: Floats
    more_score: Floats
    more_weight: Floats
    misfit: Floats


class Propagation(Integral):
    """The grid is only nearly exact, and the gradient does not follow the movement of its nodes."""

    pace = Pace(small_gain=1e-3, leftover=1e-5, patience=12, slow=0.3)
    step, slack = 0.02, 0.1

    def __init__(self, rule: Rule, cells: Cells) -> None:
        self.cells = cells
        self._sizes = sizes = cells.n_shared, len(cells.loads) - cells.n_shared
        self.rule = rule = rule._replace(nodes=rule.nodes if sizes[0] else 1)
        self.grid: Grid = grid_of(rule.nodes, sizes[0], rule.cell_nodes, sizes[1])
        # Each cell of a block takes an equal part of what concerns s alone.
        self._parts = np.ones((len(cells.loads), cells.n_cells))
        self._parts[: sizes[0]] /= np.bincount(cells.block_of)[cells.block_of]

    def at(
        self, model: Model, lambdas: Floats, auxiliary: Floats, near: Linearised | Floats,
        tolerance: Floats | float = EXACT,
    ) -> "PropagatedPoint":  # fmt: skip
        """Evaluate a batch, from u or from the linear model of a point nearby."""
        return PropagatedPoint(self, model, lambdas, auxiliary, near, tolerance)

    def finer(self, ladder: Sequence[int]) -> Iterator[Integral]:
        """With more nodes for the blocks, and with more for the cells, if the grid has room."""
        for name, count, size in zip(Rule._fields, self.rule, self._sizes, strict=False):
            for nodes in [n for n in ladder if n > count][: size > 0]:
                if len(self.grid.basis) * (nodes / count) ** size <= MAX_GRID:
                    yield Propagation(self.rule._replace(**{name: nodes}), self.cells)

    def sites(self, centre: Floats, weight: Floats, score: Floats) -> Sites:
        """The quadratics that have these slopes at the centre."""
        blocks = self.cells.refill.blocks(self.cells.columns, weight)
        return Sites(centre, weight, weighted(weight, centre) + score, blocks)

    def _roots(self, covariance: Floats) -> tuple[Floats, Floats]:
        """Each cell's root and its inverse, in which t follows s.

        The nodes of s lie along its principal axes, the longest first. So they do not depend on
        origins, and the error along a long axis is not put down to one of next to no variance.
        """
        if (d := self._sizes[0]) < 2:
            return (root := _cholesky(covariance)), _inverse(root)
        mean = np.nan_to_num(covariance[:, :d, :d].mean(axis=3))
        turn = np.eye(covariance.shape[1])[None].repeat(len(mean), axis=0)
        axes = np.linalg.eigh(self._metric @ mean @ self._metric.T)[1]
        turn[:, :d, :d] = transposed(axes)[:, ::-1] @ self._metric
        root = _cholesky(_times(turn, _times(turn, covariance).swapaxes(1, 2)))
        unroot = _times(transposed(turn), _inverse(root).swapaxes(1, 2)).swapaxes(1, 2)
        return _times(np.linalg.inv(turn), root), unroot

    @cached_property
    def _metric(self) -> Floats:
        """R, where |Rs|² is the mean square of what s adds to the predictors."""
        loads = self.cells.loads[: self._sizes[0]].reshape(self._sizes[0], -1)
        gram = loads @ loads.T / loads.shape[1]
        return np.linalg.cholesky(gram + 1e-9 * np.diag(gram.diagonal())).T

    def sweep(
        self, model: Model, fixed: Floats, sites: Linearised, offset: Floats, mean: Floats,
        covariance: Floats,
    ) -> Sweep:  # fmt: skip
        """The integrals and the sites' correction, for the channels ``offset + mean``."""
        (root, unroot), centre = self._roots(covariance), offset + mean
        score = sites.weighted_response - weighted(sites.weight, centre)
        quadratics = np.zeros((len(root), 1 + root.shape[1], 1 + root.shape[1], root.shape[3]))
        quadratics[:, 0, 1:] = weighted(root.swapaxes(1, 2), score)
        quadratics[:, 1:, 1:] = _product(root.swapaxes(1, 2), _product(sites.weight, root)) / -2
        tilted = tilt(self.cells, model.outcome, fixed, mean, root, quadratics, self.grid)

        # Row by row, an inverse root has each channel's regression on the ones before it.
        shift = tilted.moments[:, 0, 1:]
        whiten = _inverse(_cholesky(tilted.moments[:, 1:, 1:] - shift[:, None] * shift[:, :, None]))
        moved, new = weighted(whiten, shift), _product(whiten, unroot)
        stretched = 2**0.5 * (whiten - np.eye(len(self._parts))[:, :, None])
        misfit = (
            np.concatenate([moved[:, :, None], stretched], axis=2) * self._parts[:, None] ** 0.5
        )
        of_new, of_old = ((self._parts[:, None] * root).swapaxes(1, 2) for root in (new, unroot))
        weight = _product(of_new, new) - _product(of_old, unroot)
        return Sweep(tilted, centre, score, weighted(of_new, moved), weight, misfit)

    def corrected(self, sites: Linearised, sweep: Sweep, share: Floats) -> Sites:
        """The sites after each member's share of a sweep's correction."""
        weight = sites.weight + share[:, None, None, None] * sweep.more_weight
        return self.sites(
            sweep.centre, weight, sweep.score + share[:, None, None] * sweep.more_score
        )


class PropagatedPoint(Point):
    """A member whose sites do not settle has a NaN value."""

    integral: Propagation

    def __init__(
        self, integral: Propagation, model: Model, lambdas: Floats, auxiliary: Floats,
        near: Linearised | Floats, tolerance: Floats | float,
    ) -> None:  # fmt: skip
        super().__init__(integral, model, lambdas, auxiliary, tolerance)
        self.tolerance = wanted = np.maximum(_LOOSER * self.tolerance, _SETTLED)
        layout, cells, batch = model.layout, integral.cells, len(lambdas)
        offset = cells.project(self.fixed[:, : model.n_random].take(cells.order, axis=2))
        sites = near if isinstance(near, Sites) else self._at_modes(near, offset)
        misfit: Floats = np.zeros((batch, 0))
        share, warm = np.ones(batch), isinstance(near, Sites)
        for _ in range(_MAX_SWEEPS):
            sweep = integral.sweep(
                model, self.fixed, sites, offset, *self._marginals(sites, offset)
            )
            if warm and not np.abs(sweep.misfit).max() < _OFF_THE_GRID:
                sites, warm = self._at_modes(np.zeros_like(self.modes), offset), False
                continue
            before, misfit, warm = misfit, sweep.misfit.reshape(batch, -1), False
            if before.size:
                # All sites move at once, which may overshoot. Aitken's rule finds the best share.
                ratio = np.vecdot(before, before - misfit) / np.vecdot(*[before - misfit] * 2)
                share = np.clip(share * np.nan_to_num(ratio, nan=1), *_SHARES)
            sites, change = integral.corrected(sites, sweep, share), np.vecdot(misfit, misfit)
            if not (change > self.tolerance).any():
                break
        self.linear, u, tilted = sites, self.modes, sweep.tilted
        constant, self.tolerance = model.outcome.constant(self.fixed), np.fmax(change, _SETTLED)
        self.value = np.vecdot(u, u) + self.solver.log_determinant - 2 * tilted.log_mass
        self.rounding = ROUNDING * (np.abs(self.value) + model.outcome.magnitude)
        self.value += np.where(
            change <= np.maximum(wanted, _UNSETTLED), -2 * constant.loglik, np.nan
        )
        # The value is stationary in the last sweep's change, but the moments gain from it.
        self._solve(sites, offset)
        moments = layout.moments(self.solver.inverse_squares, self.modes[:, None], 0)
        self.gradient_in_e = moments[0] - moments[1]
        self.moments = self._steadied(moments)
        self.slopes = tilted.scores[:, 0] + constant.score
        self.gradient = -2 * model.pulled_back(self.slopes)

    def _at_modes(self, near: Linearised | Floats, offset: Floats) -> Sites:
        """The sums of the rows' quadratics at the modes."""
        model, cells = self.model, self.integral.cells
        trial = find_modes(model, self.lambdas, self.fixed, near, self.tolerance.clip(1e-3)).trial
        score, weight = (values.take(cells.order, axis=-1) for values in trial.terms[1:])
        weight = np.einsum(
            "drn,bren->bden", cells.loads, np.einsum("brsn,esn->bren", weight, cells.loads)
        )
        effects = model.layout.multiply(self.lambdas, trial.u)
        return self.integral.sites(
            cells.refill.add_times(offset.copy(), cells.columns, effects),
            cells.sums(weight),
            cells.sums(np.einsum("drn,brn->bdn", cells.loads, score)),
        )

    def _solve(self, sites: Sites, offset: Floats) -> None:
        """Find the mean of u in the sites' linear model."""
        cells, left = self.integral.cells, sites.weighted_response - weighted(sites.weight, offset)
        sums = cells.refill.transposed_times(cells.columns, cells.refill.ones, left)[:, 0]
        self.solver = self.model.plan.solver(sites.blocks, self.lambdas)
        right_side = self.model.layout.multiply(self.lambdas, sums, transpose=True)
        self.modes = self.solver.inverse_times(right_side)

    def _marginals(self, sites: Sites, offset: Floats) -> tuple[Floats, Floats]:
        """The channels' means and covariances in the sites' linear model."""
        layout, cells, lambdas = self.model.layout, self.integral.cells, self.lambdas
        refill, columns = cells.refill, cells.columns
        self._solve(sites, offset)
        mean = refill.add_times(
            np.zeros_like(offset), columns, layout.multiply(lambdas, self.modes)
        )
        spread = self.solver.selected_inverse.sandwiched(layout, transposed(lambdas))
        return mean, refill.forms(spread, columns, columns)

    @cached_property
    def information(self) -> Information:
        """That of the auxiliary parameters, from the curvature at the modes."""
        tolerance = 1e-3 * self.model.layout.n_effects
        return LAPLACE.at(
            self.model, self.lambdas, self.auxiliary, self.modes, tolerance
        ).information

    def nearby(self, growth: Floats, shifts: Floats) -> Point:
        """From these sites."""
        auxiliary = self.model.parameters.feasible(self.auxiliary + shifts)
        tolerance = (_SHARE_OF_STEP * self.integral.step) ** 2 / _LOOSER
        return self.integral.at(
            self.model, self.lambdas @ growth, auxiliary, self.linear, tolerance
        )


# These take batch × D × D × cells, where LAPACK would take longer to call than to run.
def _product(left: Floats, right: Floats) -> Floats:
    return np.einsum("bijc,bjkc->bikc", left, right)


def _times(matrix: Floats, right: Floats) -> Floats:
    return (matrix @ right.reshape(*right.shape[:2], -1)).reshape(right.shape)


def _cholesky(matrices: Floats) -> Floats:
    """A channel that the earlier ones determine gets a trace of variance."""
    root = np.zeros(matrices.shape)
    for j in range(matrices.shape[1]):
        column = matrices[:, j:, j] - (root[:, j:, :j] * root[:, j, None, :j]).sum(axis=2)
        column[:, 0] = np.maximum(column[:, 0], 1e-12 * matrices[:, j, j] + 1e-30)
        root[:, j:, j] = column / np.sqrt(column[:, :1])
    return root


def _inverse(lower: Floats) -> Floats:
    inverse = np.zeros(lower.shape)
    for i in range(lower.shape[1]):
        inverse[:, i, :i] = -(lower[:, i, :i, None] * inverse[:, :i, :i]).sum(axis=1)
        inverse[:, i, i] = 1
        inverse[:, i, : i + 1] /= lower[:, i, i, None]
    return inverse
