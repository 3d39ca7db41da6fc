"""Replicates of a linear model whose residuals have a structure."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.engine.serial.search import rank, rescaled, search
from mlmshrink.fitting import serial
from mlmshrink.fitting.solve import with_response
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.linear_replicates import LinearSimulator
from mlmshrink.inference.replicates import Refits

# Enough to pay for sending the rows to a worker, and few enough to share out evenly.
_BATCH = 20


class SerialSimulator(LinearSimulator):
    """Each replicate has its own ψ and so its own cross-products, and is fitted alone."""

    def __init__(self, fit: Fitted) -> None:
        super().__init__(fit)
        self._profiled = serial.profiled_of(fit)

    @property
    def batch_size(self) -> int:
        """How many replicates make a job for a worker."""
        return _BATCH

    def _errors(self, normal: Floats) -> Floats:
        structure, errors = self._profiled.rows.structure, np.empty_like(normal)
        errors[:, structure.order] = structure.band(self.fit.serial.psi).unwhiten(normal)
        return errors

    @np.errstate(all="ignore")
    def refit(self, draws: Floats) -> Refits:
        """From the fit's own estimates, or where a bound or a second peak is near, from afar."""
        fit, truth, ends = self.fit, self.fit.serial, []
        # The search has no first stratum, and keeps the sds around one.
        psi, lambdas = rescaled(
            truth.psi,
            truth.optimum.lambdas,
            float(truth.psi[1:].min() + truth.psi[1:].max()) / 2 * (fit.known_scale is None),
        )
        psi, held = np.clip(psi, *self._profiled.bounds), np.equal(*self._profiled.bounds)
        for draw in draws.T:
            own = replace(self._profiled, rows=self._profiled.rows.with_response(draw))
            end = own.minimise(own.at(psi, lambdas))
            if (
                not (truth.free | held).all()
                or end.optimum.zero.any()
                or not end.optimum.converged
                or own.extremes(end.psi).any()
            ):
                with suppress(PerfectFit, Unidentified):
                    end = min(end, search(own, lambda _: None), key=rank)
            ends.append(end)
        assert fit.design.residuals is not None
        scales = np.array([end.final.scale[0] for end in ends])

        def whole(member: int) -> Fitted:
            prepared = with_response(fit, self.responses(draws[:, [member]])[:, 0])
            profiled, end = serial.profiled_of(prepared), ends[member]
            moved = end._replace(problem=profiled.rows.at(end.psi))
            return prepared.with_solution(serial.solution_of(prepared, profiled, moved))

        return Refits(
            beta=truth.beta + np.array([end.final.beta[0] for end in ends]) @ truth.fixed_map.T,
            roots=np.array([end.optimum.exact for end in ends]) * np.sqrt(scales)[:, None, None],
            scales=scales * np.exp([2 * end.psi[1] for end in ends]),
            residual_params=np.array([fit.design.residuals.values(end.psi) for end in ends]),
            residual=scales * [end.problem.mean_inverse_weight for end in ends],
            values=np.array([end.value for end in ends]),
            converged=np.array([end.optimum.converged for end in ends]),
            whole=whole,
        )
