"""Replicates of a generalized model."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.generalized.descent import Ends
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.search import member_found, search_replicates
from mlmshrink.engine.generalized.separation import find_separation
from mlmshrink.engine.generalized.solution import (
    GeneralizedSolution,
    latent_variance,
)
from mlmshrink.fitting.generalized import model_of, solve_model
from mlmshrink.fitting.solve import with_values
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.replicates import Batch, Refits, Simulator


class GeneralizedSimulator(Simulator):
    """Draws counts."""

    def __init__(self, fit: Fitted) -> None:
        super().__init__(fit)
        self._solution = solution = fit.generalized
        self.model = model_of(fit, solution.estimates.nodes)
        self._alpha, self._beta = solution.alpha, solution.working_beta
        if (self.model.outcome.weights != 1).any():
            raise ValueError(
                "Weights other than whole numbers of binomial trials define no distribution to "
                "draw from. Fit again with the rows repeated, or with an exposure as an offset."
            )

    @property
    def batch_size(self) -> int:
        """How many replicates it pays to fit at once."""
        return self.model.batch_size

    def draw(self, batch: Batch) -> Floats:
        """Counts, or numbers of successes."""
        model, layout = self.model, self.model.layout
        normal = batch.generator.standard_normal((batch.size, layout.n_effects))
        fixed = np.tile(self._beta @ model.fixed + model.offset, (batch.size, 1))
        eta = model.z_times(layout.multiply(self._solution.optimum.exact, normal), fixed)
        return model.outcome.draw(model.outcome.link.mean(eta), self._alpha, batch.generator).T

    def responses(self, draws: Floats) -> Floats:
        """Proportions, unless the response is two columns."""
        two_columns = len(self.fit.rows.values[self.fit.design.response]) == 2
        return draws if two_columns else draws / self.model.outcome.trials[:, None]

    @np.errstate(all="ignore")
    def search(self, draws: Floats) -> tuple[Model, Ends]:
        """The model with these responses, and their optima."""
        outcome = replace(self.model.outcome, counts=np.ascontiguousarray(draws.T))
        model, auxiliary = replace(self.model, outcome=outcome), [self._alpha] * outcome.dispersed
        return model, search_replicates(
            model, self._solution.optimum.lambdas, np.r_[auxiliary, self._beta]
        )

    @np.errstate(all="ignore")
    def refit(self, draws: Floats) -> Refits:
        """All at once, with the fit's own number of nodes."""
        fit, (model, ends) = self.fit, self.search(draws)
        (alpha, beta), descent = model.split(ends.descent.auxiliary), ends.descent
        beta, roots = beta @ self._solution.fixed_map.T, descent.lambdas * ~descent.zero[:, None]
        values, converged, again = descent.value - descent.gain, descent.converged, {}
        for member in np.flatnonzero(~converged | _near_bounds(model, ends.linear.eta)):
            own = model.members(np.array([member]))
            if not converged[member] or find_separation(own.outcome, own.fixed) is not None:
                again[int(member)] = found = solve_model(fit.problem, own, False, lambda _: None)
                beta[member] = found.estimate(np.eye(len(fit.names)))
                roots[member] = found.optimum.exact
                alpha[member], values[member] = found.alpha, found.value
                converged[member] = found.optimum.converged

        @np.errstate(all="ignore")
        def whole(member: int) -> Fitted:
            own = model.members(np.array([member]))
            solution = again.get(member) or GeneralizedSolution.of(
                fit.problem, own, member_found(own, ends, member), None
            )
            return with_values(fit, self.responses(draws[:, [member]])[:, 0]).with_solution(
                solution
            )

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
