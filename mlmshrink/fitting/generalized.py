"""The estimator of a generalized model, which integrates over the random effects."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.families import Outcome
from mlmshrink.engine.generalized.descent import Ends
from mlmshrink.engine.generalized.limits import Limits
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.propagation import match_moments
from mlmshrink.engine.generalized.search import (
    member_found,
    search,
    search_replicates,
    with_enough_nodes,
)
from mlmshrink.engine.generalized.separation import find_separation
from mlmshrink.engine.generalized.solution import (
    Estimates,
    GeneralizedSolution,
    latent_variance,
    limiting_model,
)
from mlmshrink.engine.generalized.surface import GeneralizedSurface
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.variances.posterior import VariancePosterior
from mlmshrink.fitting.family import Family
from mlmshrink.fitting.generalized_rows import model_of, prepare_rows
from mlmshrink.fitting.replicates import Batch, Refits, Simulator
from mlmshrink.fitting.separation_cause import cause_of_separation
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.fitting.truth import Truth
from mlmshrink.notices import examples

# Groups one sd apart then differ by a factor of 20,000 in their odds or rates.
_HUGE_SD = 10
_SAVED_FAMILY = ("name", "link_name", "nagq")
_SAVED_ESTIMATES = ("value", "alpha", "nodes", "fixed_gram")


# A trial point may overflow. It then has a NaN criterion and is rejected.
@np.errstate(all="ignore")
def _solution(problem: Problem, model: Model, auto: bool, report: Report) -> GeneralizedSolution:
    """The optimum and its standard errors, with ``auto`` for as many nodes as are needed."""
    starts = Starts(problem, problem.criterion(reml=False, scale=None))
    separated = find_separation(model.outcome, model.fixed)
    found = search(limiting_model(model, separated), starts, report)
    if auto and problem.layout.n_columns == 1:
        found = with_enough_nodes(found, starts, report)
    return GeneralizedSolution.of(problem, model, found, separated)


class GeneralizedFit(Fitted):
    """A fit by maximum likelihood, held as the linear model with the same β, Cov(β) and modes."""

    title = "Generalized linear"
    has_reml, use_t, needs_rows = False, False, True
    family: Family
    solution: GeneralizedSolution

    @classmethod
    def solve(cls, model: Prepared, report: Report) -> Self:
        """Search over Λ, β and the dispersion together."""
        rows = model_of(model, (nagq := model.family.nagq) or 1)
        return cls.of(model, _solution(model.problem, rows, nagq is None, report))

    @classmethod
    def restore(cls, model: Prepared, optimum: Optimum, state: dict[str, Any]) -> Self:
        """The saved cross-products are those of the matching linear model."""
        estimates, limits = Estimates(**state["estimates"]), Limits(*state["limits"])
        return cls.of(model, GeneralizedSolution(model.problem, optimum, estimates, limits))

    def saved(self) -> dict[str, Any]:
        """The family, and what the matching linear model does not hold."""
        return {
            "family": {name: getattr(self.family, name) for name in _SAVED_FAMILY},
            "estimates": {
                name: getattr(self.solution.estimates, name) for name in _SAVED_ESTIMATES
            },
            "limits": tuple(self.solution.limits),
        }

    def with_response(self, response: Floats) -> Prepared:
        """Check the response against the family's range."""
        return prepare_rows(self.design, self.rows_with(response), self.dropped, self.family)

    def simulator(self, truth: Truth | None = None) -> "GeneralizedSimulator":
        """Replicates are integrated with the fit's own number of nodes."""
        return GeneralizedSimulator(self, truth)

    def surface(self, strata: Ints | None = None) -> GeneralizedSurface:
        """The criterion in the covariances, β and the dispersion."""
        model = model_of(self, self.solution.nagq)
        return GeneralizedSurface(self.solution, model, self.linearised(model))

    def variance_posterior(self, varied: Flags) -> VariancePosterior:
        """That of the linear model which expectation propagation matches to this one."""
        posterior, model = super().variance_posterior(varied), model_of(self, 1)
        if self.separated and (found := find_separation(model.outcome, model.fixed)) is not None:
            weights = model.outcome.weights * (found.signs == 0)
            model = replace(model, outcome=replace(model.outcome, weights=weights))
        match_moments(posterior, self.solution, model, self.linearised(model))
        return posterior

    def linearised(self, model: Model) -> Linearised:
        """The quadratic approximation at the fit."""
        solution = self.solution
        effects = model.layout.multiply(solution.optimum.exact, solution.final.modes)
        eta = model.z_times(effects, (solution.working_beta @ model.fixed + model.offset)[None])
        return model.linearised(eta, solution.alpha)

    @property
    def outcome(self) -> Outcome:
        """The response."""
        return self.family.outcome(self.design, self.rows)

    @cached_property
    def beta(self) -> Floats:
        """The fixed effects, which separation can make infinite or undefined."""
        return self.solution.estimate(np.eye(len(self.names)))

    def heading(self) -> list[str]:
        """The integral's method, and the family."""
        levels, nodes = self.design.variables[self.design.response].levels, self.solution.nagq
        quadrature = f"adaptive Gauss-Hermite quadrature, {nodes} nodes"
        method = quadrature if nodes > 1 else "Laplace approximation"
        details = [f"Family: {self.family.name.replace('_', ' ')} ({self.family.link_name})"]
        details += [f"{name} = {v:.4g}" for name, v in self.solution.residual_params.items()]
        if levels is not None:
            details.append("success is {1!r}, not {0!r}".format(*levels.tolist()))
        first = f"Generalized linear mixed model fit by maximum likelihood ({method})"
        return [first, ", ".join(details)]

    def _cause(self) -> str:
        model = None if self.kept_rows is None else model_of(self, 1)
        if model is None or (found := find_separation(model.outcome, model.fixed)) is None:
            return f"they predict {self.design.response_name!r} perfectly in some rows"
        bounded = model.outcome.bounded
        return cause_of_separation(self.design, self.rows, found.signs != 0, binomial=bounded)

    def separation(self) -> list[str]:
        """What there is to say of estimates that are infinite, or as good as."""
        findings, name = [], self.design.response_name
        if self.separated:
            findings.append(
                f"Separation: {examples(self.separated, 10)} have no finite estimates, because "
                f"{self._cause()}. They have no Wald tests. "
                "Use profile() or compare(), merge those levels, or drop the predictor."
            )
        root, layout = self.solution.optimum.exact, self.problem.layout
        variances = (self.problem.mean_squares @ root * root).sum(axis=1)
        groups = zip(self.design.groups, layout.columns, strict=True)
        if huge := [group.name for group, at in groups if variances[at].sum() > _HUGE_SD**2]:
            findings.append(
                f"Separation: the effects of {examples(huge)} have an sd above {_HUGE_SD} on the "
                f"scale of the link, because with them {name!r} is predicted almost perfectly. "
                "The sizes of all estimates are then arbitrary. Simplify the model."
            )
        return findings


class GeneralizedSimulator(Simulator):
    """Draws counts."""

    def __init__(self, fit: GeneralizedFit, truth: Truth | None) -> None:
        self.model = model_of(fit, fit.solution.nagq)
        super().__init__(fit, truth, self.model.batch_size)
        if not (theta := self.truth.residual_params.get("theta", np.inf)) > 0:
            raise ValueError(f"theta must be positive, not {theta:g}.")
        self._alpha = 1 / theta
        if (self.model.outcome.weights != 1).any():
            raise ValueError(
                "Weights other than whole numbers of binomial trials define no distribution to "
                "draw from. Fit again with the rows repeated, or with an exposure as an offset."
            )

    def draw(self, batch: Batch) -> Floats:
        """Counts, or numbers of successes."""
        outcome, count = self.model.outcome, self.fit.problem.layout.n_effects
        normal = batch.generator.standard_normal((batch.size, count))
        eta = self.fixed_part + self.random_part(normal).T
        return outcome.draw(outcome.link.mean(eta), self._alpha, batch.generator).T

    def responses(self, draws: Floats) -> Floats:
        """Proportions, unless the response is two columns."""
        two_columns = len(self.fit.rows.values[self.fit.design.response]) == 2
        return draws if two_columns else draws / self.model.outcome.trials[:, None]

    @np.errstate(all="ignore")
    def search(self, draws: Floats) -> tuple[Model, Ends]:
        """The model with these responses, and their optima."""
        outcome = replace(self.model.outcome, counts=np.ascontiguousarray(draws.T))
        model, auxiliary = replace(self.model, outcome=outcome), [self._alpha] * outcome.dispersed
        beta = np.linalg.solve(self.fit.solution.fixed_map, self.truth.beta)
        start = self.truth.start(self.fit.problem)
        return model, search_replicates(model, start, np.r_[auxiliary, beta])

    @np.errstate(all="ignore")
    def refit(self, draws: Floats) -> Refits:
        """All at once, with the fit's own number of nodes."""
        fit, (model, ends) = self.fit, self.search(draws)
        (alpha, beta), descent = model.split(ends.descent.auxiliary), ends.descent
        beta, roots = beta @ fit.solution.fixed_map.T, descent.exact
        values, converged, again = descent.value - descent.gain, descent.converged, {}
        for member in np.flatnonzero(~converged | _near_bounds(model, ends.linear.eta)):
            alone = model.members(np.array([member]))
            if not converged[member] or find_separation(alone.outcome, alone.fixed) is not None:
                again[int(member)] = found = _solution(fit.problem, alone, False, lambda _: None)
                beta[member] = found.estimate(np.eye(len(fit.names)))
                roots[member] = found.optimum.exact
                alpha[member], values[member] = found.alpha, found.value
                converged[member] = found.optimum.converged

        @np.errstate(all="ignore")
        def whole(member: int) -> Fitted:
            alone = model.members(np.array([member]))
            solution = again.get(member) or GeneralizedSolution.of(
                fit.problem, alone, member_found(alone, ends, member), None
            )
            rows = fit.rows_with(self.responses(draws[:, [member]])[:, 0])
            return GeneralizedFit.of(fit.with_options(kept_rows=rows), solution)

        return Refits(
            beta=beta,
            roots=roots,
            scales=np.ones(len(beta)),
            residual_params=1 / alpha[:, : model.outcome.dispersed],
            residual=latent_variance(model.outcome, alpha[:, 0]),
            values=values,
            converged=converged,
            whole=whole,
        )


def _near_bounds(model: Model, eta: Floats) -> Flags:
    """The members with a row that Newton's method has taken as far as separation would."""
    mean = model.outcome.link.mean(eta)
    return (mean.min(axis=1) < 1e-5) | (model.outcome.bounded & (mean.max(axis=1) > 1 - 1e-5))
