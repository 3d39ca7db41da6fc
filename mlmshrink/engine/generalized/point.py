"""Minus twice the marginal log-likelihood with its gradient, by whichever integral."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.dense import absolute, row_products
from mlmshrink.engine.generalized.information import Information
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.modes import EXACT
from mlmshrink.engine.optimiser.coordinates import Local, local_coordinates
from mlmshrink.engine.optimiser.minimise import Pace
from mlmshrink.engine.solver import Solver

# What a level is taken to weigh at least, where a predictor may have no information.
_LEAST_WEIGHT = 1e-3


class Rule(NamedTuple):
    """How the integral over the random effects is taken. The default is Laplace's approximation.

    Attributes
    ----------
    nodes
        Those of the quadrature, for each effect of a level.
    cell_nodes
        With expectation propagation, those for what the other factors add to a row. Otherwise 0.
    factor
        With expectation propagation, the factor whose levels get ``nodes``, or -1 for none.
    """

    nodes: int = 1
    cell_nodes: int = 0
    factor: int = -1

    @property
    def most_nodes(self) -> int:
        """The larger of the two counts."""
        return max(self.nodes, self.cell_nodes)

    @property
    def cost(self) -> int:
        """Roughly that of a point, in points of Laplace's approximation."""
        return self.nodes * max(self.cell_nodes, 1)


class Integral(ABC):
    """A rule, made ready for one design.

    Attributes
    ----------
    pace
        That of a search.
    step
        In standard errors, what differences of the gradient can resolve.
    slack
        In standard errors, how far the gradient may be from the value's slope.
    """

    pace: ClassVar[Pace] = Pace(small_gain=1e-5, leftover=1e-9, patience=20, slow=0.3)
    step: ClassVar[float] = 2e-5
    slack: ClassVar[float] = 0.0

    rule: Rule

    @abstractmethod
    def at(
        self, model: Model, lambdas: Floats, auxiliary: Floats, near: Linearised | Floats,
        tolerance: Floats | float = EXACT,
    ) -> "Point":  # fmt: skip
        """Evaluate a batch, from u or from the linear model of a point nearby."""

    def finer(self, ladder: Sequence[int]) -> Iterator["Integral"]:
        """The integrals that have one count of nodes raised to the next on a ladder."""
        yield from ()


class Point(ABC):
    """The criterion at a batch of Λ and of the auxiliary parameters.

    Attributes
    ----------
    linear, solver, modes, moments
        A normal approximation of u's posterior: its linear model, factor and mean, and the
        expected and the observed Σuᵢuᵢ'.
    gradient_in_e, gradient
        The gradients for a change of the covariance to Λ(I + E)Λ', and in the auxiliary parameters.
    slopes
        The log-likelihood's gradient in each row's J predictors.
    """

    value: Floats
    rounding: Floats
    linear: Linearised
    solver: Solver
    modes: Floats
    moments: Floats
    gradient_in_e: Floats
    gradient: Floats
    slopes: Floats

    def __init__(
        self, integral: Integral, model: Model, lambdas: Floats, auxiliary: Floats,
        tolerance: Floats | float,
    ) -> None:  # fmt: skip
        self.integral, self.model, self.lambdas = integral, model, lambdas
        self.auxiliary, self.fixed = auxiliary, model.fixed_part(auxiliary)
        self.tolerance = np.zeros(len(lambdas)) + tolerance

    @property
    @abstractmethod
    def information(self) -> Information:
        """That of the auxiliary parameters, from the curvature at the modes."""

    @abstractmethod
    def nearby(self, growth: Floats, shifts: Floats) -> "Point":
        """For a batch of one, the points a step away: at Λ times ``growth``, and these shifts."""

    def _steadied(self, moments: Floats) -> Floats:
        """The moments, with the expected ones fit to set a step's coordinates.

        A mixture's weights can add up to less than nothing, and they vanish with its extra zeros.
        """
        if len(self.model.predictors) > 1:
            prior = (
                _LEAST_WEIGHT * transposed(self.lambdas) @ self.model.mean_squares @ self.lambdas
            )
            prior /= 1 + prior.trace(0, 1, 2)[:, None, None] / _LEAST_WEIGHT**0.5
            moments[0] = absolute(moments[0]) + prior * self.model.layout.column_levels
        return moments

    def local(self, near: Flags) -> Local:
        """The points in a step's coordinates."""
        return local_coordinates(
            self.model.layout, self.lambdas, self.value, self.moments, self.gradient_in_e, near
        )

    @cached_property
    def value_at_zeros(self) -> float:
        """The first member's value, with the variances that are at their floor taken as zero."""
        return float(self.local(np.ones(len(self.value), bool)).value[0])

    def quadratic_model(self, local: Local, gradient: Floats, information: Floats) -> Floats:
        """The gradient above the working linear model's Hessian, in a step's coordinates.

        ``information`` is that of the auxiliary parameters, here or nearby.
        """
        layout, (batch, size) = self.model.layout, gradient.shape
        model, m = np.zeros((batch, size + 1, size)), layout.n_parameters
        model[:, 0], hessian, moved = gradient, model[:, 1:], local.mapped(layout, self.modes)
        hessian[:, :m, :m] = row_products(moved, moved)
        hessian[:, :m, :m] -= self.solver.half_solve(moved)
        if len(self.model.predictors) > 1:
            least = _LEAST_WEIGHT * layout.column_levels[layout.cone.entries[:, 0]]
            hessian[:, :m, :m] = absolute(hessian[:, :m, :m]) + np.diag(least)
        hessian[:, m:, m:] = 2 * information
        return model
