"""The criterion by Laplace's approximation, with its exact gradient."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.generalized.information import Information
from mlmshrink.engine.generalized.model import Linearised, Model, weighted
from mlmshrink.engine.generalized.modes import EXACT, Modes, find_modes
from mlmshrink.engine.generalized.point import Integral, Point, Rule
from mlmshrink.engine.rows.crossproducts import Blocks


class AroundModes(NamedTuple):
    """What the criterion and its gradient need of an integral around the modes.

    Attributes
    ----------
    excess
        What to add to -2ℓ + u'u + log|C|.
    spread
        The blocks S̃ through which a change of C acts. For Laplace's, those of C⁻¹.
    squares
        The K × K sums of the posterior mean of uu'. With S̃, they make up u's second moments.
    score, drift
        The posterior means of the rows' scores, unless they are those at the modes, and of the
        gradient in u.
    pending
        A change of u that the scores have yet to follow.
    """

    excess: Floats
    spread: Blocks
    squares: Floats
    score: Floats | None
    drift: Floats | float
    pending: Floats | float


class Laplace(Integral):
    """One node, at the mode itself."""

    rule = Rule()

    def at(
        self, model: Model, lambdas: Floats, auxiliary: Floats, near: Linearised | Floats,
        tolerance: Floats | float = EXACT,
    ) -> "ModalPoint":  # fmt: skip
        """Evaluate a batch, from u or from the linear model of a point nearby."""
        return ModalPoint(self, model, lambdas, auxiliary, near, tolerance)

    def around(self, point: Point, modes: Modes) -> AroundModes:
        """The integral of the quadratic."""
        u = modes.trial.u + modes.step
        excess, squares = (
            -np.vecdot(modes.residual, modes.step),
            point.model.layout.outer_sums(u, u),
        )
        return AroundModes(excess, modes.solver.selected_inverse, squares, None, 0.0, modes.step)


class ModalPoint(Point):
    """The modes move with the parameters, and W and so log|C| move with them.

    A row's η acts on log|C| through c = d tr(HW)/dη, with H its leverage, and one adjoint solve
    v = C⁻¹Λ'Z'c/2 takes that back to all parameters.

    Attributes
    ----------
    leverage
        Each row's H, which for Laplace's is the posterior covariance of its R predictors.
    """

    def __init__(
        self, integral: Laplace, model: Model, lambdas: Floats, auxiliary: Floats,
        near: Linearised | Floats, tolerance: Floats | float,
    ) -> None:  # fmt: skip
        super().__init__(integral, model, lambdas, auxiliary, tolerance)
        layout, outcome, turned, r = (
            model.layout,
            model.outcome,
            transposed(lambdas),
            model.n_random,
        )
        modes = find_modes(model, lambdas, self.fixed, near, self.tolerance)
        self.linear, self.rounding, self.solver = modes.linear, modes.rounding, modes.solver
        trial, around = modes.trial, integral.around(self, modes)

        spread = around.spread.sandwiched(layout, turned)
        self.leverage = model.refill.forms(spread, model.random, model.random)
        half, score, weight = outcome.slopes(trial.eta, self.fixed, self.leverage)
        pull = layout.multiply(turned, model.z_transposed_times(half[:, :r])) - around.drift
        adjoint, constant = self.solver.inverse_times(pull), outcome.constant(self.fixed)
        # The last term is what the step that remains would do to log|C|.
        self.value = trial.value + self.solver.log_determinant - 2 * constant.loglik
        self.value += around.excess + 2 * np.vecdot(adjoint, modes.residual)

        self.modes = u = trial.u + modes.step
        self.moments = self._steadied(layout.moments(self.solver.inverse_squares, u[:, None], 0))
        shared = layout.outer_sums(u, adjoint)
        of_u = layout.level_blocks(self.solver.inverse_squares) if layout.relations else None
        second = around.squares + layout.level_sums(of_u or around.spread.within, len(lambdas))
        in_e = np.diag(layout.column_levels) - second + shared + transposed(shared)
        self.gradient_in_e = in_e * layout.in_block

        change = layout.multiply(lambdas, adjoint - around.pending)
        slopes = weighted(weight[:, :, :r], model.z_times(change, np.zeros_like(trial.eta))) - half
        slopes += score if around.score is None else around.score
        if len(model.predictors) > r:
            slopes += constant.score
            weight += constant.weight
        self.slopes, self.gradient = slopes, -2 * model.pulled_back(slopes)
        self._information = Information(model, lambdas, self.solver, weight)

    @property
    def information(self) -> Information:
        """That of the auxiliary parameters, from the curvature at the modes."""
        return self._information

    def nearby(self, growth: Floats, shifts: Floats) -> Point:
        """The modes are predicted to first order, which leaves nothing to iterate."""
        layout, moves = self.model.layout, growth - np.eye(self.model.layout.n_columns)
        right_sides = layout.multiply(moves + transposed(moves), self.modes)
        right_sides -= shifts @ self.information.border[0]
        solved = self.solver.solved(right_sides[None])[0]
        near = self.modes + solved - layout.multiply(moves, self.modes)
        auxiliary = self.model.parameters.feasible(self.auxiliary + shifts)
        return self.integral.at(self.model, self.lambdas @ growth, auxiliary, near)


LAPLACE = Laplace()
