"""A fitted generalized model's numbers, with the working linear model at its optimum."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.edges import flat_directions
from mlmshrink.engine.generalized.hessian import Observed
from mlmshrink.engine.generalized.laplace import LAPLACE
from mlmshrink.engine.generalized.limits import Limits
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.modes import POLISHED
from mlmshrink.engine.generalized.parameters import Parameters
from mlmshrink.engine.generalized.point import Rule
from mlmshrink.engine.generalized.search import Found
from mlmshrink.engine.generalized.separation import Separation, finite_columns
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.linear.solution import Coefficients, Solution
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.problem import Problem

# On the link's scale, this stands for infinity. Such a β gets this share of the others' precision.
_FAR, _NO_PRECISION = 30.0, 1e-10
# A level's posterior has about its sd times its reliability for a skewness. Up to this, a normal
# interval around the mode covers 93.5% or more.
_NEARLY_NORMAL = 0.55


@dataclass(frozen=True)
class Estimates:
    """What the working linear model does not hold.

    Attributes
    ----------
    value, rule
        Minus twice the log-likelihood, and how its integral was taken.
    auxiliary, cov_root
        The working parameters, and a lower triangular F with their covariance F'F.
    border
        Λ'Z'WX for those before the mean's, as parameters × q. Older files do not have it.
    positive_weights
        Whether the cross-products are known to be those of positive weights.
    refinement
        What an iterative solver's further probes add to the value.
    all_formulas
        Where other formulas have random effects too, [X y]'W[X y] and [X y]'WZ with their columns.
    """

    value: float
    rule: Rule
    auxiliary: Floats
    cov_root: Floats
    positive_weights: bool
    refinement: float = 0.0
    border: Floats | None = None
    all_formulas: tuple[Floats, ...] = ()


def latent_variance(model: Model, auxiliary: Floats) -> Floats:
    """For a batch, the residual variance on the link's scale, in a row with the mean response.

    Extra zeros are left out of that mean. It is averaged over the rows' fixed dispersions.
    """
    outcome, places = model.outcome, model.parameters.places
    typical = {
        role: auxiliary[:, places[role]] @ matrix + offset
        for role, (matrix, offset) in model.formulas.items()
        if role != "mean"
    }
    counted = outcome.trials * outcome.weights * ((outcome.y != 0) | (not outcome.response.hurdle))
    mean = (outcome.y @ outcome.weights / counted.sum(axis=1))[:, None] + 0 * auxiliary[:, :1].sum()
    if "zero" in typical and not outcome.response.hurdle:
        mean = mean * (1 + np.exp(np.minimum(typical["zero"].mean(axis=1, keepdims=True), 10)))
        mean = np.minimum(mean, 1 - 1e-9) if outcome.response.distribution.is_share else mean
    eta = outcome.response.distribution.link.of_mean(mean) + np.zeros((len(auxiliary), 1))
    at = model.parameters.at(auxiliary, typical | {"mean": eta})
    return outcome.response.distribution.latent_variance(at).mean(axis=1)


class GeneralizedSolution(Solution):
    """The problem has the working linear model's cross-products, with the fit's Xβ taken out of y.

    That model gives the modes and their errors given β. Cov(β) is the likelihood's own.
    """

    def __init__(
        self, problem: Problem, optimum: Optimum, parameters: Parameters, estimates: Estimates,
        limits: Limits,
    ) -> None:  # fmt: skip
        self.parameters, self.estimates, self.limits = parameters, estimates, limits
        self.problem, self.auxiliary, self.rule = problem, estimates.auxiliary, estimates.rule
        super().__init__(problem, optimum, self._working_model(optimum.exact))
        self.refinement, self.nagq = estimates.refinement, self.rule.most_nodes
        self.value = estimates.value + estimates.refinement
        self.positive_weights, shown = (
            estimates.positive_weights,
            parameters.shown(self.auxiliary[None]),
        )
        for shape, value in zip(parameters.unlisted, shown[0], strict=True):
            self.residual_params[shape.name] = float(value)

    def _working_model(self, lambdas: Floats) -> Evaluation:
        mean, criterion = (
            self.parameters.places["mean"],
            self.problem.criterion(reml=False, scale=1.0),
        )
        return criterion.at(lambdas[None]).at_estimate(self.estimates.cov_root[mean, mean])

    @cached_property
    def near_final(self) -> Evaluation:
        """The working model with stand-ins for the zero variances, so that Λ has an inverse."""
        return self._working_model(self.optimum.lambdas) if self.optimum.zero.any() else self.final

    @classmethod
    def of(
        cls, problem: Problem, model: Model, found: Found, separation: Separation | None
    ) -> "GeneralizedSolution":
        """Find the standard errors at the optimum of a model, or of its `limiting_model`."""
        (optimum, point, cheaper, _), parameters = found, model.parameters
        arguments, modal = (point.model, point.lambdas, point.auxiliary), point
        if point.integral is not LAPLACE:
            modal, integral = (
                LAPLACE.at(*arguments, point.modes, POLISHED),
                cheaper or point.integral,
            )
            point = (
                modal if integral is LAPLACE else integral.at(*arguments, point.linear, POLISHED)
            )
        observed, (flat, cone) = Observed(point, optimum.zero), flat_directions(modal)
        auxiliary, precision, mean = (
            point.auxiliary[0],
            observed.precision(),
            parameters.places["mean"],
        )
        limits = Limits.of(flat, cone, point.model.parameters.to_user)
        if separation is not None:
            columns, others = finite_columns(model, separation), np.eye(mean.start)
            embed = linalg.block_diag(others, columns)
            auxiliary, n_free = auxiliary @ embed, int(observed.free[: mean.start].sum())
            inverse = np.linalg.inv(np.r_[columns, separation.directions.T])
            inverse = linalg.block_diag(np.eye(n_free), inverse)
            loads = separation.directions.T @ model.fixed
            faint = _NO_PRECISION * (np.abs(modal.linear.weight).mean() + 1) * loads @ loads.T
            precision = inverse @ linalg.block_diag(precision, faint) @ inverse.T
            rest = modal.linear.eta[0, 0] + model.fixed_part(auxiliary[None])[0, 0]
            auxiliary[mean] += (_FAR - (rest * separation.signs).min()) * separation.outward
            limits = Limits.of(embed.T @ flat, cone, parameters.to_user)
            limits = limits.joined(Limits.of_separation(separation, model))

        free = np.r_[observed.free[: mean.start], np.ones(len(model.fixed), bool)]
        cov_root = np.zeros((len(free), len(free)))
        cov_root[np.ix_(free, free)] = inverse_cholesky(precision[None])[0]
        fixed_map = problem.fixed_map.copy()
        fixed_map[:-1, -1] = -fixed_map[:-1, :-1] @ auxiliary[mean]
        fixed = model.fixed_part(auxiliary[None])
        working = replace(
            problem,
            products=model.products(modal.linear, fixed),
            fixed_map=fixed_map,
            mean_inverse_weight=latent_variance(model, auxiliary[None]).item(),
        )
        positive = model.n_random == 1 and bool(modal.linear.weight.min() >= 0)
        rule, refinement = found.point.integral.rule, found.point.solver.refinement
        estimates = Estimates(found.value, rule, auxiliary, cov_root, positive, refinement)
        if mean.start:
            estimates = replace(estimates, border=modal.information.border[0, : mean.start].copy())
        if model.n_random > 1:
            wider = model.products(modal.linear, fixed, model.n_random)
            estimates = replace(estimates, all_formulas=(wider.fixed, wider.random_fixed))
        return cls(working.with_plan(problem.plan), optimum, parameters, estimates, limits)

    @property
    def products_of_all_formulas(self) -> CrossProducts:
        """The working linear model, with the columns of each formula that has random effects."""
        if not self.estimates.all_formulas:
            return self.problem.products
        gram, random_fixed = self.estimates.all_formulas
        return replace(self.problem.products, fixed=gram, random_fixed=random_fixed)

    @cached_property
    def coefficients(self) -> Coefficients:
        """The mean's, the cut points, and those of the other formulas."""
        listed, to_user = self.parameters.listed, self.parameters.to_user
        values, root = listed @ to_user @ self.auxiliary, self.estimates.cov_root @ to_user.T
        return Coefficients(values, root @ listed.T, self._listed_in_the_limit)

    def _listed_in_the_limit(self, contrasts: Floats, estimates: Floats) -> Floats:
        return self.limits.applied(contrasts @ self.parameters.listed, estimates)

    @cached_property
    def other_loadings(self) -> Floats:
        """Parameters × q: how far the modes u fall for a unit of each one before the mean's."""
        if (border := self.estimates.border) is None:
            return np.zeros((self.parameters.places["mean"].start, self.layout.n_effects))
        return self.final.solver.solved(np.array(border[None], order="C"))[0]

    def in_the_limit(self, contrasts: Floats, estimates: Floats) -> Floats:
        """Separation can make them infinite or undefined."""
        return self.limits.applied(contrasts, estimates)

    @property
    def skewed(self) -> bool:
        """Whether some factor's levels have posteriors that are far from normal."""
        if self.parameters.response.distribution.link_name == "identity":
            return False
        layout, root = self.layout, self.optimum.exact
        whole = root.T @ self.problem.mean_squares @ root
        left = self.final.solver.inverse_sums[0] / layout.column_levels
        prior, conditional = (
            np.array([layout.corner(matrix, f).trace() for f in layout.factors])
            for matrix in (whole, whole @ left)
        )
        return any(np.abs(conditional) ** 0.5 * (prior - conditional) > _NEARLY_NORMAL * prior)
