"""Drawing a generalized model's responses, and fitting them in batches."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mlmshrink.arrays import Flags, Floats, probe_generator
from mlmshrink.engine.generalized.descent import Ends
from mlmshrink.engine.generalized.fit import fit_model
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.point import Integral
from mlmshrink.engine.generalized.search import member_found, search_replicates
from mlmshrink.engine.generalized.separation import find_separation
from mlmshrink.engine.generalized.solution import GeneralizedSolution, latent_variance
from mlmshrink.fitting.generalized_rows import model_of
from mlmshrink.fitting.replicates import Batch, Refits, Simulator
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth

if TYPE_CHECKING:
    from mlmshrink.fitting.generalized import GeneralizedFit

# Newton's method takes a separated row's predictor beyond this.
_AT_BOUND = {"probit": 4.0, "cloglog": 2.4}
_AT_BOUND_OTHERWISE = 11.0


class GeneralizedSimulator(Simulator):
    """Draws counts, numbers of successes, amounts or the numbers of categories."""

    fit: "GeneralizedFit"

    def __init__(self, fit: "GeneralizedFit", truth: Truth | None) -> None:
        self.model = model_of(fit)
        super().__init__(fit, truth, self.model.batch_size // fit.solution.rule.cost + 1)
        with np.errstate(all="ignore"):
            values = self.model.parameters.from_reported(
                self.truth.beta, self.truth.residual_params
            )
        if not (
            np.isfinite(values).all() and (values[: self.model.parameters.n_bounded] > -1e-9).all()
        ):
            shown = ", ".join(f"{k} = {v:g}" for k, v in self.truth.residual_params.items())
            raise ValueError(
                f"The {fit.family.name} family has no distribution with these parameters"
                f"{f' ({shown})' * bool(shown)}. A dispersion must be positive, a power must lie "
                "between 1 and 2, and cut points must rise."
            )
        self._auxiliary = self.model.parameters.feasible(values[None])
        self.model.outcome.require_distribution()

    @cached_property
    def _integral(self) -> Integral:
        """It is chosen on a response of its own, so that all batches have the same."""
        draw = self.draw(Batch(1, probe_generator()))
        model = replace(self.model, outcome=self.model.outcome.with_values(draw.T))
        return self.fit.integral(model, self._start, self._auxiliary[0])

    @cached_property
    def _start(self) -> Floats:
        return self.truth.start(self.fit.problem, self.model.units[self.model.refill.channels])

    def draw(self, batch: Batch) -> Floats:
        """With new random effects in each of the formulas."""
        model, auxiliary = self.model, self._auxiliary.repeat(batch.size, axis=0)
        normal = batch.generator.standard_normal((batch.size, model.layout.n_effects))
        effects = model.layout.multiply(self.truth.lambdas(self.fit.problem), normal)
        eta = model.z_times(effects, model.fixed_part(auxiliary)[:, : model.n_random].copy())
        with np.errstate(over="ignore"):
            return model.outcome.response.draw(model.at(auxiliary, eta), batch.generator).T

    def responses(self, draws: Floats) -> Floats:
        """Successes are proportions, unless the response is two columns."""
        two_columns = len(self.fit.rows.values[self.fit.design.response]) == 2
        return draws if two_columns else draws / self.model.outcome.trials[:, None]

    @np.errstate(all="ignore")
    def search(self, draws: Floats) -> tuple[Model, Ends]:
        """The model with these responses, and their optima."""
        model = replace(self.model, outcome=self.model.outcome.with_values(draws.T))
        return model, search_replicates(model, self._integral, self._start, self._auxiliary[0])

    @np.errstate(all="ignore")
    def refit(self, draws: Floats) -> Refits:
        """All at once. Those that fail or may be at a limit then get a whole fit's search."""
        fit, (model, ends), again = self.fit, self.search(draws), {}
        parameters, descent = model.parameters, ends.descent
        auxiliary, roots = descent.auxiliary.copy(), descent.exact
        beta = auxiliary @ (parameters.listed @ parameters.to_user).T
        values, converged = descent.value - descent.gain, descent.converged
        for member in np.flatnonzero(~converged | _near_bounds(model, auxiliary)):
            alone = model.members(np.array([member]))
            plain = converged[member] and fit.coefficient_names == fit.names
            if not plain or find_separation(alone) is not None:
                again[int(member)] = found = fit_model(fit.problem, alone, self._integral.rule)
                beta[member] = found.coefficients.estimate(np.eye(beta.shape[1]))
                roots[member], auxiliary[member] = found.optimum.exact, found.auxiliary
                values[member], converged[member] = found.value, found.optimum.converged

        @np.errstate(all="ignore")
        def whole(member: int) -> Fitted:
            alone = model.members(np.array([member]))
            solution = again.get(member) or GeneralizedSolution.of(
                fit.problem, alone, member_found(alone, self._integral, ends, member), None
            )
            rows = fit.rows_with(self.responses(draws[:, [member]])[:, 0])
            return fit.of(fit.with_options(kept_rows=rows), solution)

        return Refits(
            beta=beta,
            roots=roots,
            scales=np.ones(len(beta)),
            residual_params=parameters.shown(auxiliary),
            residual=latent_variance(model, auxiliary),
            values=values,
            converged=converged,
            whole=whole,
        )


def _near_bounds(model: Model, auxiliary: Floats) -> Flags:
    """The members with a row that Newton's method has taken as far as separation would."""
    link = model.outcome.response.distribution.link_name
    fixed = (every := model.fixed_part(auxiliary))[:, link == "identity" : len(model.formulas)]
    # The rows of an empty category are not there to show how far its cut point has gone.
    at = model.parameters.at(
        auxiliary, dict(zip(model.formulas, every.swapaxes(0, 1), strict=False))
    )
    cuts = [*at.cuts, *(getattr(at, s.name) for s in model.outcome.response.shapes if s.listed)]
    reaches = [
        np.abs(fixed).max(axis=(1, 2), initial=0),
        *(np.abs(c - at.eta).min(1) for c in cuts),
    ]
    return np.max(reaches, axis=0) > _AT_BOUND.get(link, _AT_BOUND_OTHERWISE)
