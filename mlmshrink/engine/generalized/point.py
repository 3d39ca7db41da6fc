"""Minus twice the marginal log-likelihood, with its exact gradient."""

from functools import cached_property

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.generalized import integrals
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.modes import EXACT, find_modes
from mlmshrink.engine.optimiser.coordinates import Local, local_coordinates


class Point:
    """The criterion at a batch of Λ and of the auxiliary parameters, α and β.

    The modes move with the parameters, and W and so log|C| move with them. A row's η acts on
    log|C| through c = h dW/dη, with h its leverage, and one adjoint solve v = C⁻¹Λ'Z'c/2 takes
    that back to all parameters.

    Attributes
    ----------
    moments
        The expected and the observed Σuᵢuᵢ' of the working linear model.
    gradient_in_e, gradient
        The gradients for a change of the covariance to Λ(I + E)Λ', and in the auxiliary parameters.
    """

    def __init__(
        self, model: Model, lambdas: Floats, auxiliary: Floats, near: Linearised | Floats,
        tolerance: Floats | float = EXACT,
    ) -> None:  # fmt: skip
        self.model, self.lambdas, self.auxiliary = model, lambdas, auxiliary
        layout, outcome, alpha = model.layout, model.outcome, model.split(auxiliary)[0]
        self.tolerance = np.zeros(len(lambdas)) + tolerance
        modes = find_modes(model, lambdas, auxiliary, near, self.tolerance)
        trial, turned, batch = modes.trial, transposed(lambdas), len(lambdas)
        self.linear, self.rounding, self.cholesky = modes.linear, modes.rounding, modes.cholesky
        if model.nodes == 1:
            integral = integrals.laplace(model, modes, alpha)
        else:
            integral = integrals.quadrature(model, modes, lambdas, alpha)

        spread = integral.spread.sandwiched(layout, turned)
        leverage = model.refill.forms(spread, model.random, model.random)
        half = leverage * trial.terms.weight_slope / 2
        through_modes = layout.multiply(turned, model.z_transposed_times(half)) - integral.drift
        adjoint = self.cholesky.inverse_times(through_modes)
        # The last term is what the step that remains would do to log|C|.
        self.value = trial.value + self.cholesky.log_determinant - 2 * outcome.constant(alpha)
        self.value += integral.excess + 2 * (adjoint * modes.residual).sum(axis=1)

        self.modes = u = trial.u + modes.step
        self.moments = layout.moments(self.cholesky.inverse_squares, u[:, None], 0)
        shared = layout.outer_sums(u, adjoint)
        second = integral.squares + layout.level_sums(integral.spread.within, batch)
        in_e = np.diag(layout.column_levels) - second + shared + transposed(shared)
        self.gradient_in_e = in_e * layout.in_block

        change = layout.multiply(lambdas, adjoint - integral.pending)
        moved = model.z_times(change, np.zeros_like(half))
        self.gradient = -2 * (integral.score - half + trial.terms.weight * moved) @ model.fixed.T
        if outcome.dispersed:
            of_score, of_weight, information = outcome.slopes(trial.eta, alpha, trial.terms)
            slope = (leverage * of_weight + 2 * moved * of_score).sum(axis=1)
            slope -= 2 * (integral.alpha_slope + outcome.constant_slope(alpha))
            self.gradient = np.c_[slope, self.gradient]
            unexplained = np.clip(1 - leverage * trial.terms.weight, 0.01, 1)
            self._alpha_information = (information * unexplained**2).sum(axis=1)

    def local(self, near: Flags) -> Local:
        """The points in a step's coordinates."""
        return local_coordinates(
            self.model.layout, self.lambdas, self.value, self.moments, self.gradient_in_e, near
        )

    @cached_property
    def value_at_zeros(self) -> float:
        """The first member's value, with the variances that are at their floor taken as zero."""
        return float(self.local(np.ones(len(self.value), bool)).value[0])

    def quadratic_model(self, local: Local, gradient: Floats, fixed: Floats) -> Floats:
        """The gradient above the working linear model's Hessian, in a step's coordinates.

        ``fixed`` is the `fixed_information` here or nearby.
        """
        layout, (batch, size) = self.model.layout, gradient.shape
        m, first = layout.n_parameters, size - len(self.model.fixed)
        model = np.zeros((batch, size + 1, size))
        model[:, 0], hessian, moved = gradient, model[:, 1:], local.mapped(layout, self.modes)
        hessian[:, :m, :m] = row_products(moved, moved)
        hessian[:, :m, :m] -= row_products(self.cholesky.solve(moved), moved)
        if first > m:
            hessian[:, m, m] = self._alpha_information
        hessian[:, first:, first:] = 2 * fixed
        return model

    @cached_property
    def border(self) -> Floats:
        """Λ'Z'WX, as batch × p × q."""
        model = self.model
        border = model.refill.transposed_times(model.random, model.fixed, self.linear.weight)
        return model.layout.multiply(self.lambdas, border, transpose=True)

    def fixed_information(self) -> Floats:
        """X'V⁻¹X of the working linear model."""
        model = self.model
        weight = self.linear.weight
        border = self.cholesky.solve(self.border.copy())
        whole = model.fixed * weight[:, None] @ model.fixed.T
        # A separated direction has no information, and must not get less from rounding.
        return whole * (1 + 1e-13 * np.eye(len(model.fixed))) - row_products(border, border)
