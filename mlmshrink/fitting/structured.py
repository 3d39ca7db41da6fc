"""The estimator of a linear model whose residuals have a structure, which whitens the rows."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.faults import Confounded
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.residuals.identify import require_identified
from mlmshrink.engine.residuals.likelihood import StructuredLikelihood
from mlmshrink.engine.residuals.newton import Estimate, StructuredCriterion
from mlmshrink.engine.residuals.search import past_limit, search, search_from
from mlmshrink.engine.residuals.solution import (
    ResidualErrors,
    StructuredSolution,
    covariance_inflation,
    residual_errors,
)
from mlmshrink.engine.residuals.structure import Structure
from mlmshrink.engine.residuals.surface import StructuredSurface
from mlmshrink.engine.residuals.whitened import StructuredRows, Whitened, series_of
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.engine.variances.posterior import VariancePosterior
from mlmshrink.fitting import working
from mlmshrink.fitting.leaving_out import estimable
from mlmshrink.fitting.linear import LinearFit, LinearSimulator
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.refusals import confounded, without_maximum
from mlmshrink.fitting.replicates import Refits, Simulator
from mlmshrink.fitting.residual_cov import Root, StructuredCov, positions_of, structure_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.structures import STRUCTURES
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples

# Enough to pay for sending the rows to a worker, and few enough to share out evenly.
_BATCH = 20
# A fit with no more values in X keeps its whitened rows, which its tests would have to make again.
_FEW_VALUES = 250_000


def structured_criterion(
    model: Prepared, left_out: Ints | None = None, *, condense: bool = True
) -> StructuredCriterion:
    """The criterion in Λ and ψ, with the rows in memory.

    Rows that are ``left_out`` stay as series of zeros, so that every level keeps its place.
    """
    rows, problem = model.rows, model.problem
    width = problem.layout.n_columns + len(model.names) + 1
    what = f"Whitening {len(rows):,} rows of {width:,} columns"
    require_memory(8 * len(rows) * (20 + 7 * width), what, "Fit a subset, or fewer terms.")
    positions, repeats = positions_of(rows), np.ones(len(rows))
    if left_out is not None:
        positions, repeats[left_out] = positions._replace(series=positions.series.copy()), 0
        positions.series[left_out] = len(rows) + np.arange(len(left_out))
        problem = replace(problem, nobs=len(rows) - len(left_out))
    series = series_of(structure_of(model.design.residuals), positions, repeats)
    columns, codes = (
        working.all_columns(model, rows),
        [rows.codes[g.name] for g in model.design.groups],
    )
    whole = StructuredRows(problem, series, columns, codes, rows.precisions, condense=condense)
    return StructuredCriterion(whole, model.reml, model.known_scale)


def identified_criterion(model: Prepared) -> StructuredCriterion:
    """That of all rows, unless they cannot tell the parts of the model apart."""
    try:
        require_identified(criterion := structured_criterion(model))
    except Confounded as fault:
        raise confounded(model.design, criterion.rows.structure, fault) from None
    return criterion


class StructuredFit(LinearFit):
    """A fit whose cross-products are those of the rows as its own ψ whitens them."""

    needs_rows = True
    solution: StructuredSolution

    @classmethod
    def solve(cls, model: Prepared, report: Report) -> Self:
        """Search over Λ and ψ."""
        criterion, learnt = identified_criterion(model), model.design.residuals
        structure, (places, series, _) = criterion.rows.structure, criterion.rows.all.positions
        found = search(criterion, report)
        if (past := past_limit(criterion, found)).any():
            raise without_maximum(learnt, structure, past)
        STRUCTURES[learnt.kind].question(
            learnt, structure.reported(found.psi[None])[0], places, series
        )
        return cls.at_estimate(model, found)

    @classmethod
    def at_estimate(cls, model: Prepared, found: Estimate) -> Self:
        """State an optimum relative to the first stratum."""
        rows, first = found.white.rows, found.white.rows.structure.main.start
        psi, lambdas = rows.structure.rescaled(found.psi, found.optimum.lambdas, first)
        white, optimum = (
            rows.at(psi) if found.psi[first] else found.white,
            replace(found.optimum, lambdas=lambdas),
        )
        fit = cls._at(model, white.problem, optimum, rows.structure, psi, rows.shares)
        if white.rows.all.order.size * len(white.fixed) <= _FEW_VALUES:
            vars(fit)["_kept"] = white
        return fit

    @classmethod
    def restore(cls, model: Prepared, optimum: Optimum, state: dict[str, Any]) -> Self:
        """The saved cross-products are whitened already."""
        saved, structure = state["structure"], structure_of(model.design.residuals)
        fit = cls._at(model, model.problem, optimum, structure, saved["psi"], saved["shares"])
        fit.solution.errors = saved["errors"] and ResidualErrors(*saved["errors"])
        fit.solution.inflation = saved["inflation"]
        return fit

    @classmethod
    def _at(
        cls, model: Prepared, problem: Problem, optimum: Optimum, structure: Structure, psi: Floats,
        shares: Floats,
    ) -> Self:  # fmt: skip
        options = model.reml, model.known_scale
        solution = StructuredSolution(problem, optimum, *options, structure, psi, shares)
        values = structure.reported(psi[None])[0].tolist()
        solution.residual_params = dict(zip(model.residual_names, values, strict=True))
        return cls.of(model, solution)

    def saved(self) -> dict[str, Any]:
        """ψ, and what has been computed of its errors."""
        state = {name: getattr(self.solution, name) for name in ("psi", "shares", "inflation")}
        return {
            "structure": state | {"errors": self.solution.errors and tuple(self.solution.errors)}
        }

    def simulator(self, truth: Truth | None = None) -> Simulator:
        """Replicates are fitted one by one."""
        return StructuredSimulator(self, truth, _BATCH)

    def surface(self, strata: Ints | None = None) -> StructuredSurface:
        """The criterion in the covariances, σ and ψ."""
        surface = StructuredSurface(self.solution, structured_criterion(self))
        if strata is not None:
            surface.choose_strata(strata)
        return surface

    def variance_posterior(self, varied: Flags) -> VariancePosterior:
        """The joint posterior of those variances and ψ."""
        likelihood = StructuredLikelihood(structured_criterion(self), self.solution)
        return VariancePosterior(self.solution, likelihood, varied)

    def whitened_leverages(self) -> Floats:  # noqa: D102
        rows, values = structured_criterion(self, condense=False).rows, np.empty(len(self.rows))
        values[rows.all.order] = rows.at(self.solution.psi).leverages(self.solution.final)
        return values

    def beta_without(self, positions: Ints) -> Floats | None:
        """The other rows of their series must be whitened again."""
        criterion, psi = structured_criterion(self, positions), self.solution.psi
        if not estimable(self, criterion.linear(criterion.rows.at(psi))):
            return None
        end = search_from(criterion, psi, self.solution.optimum.lambdas)
        return end.final.beta[0] if end.optimum.converged else None

    def _whitened(self) -> Whitened:
        return vars(self).get("_kept") or structured_criterion(self).rows.at(self.solution.psi)

    @single_threaded_blas()
    def residual_errors(self) -> ResidualErrors:
        """What the errors of ψ add. They are kept, since they need the rows."""
        if (solution := self.solution).errors is None:
            solution.errors = residual_errors(self._whitened(), solution)
        return solution.errors

    @single_threaded_blas()
    def covariance_inflation(self) -> Floats:
        """Kenward and Roger's, by the observed information. It is kept too."""
        if (solution := self.solution).inflation is None:
            solution.inflation = covariance_inflation(
                self._whitened(), solution, self.residual_errors()
            )
        return solution.inflation

    @cached_property
    def residual_cov(self) -> StructuredCov:
        """The residuals' variances and correlations at ψ."""
        return StructuredCov(self.design.residuals, self.solution)


class StructuredSimulator(LinearSimulator):
    """Each replicate has its own ψ and so its own cross-products, and is fitted alone."""

    fit: StructuredFit

    @cached_property
    def _criterion(self) -> StructuredCriterion:
        return structured_criterion(self.fit)

    @cached_property
    def _psi(self) -> Floats:
        origin, values = self.truth.origin, self.truth.residual_params
        assert isinstance(origin, StructuredSolution)
        structure = self.fit.residual_cov.structure
        if list(values.values()) == structure.reported(origin.psi[None])[0].tolist():
            return origin.psi
        psi = structure.coordinates(np.array(list(values.values()), float))
        if not np.isfinite(psi).all():
            raise ValueError(
                f"No covariance of the residuals has {examples(values.items(), 10)}. Ratios and "
                "ranges must be positive, and correlations must lie between -1 and 1 and make a "
                "positive definite matrix. AR1's can be negative only if all gaps are multiples of "
                "the smallest."
            )
        return psi

    @cached_property
    def _root(self) -> Root:
        return self.fit.residual_cov.root(self.fit.rows, self._psi)

    def _errors(self, normal: Floats) -> Floats:
        return self._root.unwhiten(normal)

    def refit(self, draws: Floats) -> Refits:
        """From the true values, or where a bound or a second peak is near, from afar."""
        fit, rows, start = self.fit, self._criterion.rows, self.truth.start(self.fit.problem)
        ends = []
        for draw in draws.T:
            end = search_from(
                replace(self._criterion, rows=rows.with_response(draw)), self._psi, start
            )
            ends.append((end.psi, end.optimum, end.final.beta[0], end.final.scale[0], end.value))
        psis, optima, betas, scales, values = zip(*ends, strict=True)
        psi, scale = np.array(psis), np.array(scales)

        def whole(member: int) -> Fitted:
            prepared = fit.with_response(self.responses(draws[:, [member]])[:, 0])
            white = (criterion := structured_criterion(prepared)).rows.at(psi[member])
            final = criterion.linear(white).at(optima[member].exact[None])
            return StructuredFit.at_estimate(prepared, Estimate(white, optima[member], final))

        return Refits(
            beta=self.truth.beta + np.array(betas) @ fit.solution.fixed_map.T,
            roots=np.array([optimum.exact for optimum in optima]) * np.sqrt(scale)[:, None, None],
            scales=scale * np.exp(2 * psi[:, rows.structure.main.start]),
            residual_params=rows.structure.reported(psi),
            residual=scale * (rows.structure.ratios(psi) @ rows.shares),
            values=np.array(values),
            converged=np.array([optimum.converged for optimum in optima]),
            whole=whole,
        )
