"""A fitted generalized model's numbers, held as those of the linear model that matches it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.families import Outcome
from mlmshrink.engine.generalized.hessian import Observed
from mlmshrink.engine.generalized.limits import Limits
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.search import Found
from mlmshrink.engine.generalized.separation import Separation
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.sparse.cholesky import Cholesky

# On the link's scale, this stands for infinity. Such a β gets this share of the others' precision.
_FAR, _NO_PRECISION = 30.0, 1e-10
# A level's posterior has about its sd times its reliability for a skewness. Up to this, a normal
# interval around the mode covers 93.5% or more.
_NEARLY_NORMAL = 0.55


@dataclass(frozen=True)
class Estimates:
    """What the linear model does not hold.

    Attributes
    ----------
    value, alpha, nodes
        Minus twice the log-likelihood, the dispersion if there is one, and the quadrature's nodes.
    fixed_gram
        X'WX at the fit, which formats 1 and 2 did not save.
    """

    value: float
    alpha: float | None
    nodes: int
    fixed_gram: Floats | None


def latent_variance(outcome: Outcome, alpha: Floats | float) -> Floats:
    """The residual variance on the link's scale (Nakagawa, Johnson and Schielzeth 2017)."""
    if outcome.bounded:
        return np.full(np.shape(alpha), outcome.link.latent_variance)
    return np.log1p(outcome.weights.sum() / (outcome.counts @ outcome.weights) + alpha)


def finite_columns(model: Model, separation: Separation) -> Floats:
    """The rows of this combine X's columns into those that the other rows determine."""
    sizes = np.linalg.norm(model.fixed, axis=1)
    return linalg.null_space(separation.directions.T * sizes).T / sizes * len(model.offset) ** 0.5


def limiting_model(model: Model, separation: Separation | None) -> Model:
    """The model that the likelihood tends to: the separated rows no longer count (Geyer 2009)."""
    if separation is None:
        return model
    kept = separation.signs == 0
    outcome = replace(model.outcome, weights=model.outcome.weights * kept)
    fixed = finite_columns(model, separation) @ model.fixed * kept
    return replace(model, outcome=outcome, fixed=fixed, offset=model.offset * kept)


def _equivalent(
    model: Model, products: CrossProducts, exact: Floats, precision: Floats
) -> CrossProducts:
    """The working model's cross-products, with X's part set to give this fit's β and Cov(β).

    Whatever is said of a linear fit's random effects then holds for this one too.
    """
    border = model.layout.multiply(exact.T, products.random_fixed)[None]
    border = Cholesky(model.plan, products, exact[None]).solve(border)
    fixed = row_products(border, border)[0]
    fixed[:-1, :-1] += precision
    fixed[-1, -1] += 1 + fixed[-1, -1]
    return replace(products, fixed=fixed)


class GeneralizedSolution(Solution):
    """``final`` is the working linear model at the optimum, with this fit's β and Cov(β).

    ``alpha`` is the negative binomial's 1/theta, and zero in the other families.
    """

    def __init__(
        self, problem: Problem, optimum: Optimum, estimates: Estimates, limits: Limits
    ) -> None:
        final = problem.criterion(reml=False, scale=1.0).at(optimum.exact[None])
        super().__init__(problem, optimum, final)
        self.estimates, self.value, self.limits = estimates, estimates.value, limits
        self.alpha, self.nagq = estimates.alpha or 0.0, estimates.nodes
        if estimates.alpha is not None:
            self.residual_params = {"theta": 1 / self.alpha if self.alpha else np.inf}

    @classmethod
    def of(
        cls, problem: Problem, model: Model, found: Found, separation: Separation | None
    ) -> "GeneralizedSolution":
        """Find the standard errors at the optimum of a model, or of its `limiting_model`."""
        (optimum, point), to_user = found, problem.fixed_map[:-1, :-1]
        alpha, (beta,) = point.model.split(point.auxiliary)
        precision = Observed(point, optimum.zero).fixed_precision()
        if separation is not None:
            columns = finite_columns(model, separation)
            beta, inverse = beta @ columns, np.linalg.inv(np.r_[columns, separation.directions.T])
            loads = separation.directions.T @ model.fixed
            faint = _NO_PRECISION * (point.linear.weight.mean() + 1) * loads @ loads.T
            precision = inverse @ linalg.block_diag(precision, faint) @ inverse.T
            rest = (point.linear.eta[0] + beta @ model.fixed + model.offset) * separation.signs
            beta = beta + (_FAR - rest.min()) * separation.outward
        working = model.products(point.linear, beta)
        products = _equivalent(model, working, optimum.exact, precision)
        fixed_map = problem.fixed_map.copy()
        fixed_map[:-1, -1] = -to_user @ beta
        latent = latent_variance(model.outcome, alpha[0]).item()
        linear = replace(
            problem, products=products, fixed_map=fixed_map, mean_inverse_weight=latent
        )
        dispersion = alpha.item() if model.outcome.dispersed else None
        estimates = Estimates(found.value, dispersion, point.model.nodes, working.fixed[:-1, :-1])
        limits = Limits.of(separation, model.fixed, to_user)
        return cls(linear.with_plan(model.plan), optimum, estimates, limits)

    @property
    def working_beta(self) -> Floats:
        """β for the working columns."""
        return np.linalg.solve(self.fixed_map, self.beta)

    def in_the_limit(self, contrasts: Floats, estimates: Floats) -> Floats:
        """Separation can make them infinite or undefined."""
        return self.limits.applied(contrasts, estimates)

    @property
    def fixed_gram(self) -> Floats | None:
        """X'WX at the fit, which the matching linear model's cross-products do not hold."""
        return self.estimates.fixed_gram

    @property
    def skewed(self) -> bool:
        """Whether some factor's levels have posteriors that are far from normal."""
        layout, root = self.layout, self.optimum.exact
        whole = root.T @ self.problem.mean_squares @ root
        left = layout.level_sums(self.final.cholesky.inverse_blocks, 1)[0] / layout.column_levels
        prior, conditional = (
            np.array([layout.corner(matrix, f).trace() for f in layout.factors])
            for matrix in (whole, whole @ left)
        )
        return any(np.abs(conditional) ** 0.5 * (prior - conditional) > _NEARLY_NORMAL * prior)
