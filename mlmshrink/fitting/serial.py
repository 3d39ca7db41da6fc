"""The estimator of a linear model whose residuals have a structure, which whitens the rows."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.serial.identify import is_identified
from mlmshrink.engine.serial.likelihood import SerialLikelihood
from mlmshrink.engine.serial.search import Estimate, Profiled, rank, rescaled, search
from mlmshrink.engine.serial.solution import ResidualErrors, SerialSolution, residual_errors
from mlmshrink.engine.serial.surface import SerialSurface
from mlmshrink.engine.serial.whitened import Whitened
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.engine.variances.posterior import VariancePosterior
from mlmshrink.fitting import working
from mlmshrink.fitting.linear import LinearFit, LinearSimulator
from mlmshrink.fitting.replicates import Refits, Simulator
from mlmshrink.fitting.residual_cov import SerialCov, structure_of
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.fitting.truth import Truth
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples, warn

# Enough to pay for sending the rows to a worker, and few enough to share out evenly.
_BATCH = 20


def profiled_of(model: Prepared) -> Profiled:
    """The criterion as a function of ψ, with the rows in memory."""
    rows, width = model.rows, model.problem.layout.n_columns + len(model.names) + 1
    what = f"Whitening {len(rows):,} rows of {width:,} columns"
    require_memory(8 * len(rows) * (20 + 7 * width), what, "Fit a subset, or fewer terms.")
    codes = [rows.codes[group.name] for group in model.design.groups]
    structure, columns = structure_of(model.design, rows), working.all_columns(model, rows)
    whitened = Whitened(model.problem, structure, columns, codes)
    return Profiled(whitened, model.reml, model.known_scale)


class SerialFit(LinearFit):
    """A fit whose cross-products are those of the rows as its own ψ whitens them."""

    needs_rows = True
    solution: SerialSolution

    @classmethod
    def solve(cls, model: Prepared, report: Report) -> Self:
        """Search over ψ, with Λ at its best at each point."""
        profiled = profiled_of(model)
        if not is_identified(profiled):
            raise ValueError(
                "The data cannot tell the residual structure from the other effects, as with two "
                "visits of each subject, AR1 and a random intercept, or with a level of "
                "variance_by= whose rows the fixed effects fit exactly. Remove a term, or merge "
                "that level."
            )
        found, gaps = search(profiled, report), profiled.rows.structure.gaps
        strata = model.design.strata
        if strata is not None and (past := profiled.past_limit(found)).any():
            raise ValueError(
                f"The residual variance of {examples(strata[past])} in {strata.name!r} differs "
                "from another level's by a factor of more than 1e9. If the levels have different "
                "units, rescale the response. If a level's rows are fitted exactly, merge or "
                "drop it."
            )
        if found.psi[0] < 0 and (odd := (gaps := gaps[np.isfinite(gaps)]) % 2 == 1).mean() < 0.2:
            warn(
                f"rho is negative, but its sign rests on only {odd.sum():,} of the {len(gaps):,} "
                "gaps: those that are an odd multiple of the smallest. Check the times of the "
                "closest visits."
            )
        return cls.at_estimate(model, profiled, found)

    @classmethod
    def at_estimate(cls, model: Prepared, profiled: Profiled, found: Estimate) -> Self:
        """State an optimum relative to the first stratum."""
        psi, lambdas = rescaled(found.psi, found.optimum.lambdas, found.psi[1])
        problem = profiled.rows.at(psi) if found.psi[1] else found.problem
        optimum = replace(found.optimum, lambdas=lambdas)
        free = ~profiled.at_bounds(found.psi)
        options, shares = (model.reml, model.known_scale), profiled.rows.structure.shares
        return cls._named(model, SerialSolution(problem, optimum, *options, psi, free, shares))

    @classmethod
    def restore(cls, model: Prepared, optimum: Optimum, state: dict[str, Any]) -> Self:
        """The saved cross-products are whitened already."""
        saved, options = state["serial"], (model.reml, model.known_scale)
        saved = saved | {"errors": saved["errors"] and ResidualErrors(*saved["errors"])}
        return cls._named(model, SerialSolution(model.problem, optimum, *options, **saved))

    @classmethod
    def _named(cls, model: Prepared, solution: SerialSolution) -> Self:
        values = (fit := cls.of(model, solution)).residual_cov.learnt.values(solution.psi)
        solution.residual_params = dict(zip(model.residual_names, values, strict=True))
        return fit

    def saved(self) -> dict[str, Any]:
        """ψ, and its errors if they have been computed."""
        state = {name: getattr(self.solution, name) for name in ("psi", "free", "shares")}
        return {"serial": state | {"errors": self.solution.errors and tuple(self.solution.errors)}}

    def simulator(self, truth: Truth | None = None) -> Simulator:
        """Replicates are fitted one by one."""
        return SerialSimulator(self, truth, _BATCH)

    def surface(self, strata: Ints | None = None) -> SerialSurface:
        """The criterion in the covariances, σ and ψ."""
        surface = SerialSurface(self.solution, profiled_of(self).rows, self.residual_cov.learnt.rho)
        if strata is not None:
            surface.choose_strata(strata)
        return surface

    def variance_posterior(self, varied: Flags) -> VariancePosterior:
        """The joint posterior of those variances and ψ."""
        likelihood = SerialLikelihood(profiled_of(self), self.solution)
        return VariancePosterior(self.solution, likelihood, varied)

    @single_threaded_blas()
    def residual_errors(self) -> ResidualErrors:
        """What the errors of ψ add. They are kept, since they need the rows."""
        if self.solution.errors is None:
            self.solution.errors = residual_errors(profiled_of(self), self.solution)
        return self.solution.errors

    @cached_property
    def residual_cov(self) -> SerialCov:
        """The residuals' variances and correlations at ψ."""
        return SerialCov(self.design, self.solution)


class SerialSimulator(LinearSimulator):
    """Each replicate has its own ψ and so its own cross-products, and is fitted alone."""

    fit: SerialFit

    @cached_property
    def _profiled(self) -> Profiled:
        return profiled_of(self.fit)

    @cached_property
    def _psi(self) -> Floats:
        origin, values = self.truth.origin, self.truth.residual_params
        assert isinstance(origin, SerialSolution)
        if values == origin.residual_params:
            return origin.psi
        return self.fit.residual_cov.learnt.psi(list(values.values()))

    def _errors(self, normal: Floats) -> Floats:
        structure, errors = structure_of(self.fit.design, self.fit.rows), np.empty_like(normal)
        errors[:, structure.order] = structure.band(self._psi).unwhiten(normal)
        return errors

    @np.errstate(all="ignore")
    def refit(self, draws: Floats) -> Refits:
        """From the true values, or where a bound or a second peak is near, from afar."""
        fit, truth, solution, ends = self.fit, self.truth, self.fit.solution, []
        # The search has no first stratum, and keeps the sds around one.
        psi, lambdas = rescaled(
            self._psi,
            truth.start(fit.problem),
            float(self._psi[1:].min() + self._psi[1:].max()) / 2 * (fit.known_scale is None),
        )
        psi, held = np.clip(psi, *self._profiled.bounds), np.equal(*self._profiled.bounds)
        for draw in draws.T:
            profiled = replace(self._profiled, rows=self._profiled.rows.with_response(draw))
            end = profiled.minimise(profiled.at(psi, lambdas))
            if (
                not (solution.free | held).all()
                or end.optimum.zero.any()
                or not end.optimum.converged
                or profiled.extremes(end.psi).any()
            ):
                with suppress(PerfectFit, Unidentified):
                    end = min(end, search(profiled, lambda _: None), key=rank)
            ends.append(end)
        scales = np.array([end.final.scale[0] for end in ends])

        def whole(member: int) -> Fitted:
            prepared = fit.with_response(self.responses(draws[:, [member]])[:, 0])
            profiled, end = profiled_of(prepared), ends[member]
            moved = end._replace(problem=profiled.rows.at(end.psi))
            return SerialFit.at_estimate(prepared, profiled, moved)

        return Refits(
            beta=truth.beta + np.array([end.final.beta[0] for end in ends]) @ solution.fixed_map.T,
            roots=np.array([end.optimum.exact for end in ends]) * np.sqrt(scales)[:, None, None],
            scales=scales * np.exp([2 * end.psi[1] for end in ends]),
            residual_params=np.array([fit.residual_cov.learnt.values(end.psi) for end in ends]),
            residual=scales * [end.problem.mean_inverse_weight for end in ends],
            values=np.array([end.value for end in ends]),
            converged=np.array([end.optimum.converged for end in ends]),
            whole=whole,
        )
