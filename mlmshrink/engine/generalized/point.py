"""Minus twice the marginal log-likelihood, with its exact gradient."""

from functools import cached_property

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.generalized import integrals
from mlmshrink.engine.generalized.families import NegativeBinomial
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.modes import EXACT, find_modes
from mlmshrink.engine.step import Local


class Point:
    """The criterion at a batch of Λ and extras.

    The modes move with the parameters, and W and so log|C| move with them. A row's η acts on
    log|C| through c = h dW/dη, with h its leverage, and one adjoint solve v = C⁻¹Λ'Z'c/2 takes
    that back to all parameters.

    Attributes
    ----------
    moments, tilt
        The gradient in E is, as in a linear model, the difference of the moments, plus the tilt.
    gradient
        That in the extras.
    """

    def __init__(
        self, model: Model, lambdas: Floats, extras: Floats, near: Linearised | Floats,
        tolerance: Floats | float = EXACT,
    ) -> None:  # fmt: skip
        self.model, self.lambdas, self.extras = model, lambdas, extras
        layout, outcome, alpha = model.layout, model.outcome, model.split(extras)[0]
        self.tolerance = np.zeros(len(lambdas)) + tolerance
        modes = find_modes(model, lambdas, extras, near, self.tolerance)
        trial, turned, batch = modes.trial, transposed(lambdas), len(lambdas)
        self.linear, self.rounding, self.cholesky = modes.linear, modes.rounding, modes.cholesky
        if model.nodes == 1:
            integral = integrals.laplace(model, modes, alpha)
        else:
            integral = integrals.quadrature(model, modes, lambdas, alpha)

        spread = integral.spread.sandwiched(layout, turned)
        leverage = model.refill.forms(spread, model.random, model.random)
        half = leverage * trial.terms.skew / 2
        pull = layout.multiply(turned, model.z_transposed_times(half)) - integral.drift
        adjoint = self.cholesky.inverse_times(pull)
        # The last term is what the step that remains would do to log|C|.
        self.value = trial.value + self.cholesky.log_determinant - 2 * outcome.constant(alpha)
        self.value += integral.excess + 2 * (adjoint * modes.residual).sum(axis=1)

        self.modes = u = trial.u + modes.step
        inverse = layout.level_sums(self.cholesky.inverse_blocks, batch)
        observed, shared = layout.outer_sums(u, u), layout.outer_sums(u, adjoint)
        expected = np.diag(layout.column_levels) - inverse
        tilt = shared + transposed(shared) + (observed - integral.squares)
        if model.nodes > 1:
            tilt += inverse - layout.level_sums(integral.spread.within, batch)
        self.moments = expected * layout.in_block, observed * layout.in_block
        self.tilt = tilt * layout.in_block

        change = layout.multiply(lambdas, adjoint - integral.pending)
        moved = model.z_times(change, np.zeros_like(half))
        self.gradient = -2 * (integral.score - half + trial.terms.weight * moved) @ model.fixed.T
        if isinstance(outcome, NegativeBinomial):
            of_score, of_weight, information = outcome.slopes(trial.eta, alpha, trial.terms)
            slope = (leverage * of_weight + 2 * moved * of_score).sum(axis=1)
            slope -= 2 * (integral.alpha_slope + outcome.constant_slope(alpha))
            self.gradient = np.c_[slope, self.gradient]
            unexplained = np.clip(1 - leverage * trial.terms.weight, 0.01, 1)
            self._alpha_information = (information * unexplained**2).sum(axis=1)

    @property
    def gradient_in_e(self) -> Floats:
        """For a change of the covariance to Λ(I + E)Λ'."""
        return self.moments[0] - self.moments[1] + self.tilt

    def local(self) -> Local:
        """The points in a step's coordinates."""
        return Local(self.model.layout, self.lambdas, self.value, self.moments, self.tilt)

    def information(self, local: Local, near: Flags, fixed: Floats) -> Floats:
        """The working linear model's Hessian, in a step's coordinates and the extras.

        ``fixed`` is the `fixed_information` here or nearby.
        """
        model, weight = self.model, self.linear.weight
        layout, m, p = model.layout, model.layout.n_parameters, len(model.fixed)
        first = m + model.outcome.dispersed
        hessian = np.zeros((len(weight), first + p, first + p))
        moved = layout.mapped(local.maps(near), self.modes)
        hessian[:, :m, :m] = row_products(moved, moved)
        hessian[:, :m, :m] -= row_products(self.cholesky.solve(moved), moved)
        if model.outcome.dispersed:
            hessian[:, m, m] = self._alpha_information
        hessian[:, first:, first:] = 2 * fixed
        return hessian

    @cached_property
    def border(self) -> Floats:
        """Λ'Z'WX, as batch × p × q."""
        model = self.model
        border = model.refill.transposed_times(model.random, model.fixed, self.linear.weight)
        return model.layout.multiply(transposed(self.lambdas)[:, None], border)

    def fixed_information(self) -> Floats:
        """X'V⁻¹X of the working linear model."""
        model = self.model
        weight = self.linear.weight
        border = self.cholesky.solve(self.border.copy())
        whole = model.fixed * weight[:, None] @ model.fixed.T
        # A separated direction has no information, and must not get less from rounding.
        return whole * (1 + 1e-13 * np.eye(len(model.fixed))) - row_products(border, border)
