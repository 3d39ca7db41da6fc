"""Replicates of a linear model."""

from functools import cached_property

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.effects.predict import mean_response
from mlmshrink.engine.search import search_replicates
from mlmshrink.engine.solution import Solution
from mlmshrink.fitting.responses import Responses
from mlmshrink.fitting.solve import with_response
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.replicates import Batch, Refits, Simulator


class LinearSimulator(Simulator):
    """Draws deviations from Xβ. Adding Xβ to a response moves only the estimate of β."""

    def __init__(self, fit: Fitted) -> None:
        super().__init__(fit)
        self._responses = Responses(fit)

    @property
    def batch_size(self) -> int:
        """How many replicates it pays to fit at once."""
        return self.fit.solution.criterion.batch_size

    def draw(self, batch: Batch) -> Floats:
        """Zb + ε."""
        solution, layout = self.fit.solution, self.fit.solution.layout
        draws = batch.generator.standard_normal((batch.size, layout.n_effects + len(self.fit.rows)))
        effects = layout.multiply(solution.optimum.exact, draws[:, : layout.n_effects])
        errors = self._errors(draws[:, layout.n_effects :])
        return (self._responses.z @ effects.T + errors.T) * solution.scale**0.5

    def _errors(self, normal: Floats) -> Floats:
        return normal / np.sqrt(self._responses.weights)

    @cached_property
    def _mean(self) -> Floats:
        return mean_response(self.fit, self.fit.rows, [])

    def responses(self, draws: Floats) -> Floats:
        """Add Xβ and the offsets."""
        return draws + self._mean[:, None]

    def refit(self, draws: Floats) -> Refits:
        """All at once, on one pattern."""
        fit, solution, criterion = self.fit, self.fit.solution, self._responses.criterion(draws)
        descent, final = search_replicates(fit.problem, criterion, solution.optimum.lambdas)

        def whole(member: int) -> Fitted:
            prepared = with_response(fit, self._mean + draws[:, member])
            optimum = descent.optimum(member)
            at = prepared.criterion().at(optimum.exact[None])
            return prepared.with_solution(Solution(prepared.problem, optimum, at))

        return Refits(
            beta=solution.beta + final.beta @ solution.fixed_map.T,
            roots=final.lambdas * np.sqrt(final.scale)[:, None, None],
            scales=final.scale,
            residual_params=np.zeros((len(final.scale), 0)),
            residual=final.scale * fit.problem.mean_inverse_weight,
            values=final.value,
            converged=descent.converged & np.isfinite(final.value),
            whole=whole,
        )
