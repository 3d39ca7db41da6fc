"""The posterior of the variance parameters, with β and the random effects integrated out.

That integral is the REML criterion at a given σ. A normal prior on β enters as further rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints, transposed
from mlmshrink.bayes.priors import Priors
from mlmshrink.bayes.sampler.state import State
from mlmshrink.bayes.variances import Sds
from mlmshrink.effects.predict import Target
from mlmshrink.engine.dense import triangular_root
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.variances.correlations import Correlations
from mlmshrink.fitting.state import Fitted

# Beyond this share of r², rounding error could pass for a high density.
_MOST_ROUNDING = 0.05


class Marginal:
    """A density for the sampler. A position has the sds, then σ, then the correlations.

    Each point carries a draw of β, followed by the standard normal numbers that made it.
    """

    def __init__(self, fit: Fitted, priors: Priors) -> None:
        problem, solution = fit.problem, fit.solution
        self._known, self._to_working = fit.known_scale, priors.to_working
        self._sds, self._n_sds = Sds(priors.sds), len(priors.sds)
        self._correlations = Correlations(problem.layout.in_block, priors.etas)
        self._partial = slice(
            self._n_sds, self._n_sds + problem.layout.n_parameters - len(priors.etas)
        )

        # Columns that are orthonormal under the fit and the prior keep the digits of both.
        rows = priors.fixed @ problem.fixed_map
        evidence = np.linalg.inv(solution.final.r_inverse[0]).T
        mix = np.linalg.inv(triangular_root(np.r_[evidence, rows * solution.scale**0.5]))
        mix[:, -1] /= mix[-1, -1]
        self._prior_rows, self._fixed_map = rows @ mix, problem.fixed_map @ mix
        self._fitted, self._mix = fit, mix.T
        products = problem.products.mixed(mix.T)
        self._criterion = replace(solution.criterion, products=products, reml=True)
        self.batch_size = self._criterion.batch_size
        self.starts = self._starts(fit)

    def _starts(self, fit: Fitted) -> Floats:
        solution, starts = fit.solution, Starts(fit.problem, fit.solution.criterion)
        # The density has no peak at a zero variance, where a logarithm has no volume.
        small = starts.small[None] @ starts.small.T
        lambdas = np.r_[solution.optimum.lambdas[None], starts.large()]
        if starts.many:
            lambdas = np.r_[lambdas, starts.everywhere()[: 200 // fit.problem.layout.n_parameters]]
        scales = solution.criterion.at(lambdas).scale
        scales = np.where(scales > 0, scales, solution.scale)
        back = np.linalg.inv(self._to_working)
        covariances = back @ (lambdas @ transposed(lambdas) + small) @ back.T
        variances = np.c_[covariances.diagonal(0, 1, 2), np.ones(len(scales))] * scales[:, None]
        sds = self._sds.positions(np.sqrt(variances[:, : self._n_sds]))
        steadied = covariances * (1 + 1e-9 * np.eye(len(back)))
        return np.c_[sds, self._correlations.positions(steadied)]

    def variances(self, positions: Floats) -> tuple[Floats, Floats]:
        """Roots of the working columns' covariance, and σ²."""
        sds, _ = self._sds.values(positions[:, : self._n_sds])
        roots = self._correlations.roots(positions[:, self._partial])
        scales = sds[:, -1] ** 2 if self._known is None else np.full(len(sds), self._known)
        return self._to_working @ (sds[:, : roots.shape[1], None] * roots), scales

    def residual_params(self, positions: Floats) -> Floats:
        """Those of a residual structure, as they are reported."""
        return positions[:, :0]

    def inverse_weights(self, positions: Floats, strata: Ints | None) -> Floats:
        """The mean residual variance over σ², of the fitted rows or of rows in these strata."""
        return np.full(len(positions), self._fitted.problem.mean_inverse_weight)

    def residuals(self, target: Target, weights: Any) -> Callable[[Floats, Floats], Floats]:
        """What turns positions, and normal numbers for some rows, into their residuals over σ."""
        spread = np.sqrt(target.inverse_weights(self._fitted, weights))
        return lambda _, normal: normal * spread

    def precisions(self, positions: Floats, residuals: Floats) -> tuple[Floats, Floats]:
        """With σ²R the covariance of the fitted rows' residuals r: R⁻¹r, and R⁻¹'s diagonal."""
        return residuals * self._fitted.rows.precisions, self._fitted.rows.precisions

    def _criterion_at(self, positions: Floats) -> Criterion:
        return self._criterion

    def conditional(self, positions: Floats) -> Evaluation:
        """Henderson's equations at these variances, which give the rest of the posterior."""
        roots, scales = self.variances(positions)
        products = (criterion := self._criterion_at(positions)).products
        if len(self._prior_rows):
            added = scales[:, None, None] * (self._prior_rows.T @ self._prior_rows)
            products = replace(products, fixed=products.fixed + added)
        criterion = replace(criterion, products=products, scale=scales)
        return criterion.at(roots / np.sqrt(scales)[:, None, None])

    def at(self, positions: Floats, generator: np.random.Generator, *, gradient: bool) -> State:
        """The log density, its gradient if asked for, and a draw of β."""
        point = self.conditional(positions)
        density = self._sds.log_priors(positions[:, : self._n_sds]).sum(axis=1) - point.value / 2
        density += self._correlations.log_prior(positions[:, self._partial])
        sound = np.isfinite(density) & (point.rounding < _MOST_ROUNDING)

        errors = generator.standard_normal(point.beta.shape)
        beta = point.beta + (errors[:, None] @ point.cov_root)[:, 0]
        beta = beta @ self._fixed_map[:-1, :-1].T - self._fixed_map[:-1, -1]
        slopes = self._gradient(positions, point) if gradient else positions[:, :0]
        return State(positions, np.where(sound, density, -np.inf), slopes, np.c_[beta, errors])

    def _gradient(self, positions: Floats, point: Evaluation) -> Floats:
        log_sds, partial = positions[:, : self._n_sds], positions[:, self._partial]
        roots, (sds, slopes) = self._correlations.roots(partial), self._sds.values(log_sds)
        moments = np.subtract(*point.moments())
        # A root that rounding has made singular must spoil only its own member.
        steadied = np.nan_to_num(roots) + 1e-100 * np.eye(roots.shape[1])
        in_roots = -transposed(np.linalg.inv(steadied)) @ moments
        in_logs = (in_roots * roots).sum(axis=2)
        if self._known is None:
            through_prior = ((point.fixed_sensitivity @ self._prior_rows.T) ** 2).sum(axis=(1, 2))
            in_logs = np.c_[in_logs, -point.scale_slope(moments) - point.scale * through_prior]
        in_sds = in_logs * slopes / sds + self._sds.prior_gradient(log_sds)
        return np.c_[in_sds, self._correlations.gradient(partial, in_roots)]
