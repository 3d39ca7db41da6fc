"""The estimator of a generalized model, which integrates over the random effects."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.outcome import Outcome
from mlmshrink.engine.families.shapes import Vanishing
from mlmshrink.engine.generalized.accuracy import integral_around, integral_of
from mlmshrink.engine.generalized.fit import fit_model
from mlmshrink.engine.generalized.limits import Limits
from mlmshrink.engine.generalized.matching import match_moments
from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.modes import POLISHED
from mlmshrink.engine.generalized.point import Integral, Rule
from mlmshrink.engine.generalized.separation import find_separation, without_separated_rows
from mlmshrink.engine.generalized.solution import Estimates, GeneralizedSolution
from mlmshrink.engine.generalized.surface import GeneralizedSurface
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.robust.generalized import generalized_shares
from mlmshrink.engine.robust.shares import Shares
from mlmshrink.engine.variances.posterior import Likelihood, VariancePosterior
from mlmshrink.fitting.clusters import owners
from mlmshrink.fitting.family import Family
from mlmshrink.fitting.generalized_replicates import GeneralizedSimulator
from mlmshrink.fitting.generalized_rows import model_of, parameters_of, prepare_rows
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.separation_cause import cause_of_separation
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.design import Rows
from mlmshrink.notices import examples

# Groups one sd apart then differ by a factor of 20,000 in their odds or rates.
_HUGE_SD = 10
# One row's error about a logit, and about the logarithm of a normal sd.
_LATENT_VARIANCES = {"zero": np.pi**2 / 3, "dispersion": np.pi**2 / 8}
_SAVED_FAMILY = ("name", "link_name", "nagq", "formulas", "n_random", "categories")
_SAVED_ESTIMATES = (
    "value", "refinement", "auxiliary", "cov_root", "positive_weights", "border", "all_formulas",
)  # fmt: skip


class GeneralizedFit(Fitted):
    """A fit by maximum likelihood. Its cross-products are those of the working linear model."""

    title = "Generalized linear"
    has_reml, needs_rows = False, True
    family: Family
    solution: GeneralizedSolution

    @classmethod
    def solve(cls, model: Prepared, report: Report) -> Self:
        """Search over Λ and all the other parameters together."""
        rule = None if model.family.nagq is None else Rule(model.family.nagq)
        solution = fit_model(model.problem, model_of(model), rule, report)
        if cause := solution.parameters.response.distribution.collapse(solution.residual_params):
            name, family = model.design.response_name, model.family.name
            raise ValueError(f"The {family} likelihood of {name!r} has no maximum: {cause}")
        return cls.of(model, solution)

    @classmethod
    def restore(cls, model: Prepared, optimum: Optimum, state: dict[str, Any]) -> Self:
        """The saved cross-products are those of the working linear model."""
        estimates = Estimates(**state["estimates"] | {"rule": Rule(*state["estimates"]["rule"])})
        parts = parameters_of(model), estimates, Limits(*state["limits"])
        return cls.of(model, GeneralizedSolution(model.problem, optimum, *parts))

    def saved(self) -> dict[str, Any]:
        """The family, and what the working linear model does not hold."""
        estimates = {name: getattr(self.solution.estimates, name) for name in _SAVED_ESTIMATES}
        return {
            "family": {name: getattr(self.family, name) for name in _SAVED_FAMILY},
            "estimates": estimates | {"rule": tuple(self.solution.rule)},
            "limits": tuple(self.solution.limits),
        }

    def with_response(self, response: Floats) -> Prepared:
        """Check the response against the family's range."""
        rows = self.rows_with(response)
        return prepare_rows(self.design, rows, self.dropped, self.family, self.problem.solver)

    def simulator(self, truth: Truth | None = None) -> GeneralizedSimulator:
        """Replicates are integrated as the fit's ``nagq`` says."""
        return GeneralizedSimulator(self, truth)

    @np.errstate(all="ignore")
    def surface(self, strata: Ints | None = None) -> GeneralizedSurface:
        """The criterion in the covariances and all the other parameters."""
        model, solution = model_of(self), self.solution
        lambdas, auxiliary = solution.optimum.lambdas, solution.auxiliary
        integral = self.integral(model, lambdas, auxiliary)
        point = integral.at(model, lambdas[None], auxiliary[None], self.linearised(model))
        return GeneralizedSurface(solution, point)

    def integral(self, model: Model, lambdas: Floats, auxiliary: Floats) -> Integral:
        """That of the fit's ``nagq``, for a search that may go some way from these parameters."""
        if self.family.nagq is None:
            return integral_around(model, lambdas, auxiliary)
        return integral_of(model, Rule(self.family.nagq))

    def variance_posterior(self, varied: Flags) -> VariancePosterior:
        """That of the linear model which expectation propagation matches to this one."""
        problem, root, model = self.problem, self.solution.optimum.lambdas, model_of(self)
        own = {"mean": problem.mean_inverse_weight} | _LATENT_VARIANCES
        formula = model.refill.channels
        totals = np.bincount(formula, (problem.mean_squares @ root * root).sum(axis=1))[formula]
        totals = totals + np.array([own[role] for role in self.family.formulas])[formula]
        likelihood = Likelihood(replace(self.solution.criterion, reml=True))
        posterior = VariancePosterior(self.solution, likelihood, varied, totals)
        model = without_separated_rows(model, find_separation(model) if self.separated else None)
        match_moments(posterior, self.solution, model, self.linearised(model))
        return posterior

    @np.errstate(all="ignore")
    def cluster_shares(self, codes: Ints, kind: str) -> Shares:
        """Those of the marginal likelihood, by the integral that was maximised."""
        model, solution = model_of(self), self.solution
        optimum, root = solution.optimum, solution.estimates.cov_root
        at = optimum.lambdas[None], solution.auxiliary[None], self.linearised(model)
        point = integral_of(model, solution.rule).at(model, *at, POLISHED)
        of_levels = [owners(self.rows.codes[group.name], codes) for group in self.design.groups]
        return generalized_shares(point, optimum.zero, root, codes, of_levels, kind)

    def linearised(self, model: Model) -> Linearised:
        """The quadratic approximation at the fit."""
        fixed = model.fixed_part(self.solution.auxiliary[None])
        effects = model.layout.multiply(self.solution.optimum.exact, self.solution.final.modes)
        eta = model.z_times(effects, fixed[:, : model.n_random].copy())
        return model.linearised(eta, model.outcome.terms(eta, fixed))

    @property
    def outcome(self) -> Outcome:
        """The response."""
        return self.family.outcome(self.design, self.rows)

    def predictors(self, rows: Rows, factors: Sequence[int]) -> dict[str, Floats]:
        """By role, each formula's predictor for some rows, with the BLUPs of some factors."""
        return {
            role: self.linear_predictor(rows, factors, self.formula_beta(role), role)
            for role in self.family.formulas
        }

    def at(self, predictors: dict[str, Floats], trials: Floats | float = 1.0) -> At:
        """The distribution's parameters for rows with these predictors, as 1 × rows."""
        batch = {role: np.atleast_2d(values) for role, values in predictors.items()}
        return self.solution.parameters.at(self.solution.auxiliary[None], batch, trials)

    @cached_property
    def beta(self) -> Floats:
        """The mean's coefficients, which separation can make infinite or undefined."""
        return self.solution.estimate(np.eye(len(self.names)))

    @cached_property
    def params(self) -> Floats:
        """All the reported coefficients, in the same way."""
        return self.solution.coefficients.estimate(np.eye(len(self.coefficient_names)))

    def heading(self) -> list[str]:
        """The integral's method, and the family."""
        levels, rule = self.design.variables[self.design.response].levels, self.solution.rule
        method = "Laplace approximation"
        if rule.cell_nodes:
            method = f"expectation propagation with quadrature, {rule.most_nodes} nodes"
        elif rule.nodes > 1:
            method = f"adaptive Gauss-Hermite quadrature, {rule.nodes} nodes"
        details = [f"Family: {self.family.name.replace('_', ' ')} ({self.family.link_name})"]
        details += [f"{name} = {v:.4g}" for name, v in self.solution.residual_params.items()]
        if levels is not None and not self.family.categories:
            details.append("success is {1!r}, not {0!r}".format(*levels.tolist()))
        zeros = "Hurdle" if self.family.model.hurdle else "Zero inflation"
        titles = {"zero": f"{zeros} (logit)", "dispersion": "Dispersion (log)"}
        others = [f"{titles[role]}: {part.text}" for role, part in self.design.secondary.items()]
        first = f"Generalized linear mixed model fit by maximum likelihood ({method})"
        return [first, ", ".join(details), *others]

    def edges(self) -> list[str]:
        """The shapes at which the family has become a simpler one."""
        found, parameters = [], self.solution.parameters
        for shape in (shape for shape in parameters.unlisted if isinstance(shape, Vanishing)):
            if not self.solution.auxiliary[parameters.places[shape.name]]:
                edge = "infinite" if shape.power < 0 else "zero"
                found.append(f"{shape.name} is {edge}: {shape.at_zero}.")
        if others := [name for name in self.separated if name not in self.names]:
            found.append(
                f"{examples(others, 10)} have no finite estimates: the fit is best at a limit, "
                "such as no extra zeros in some rows. They have no Wald tests."
            )
        return found

    def _cause(self) -> str:
        model = None if self.kept_rows is None else model_of(self)
        if model is None or (found := find_separation(model)) is None:
            return f"they predict {self.design.response_name!r} perfectly in some rows"
        binomial = self.family.kind.form == "successes"
        return cause_of_separation(self.design, self.rows, found.signs != 0, binomial=binomial)

    def separation(self) -> list[str]:
        """What there is to say of estimates that are infinite, or as good as."""
        findings, name = [], self.design.response_name
        if separated := [name for name in self.separated if name in self.names]:
            findings.append(
                f"Separation: {examples(separated, 10)} have no finite estimates, because "
                f"{self._cause()}. They have no Wald tests. "
                "Use profile() or compare(), merge those levels, or drop the predictor."
            )
        root, layout = self.solution.optimum.exact, self.problem.layout
        variances = (self.problem.mean_squares @ root * root).sum(axis=1)
        groups = zip(self.design.groups, layout.columns, strict=True)
        huge = [group.name for group, at in groups if variances[at].sum() > _HUGE_SD**2]
        if huge and self.family.kind.form != "numbers":
            findings.append(
                f"Separation: the effects of {examples(huge)} have an sd above {_HUGE_SD} on the "
                f"scale of the link, because with them {name!r} is predicted almost perfectly. "
                "The sizes of all estimates are then arbitrary. Simplify the model."
            )
        return findings
