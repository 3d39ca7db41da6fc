"""The estimator of a linear model with independent residuals, which needs only cross-products."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.linear.newton import descend
from mlmshrink.engine.linear.search import search, search_replicates
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.profiles.surfaces import LinearSurface
from mlmshrink.engine.robust.shares import Shares
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.leaving_out import criterion_without, estimable
from mlmshrink.fitting.pilot import pilot_estimate
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.reduce import reduce_design
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.fitting.replicates import Batch, Refits, Simulator
from mlmshrink.fitting.responses import Responses
from mlmshrink.fitting.sandwich import shares_of_linear
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped


@single_threaded_blas()
def prepare_linear(
    design: Design,
    rows: Rows,
    dropped: Dropped,
    reml: bool,
    scale: float | None,
    solver: str = "auto",
) -> Prepared:
    """Form the cross-products, unless the rows show that the model has no answer."""
    with named_refusals(design, rows):
        return Prepared(design, reduce_design(design, rows, solver), dropped, rows, reml, scale)


class LinearFit(Fitted):
    """A fit by REML or by maximum likelihood."""

    @classmethod
    def solve(cls, model: Prepared, report: Report) -> Self:
        """Search over Λ, with β and σ profiled out."""
        found = search(model.problem, model.criterion(), report, pilot_estimate(model))
        return cls.of(model, Solution(model.problem, *found))

    @classmethod
    def restore(cls, model: Prepared, optimum: Optimum, state: dict[str, Any]) -> Self:
        """All estimates follow from Λ."""
        final = model.criterion().at(optimum.exact[None])
        return cls.of(model, Solution(model.problem, optimum, final))

    def with_response(self, response: Floats) -> Prepared:
        """Form the cross-products again."""
        rows = self.rows_with(response)
        options = self.reml, self.known_scale, self.problem.solver
        return prepare_linear(self.design, rows, self.dropped, *options)

    def simulator(self, truth: Truth | None = None) -> Simulator:
        """Replicates share X and Z, and are fitted together."""
        return LinearSimulator(self, truth, self.solution.criterion.batch_size)

    def surface(self, strata: Ints | None = None) -> LinearSurface:
        """The criterion in the covariances and σ."""
        return LinearSurface(self.solution)

    def cluster_shares(self, codes: Ints, kind: str) -> Shares:
        """Those of generalized least squares at the estimated covariance."""
        return shares_of_linear(self, codes, kind)

    def beta_without(self, positions: Ints) -> Floats | None:
        """The working β of a fit without some rows, if there is one."""
        if not estimable(self, criterion := criterion_without(self, positions)):
            return None
        descent = descend(criterion.at(self.solution.optimum.lambdas[None]))
        return criterion.at(descent.exact).beta[0] if descent.converged[0] else None

    def heading(self) -> list[str]:
        """The criterion, and the tests' method."""
        model = "Linear mixed model" if self.design.groups else "Generalized least squares"
        method = "REML" if self.reml else "maximum likelihood"
        return [f"{model} fit by {method}; t-tests use Satterthwaite's method"]


class LinearSimulator(Simulator):
    """Draws deviations from Xβ. Adding Xβ to a response moves only the estimate of β."""

    @cached_property
    def _responses(self) -> Responses:
        return Responses(self.fit)

    def draw(self, batch: Batch) -> Floats:
        """Zb + ε."""
        count = self.fit.problem.layout.n_effects
        normal = batch.generator.standard_normal((batch.size, count + len(self.fit.rows)))
        errors = self._errors(normal[:, count:])
        return (self.random_part(normal[:, :count]) + errors.T) * self.truth.scale**0.5

    def _errors(self, normal: Floats) -> Floats:
        return normal / np.sqrt(self.fit.rows.precisions)

    def responses(self, draws: Floats) -> Floats:
        """Add Xβ and the offsets."""
        return draws + self.fixed_part[:, None]

    def refit(self, draws: Floats) -> Refits:
        """All at once, on one pattern."""
        fit, truth, criterion = self.fit, self.truth, self._responses.criterion(draws)
        descent, final = search_replicates(fit.problem, criterion, truth.start(fit.problem))

        def whole(member: int) -> Fitted:
            prepared = fit.with_response(self.fixed_part + draws[:, member])
            return LinearFit.restore(prepared, descent.optimum(member), {})

        return Refits(
            beta=truth.beta + final.beta @ fit.solution.fixed_map.T,
            roots=final.lambdas * np.sqrt(final.scale)[:, None, None],
            scales=final.scale,
            residual_params=np.zeros((len(final.scale), 0)),
            residual=final.scale * fit.problem.mean_inverse_weight,
            values=final.value,
            converged=descent.converged & np.isfinite(final.value),
            whole=whole,
            linear=(criterion, descent, final.cov_root),
        )
