"""Replicates of a generalized model."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.generalized.descent import Ends
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.search import member_found, search_replicates
from mlmshrink.engine.generalized.separation import separating_directions
from mlmshrink.engine.generalized.solution import (
    GeneralizedSolution,
    latent_variance,
    separating_in_user_columns,
)
from mlmshrink.fitting.generalized import model_of
from mlmshrink.fitting.solve import with_values
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.replicates import Batch, Refits, Simulator


class GeneralizedSimulator(Simulator):
    """Draws counts."""

    def __init__(self, fit: Fitted) -> None:
        super().__init__(fit)
        self._solution = solution = fit.generalized
        self.model = model_of(fit, solution.estimates.nodes)
        self._alpha, self._beta = solution.estimates.alpha or 0.0, solution.working_beta
        require_distribution(self.model)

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
        model, extras = replace(self.model, outcome=outcome), [self._alpha] * outcome.dispersed
        return model, search_replicates(
            model, self._solution.optimum.lambdas, np.r_[extras, self._beta]
        )

    def refit(self, draws: Floats) -> Refits:
        """All at once, with the fit's own number of nodes."""
        fit, (model, ends) = self.fit, self.search(draws)
        (alpha, beta), descent = model.split(ends.extras), ends.descent
        beta = beta @ self._solution.fixed_map.T
        for member in np.flatnonzero(descent.converged & (np.abs(ends.linear.eta).max(axis=1) > 4)):
            outcome, eta = model.outcome.members(member[None]), ends.linear.eta[member]
            directions = separating_directions(outcome, model.fixed, eta)
            infinite = separating_in_user_columns(fit.problem, directions).any(axis=1)
            beta[member, infinite] = np.copysign(np.inf, beta[member, infinite])

        @np.errstate(all="ignore")
        def whole(member: int) -> Fitted:
            found = member_found(model.members(np.array([member])), ends, member)
            prepared = with_values(fit, self.responses(draws[:, [member]])[:, 0])
            return prepared.with_solution(GeneralizedSolution.of(fit.problem, found))

        with np.errstate(divide="ignore"):
            return Refits(
                beta=beta,
                roots=descent.lambdas * ~descent.zero[:, None],
                scales=np.ones(len(beta)),
                own=1 / alpha[:, : model.outcome.dispersed],
                residual=latent_variance(model.outcome, alpha[:, 0]),
                values=descent.value - descent.gain,
                converged=descent.converged & (draws.max(axis=0) > 0),
                whole=whole,
            )


def require_distribution(model: Model) -> None:
    """Refuse weights that make a likelihood but no distribution to draw from."""
    outcome = model.outcome
    if (outcome.weights != 1).any() or (
        np.abs(outcome.trials - outcome.trials.round()) > 1e-9
    ).any():
        raise ValueError(
            "This needs the distribution of the response, and there is none unless the weights are "
            "whole numbers of binomial trials. Fit again with the rows repeated instead of "
            "weighted, or with an exposure as an offset."
        )
