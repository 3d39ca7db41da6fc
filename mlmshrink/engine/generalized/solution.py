"""A fitted generalized model's numbers, held as those of the linear model that matches it."""

from dataclasses import dataclass, replace

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.crossproducts import CrossProducts
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.generalized.families import Outcome
from mlmshrink.engine.generalized.hessian import Observed
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.generalized.search import Found
from mlmshrink.engine.generalized.separation import separating_directions
from mlmshrink.engine.problem import Problem
from mlmshrink.engine.search import Optimum
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.sparse.cholesky import Cholesky


@dataclass(frozen=True)
class Estimates:
    """What the linear model does not hold.

    Attributes
    ----------
    value
        Minus twice the log-likelihood.
    alpha
        The dispersion, or None in a family without one.
    separating
        p × directions: the changes of the user's β along which the likelihood has no maximum.
    """

    value: float
    alpha: float | None
    nodes: int
    separating: Floats


def latent_variance(outcome: Outcome, alpha: Floats | float) -> Floats:
    """The residual variance on the link's scale (Nakagawa, Johnson and Schielzeth 2017)."""
    if outcome.bounded:
        return np.full(np.shape(alpha), outcome.link.latent_variance)
    return np.log1p(outcome.weights.sum() / (outcome.counts @ outcome.weights) + alpha)


def diverging(contrasts: Floats, separating: Floats) -> Flags:
    """The rows of a matrix of contrasts that have no finite estimate."""
    sizes = np.abs(contrasts) @ np.abs(separating)
    return (np.abs(contrasts @ separating) > 1e-6 * sizes).any(axis=1)


def separating_in_user_columns(problem: Problem, directions: Floats) -> Floats:
    """Map directions of the working β back, without the traces that rounding leaves."""
    to_user = problem.fixed_map[:-1, :-1]
    noise = np.abs(to_user) @ (problem.fixed_squares.diagonal() ** -0.5)[:, None]
    mapped = to_user @ directions * problem.nobs**0.5
    return mapped * (np.abs(mapped) > 1e-7 * noise)


def _equivalent_products(centre: Point, exact: Floats, precision: Floats) -> CrossProducts:
    """The working model's, with X's part set so that β and Cov(β) come out as they are here.

    Whatever is said of a linear fit's random effects then holds for this one too.
    """
    model = centre.model
    products = model.products(centre.linear, model.split(centre.extras)[1][0])
    border = model.layout.multiply(exact.T, products.random_fixed)[None]
    border = Cholesky(model.pattern, products, exact[None]).solve(border)
    fixed = row_products(border, border)[0]
    fixed[:-1, :-1] += precision
    fixed[-1, -1] += 1 + fixed[-1, -1]
    return replace(products, fixed=fixed)


class GeneralizedSolution(Solution):
    """``final`` is the working linear model at the optimum, with this fit's β and Cov(β)."""

    def __init__(self, problem: Problem, optimum: Optimum, estimates: Estimates) -> None:
        final = problem.criterion(reml=False, scale=1.0).at(optimum.exact[None])
        super().__init__(problem, optimum, final)
        self.estimates, self.value = estimates, estimates.value
        if (alpha := estimates.alpha) is not None:
            self.residual_params = {"theta": 1 / alpha if alpha else np.inf}

    @classmethod
    def of(cls, problem: Problem, found: Found) -> "GeneralizedSolution":
        """Find the standard errors at an optimum."""
        (optimum, point), model = found, found.point.model
        alpha, (beta,) = model.split(point.extras)
        precision = Observed(point, optimum.zero).fixed_precision()
        products = _equivalent_products(point, optimum.exact, precision)
        fixed_map = problem.fixed_map.copy()
        fixed_map[:-1, -1] = -fixed_map[:-1, :-1] @ beta
        latent = latent_variance(model.outcome, alpha[0]).item()
        linear = replace(
            problem, products=products, fixed_map=fixed_map, mean_inverse_weight=latent
        )
        directions = separating_directions(model.outcome, model.fixed, point.linear.eta[0])
        separating = separating_in_user_columns(problem, directions)
        dispersion = alpha.item() if model.outcome.dispersed else None
        estimates = Estimates(found.value, dispersion, model.nodes, separating)
        return cls(linear.with_pattern(model.pattern), optimum, estimates)

    @property
    def working_beta(self) -> Floats:
        """β for the working columns."""
        return np.linalg.solve(self.fixed_map, self.beta)

    def diverging(self, contrasts: Floats) -> Flags:
        """The rows of a matrix of contrasts that have no finite estimate."""
        return diverging(contrasts, self.estimates.separating)
