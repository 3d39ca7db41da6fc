"""The posterior of the variance parameters, where the residuals have a structure."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.marginal import Marginal
from mlmshrink.bayes.priors import Priors
from mlmshrink.bayes.sampler.state import State
from mlmshrink.effects.predict import Target
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.residuals.likelihood import Unbounded
from mlmshrink.engine.residuals.series import Positions
from mlmshrink.engine.residuals.whitened import series_of
from mlmshrink.fitting.residual_cov import positions_of
from mlmshrink.fitting.structured import StructuredFit, structured_criterion
from mlmshrink.formula.other_study import series_in_table

_DIFFERENCE = 1e-5
# Each member has its own cross-products, so a larger batch saves nothing more.
_LARGEST_BATCH = 64


class StructuredMarginal(Marginal):
    """A position goes on with the correlation's coordinates and the strata's log sds over σ."""

    _fitted: StructuredFit

    def __init__(self, fit: StructuredFit, priors: Priors) -> None:
        super().__init__(fit, priors)
        self._priors, self._structure = priors, fit.solution.structure
        self._rows = structured_criterion(fit).rows.with_fixed(self._mix)
        self._free = Unbounded(fit.solution, self._structure.main.start)
        self._own = slice(self.starts.shape[1], None)
        self.batch_size = min(self.batch_size, _LARGEST_BATCH)
        self.starts = np.c_[self.starts, np.tile(self._free.start, (len(self.starts), 1))]

    def _psi(self, positions: Floats) -> Floats:
        return self._free.psi(positions[:, self._own])

    def _criterion_at(self, positions: Floats) -> Criterion:
        self._whitened = list(map(self._rows.at, self._psi(positions)))
        each = [white.problem.criterion(reml=True, scale=None) for white in self._whitened]
        return Criterion.stacked(each)

    def residual_params(self, positions: Floats) -> Floats:  # noqa: D102
        return self._structure.reported(self._psi(positions))

    def inverse_weights(self, positions: Floats, strata: Ints | None) -> Floats:  # noqa: D102
        ratios = self._ratios(positions)[:, [-1] if strata is None else strata]
        return ratios.mean(axis=1) * self._fitted.solution.shares.sum()

    def _ratios(self, positions: Floats) -> Floats:
        """Each stratum's variance over σ², and then the mean of the fitted rows'."""
        ratios, shares = self._structure.ratios(self._psi(positions)), self._fitted.solution.shares
        return np.c_[ratios, ratios @ shares / shares.sum()]

    def residuals(self, target: Target, weights: Any) -> Callable[[Floats, Floats], Floats]:
        """New rows are correlated along their own series, if their table has those columns."""
        fit, structure, strata = self._fitted, self._structure, target.strata(self._fitted)
        strata = np.full(len(target.rows), -1) if strata is None else strata
        cov = fit.residual_cov
        fitted = np.r_[cov.ratios, cov.ratios @ cov.shares / cov.shares.sum()][strata]
        spread = np.sqrt(target.inverse_weights(fit, weights) / fitted)
        if target.rows is fit.kept_rows:
            places, codes, _ = positions_of(fit.rows)
        else:
            places, codes = series_in_table(cov.learnt, target.table, target.complete)
        series = series_of(structure, Positions(places, codes, 0 * codes)) if len(codes) else None

        def errors(positions: Floats, normal: Floats) -> Floats:
            for values, psi in zip(normal, self._psi(positions), strict=True):
                if series is not None:
                    whitening = series.at(structure.joined(psi[: structure.main.start]))
                    values[series.order] = whitening.unwhiten(values[None])[0]
            return normal * spread * np.sqrt(self._ratios(positions)[:, strata])

        return errors

    def precisions(self, positions: Floats, residuals: Floats) -> tuple[Floats, Floats]:  # noqa: D102
        fit, pull, diagonal = self._fitted, np.empty(residuals.shape), np.zeros(residuals.shape)
        for member, psi in enumerate(self._psi(positions)):
            root = fit.residual_cov.root(fit.rows, psi)
            pull[member] = root.transposed(root.whiten(residuals[member, None]))[0]
            diagonal[member] = root.precisions()
        return pull, diagonal

    def at(self, positions: Floats, generator: np.random.Generator, *, gradient: bool) -> State:
        """The gradient in ψ is found for one member at a time."""
        if gradient and len(positions) > 1:
            each = [self.at(position[None], generator, gradient=True) for position in positions]
            return State(*map(np.concatenate, zip(*each, strict=True)))
        state = super().at(positions, generator, gradient=gradient)
        density = state.log_density + self._log_prior(positions)
        return state._replace(log_density=np.where(np.isnan(density), -np.inf, density))

    def _gradient(self, positions: Floats, point: Evaluation) -> Floats:
        in_psi = -self._whitened[0].gradient(point)[None] / 2
        own = self._free.chained(positions[:, self._own], in_psi)
        steps = _DIFFERENCE * np.eye(positions.shape[1])
        ahead, behind = self._log_prior(np.r_[positions + steps, positions - steps]).reshape(2, -1)
        return np.c_[super()._gradient(positions, point), own] + (ahead - behind) / (
            2 * _DIFFERENCE
        )

    def _log_prior(self, positions: Floats) -> Floats:
        """Each stratum's sd has σ's prior. The log of a further factor is standard normal."""
        free, main, priors = positions[:, self._own], self._structure.main, self._priors
        psi, x = self._free.psi(free), free[:, : main.start]
        sds = np.sqrt(self.variances(positions)[1])[:, None] * np.exp(psi[:, main][:, 1:])
        density = (priors.sigma.log_density(sds) + np.log(sds)).sum(axis=1)
        density -= (psi[:, main.stop :] ** 2).sum(axis=1) / 2
        if priors.lone is None:
            # LKJ's density is a power of the determinant, which has a factor for each coordinate.
            lkj = -2 * (priors.residual_eta - 1) * np.log(np.cosh(x)).sum(axis=1)
            return density + self._free.log_prior(free) + lkj
        correlation = self._structure.correlation
        ends = [
            correlation.reported(correlation.bounded(x + s * _DIFFERENCE))[:, 0] for s in (1, -1)
        ]
        return density + priors.lone((ends[0] + ends[1]) / 2) + np.log(ends[0] - ends[1])
