"""The posterior of the variance parameters, with β, σ and the random effects integrated out."""

from dataclasses import replace
from itertools import groupby

import numpy as np
from scipy import special

from mlmshrink.arrays import Flags, Floats, diagonals, transposed
from mlmshrink.engine.choice import plan_varying
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.smooth import minimise_smooth
from mlmshrink.engine.variances.correlations import Correlations

# Near zero an sd's prior density rises as this power. Coverage dips to 92% with a flat prior, and
# passes 99% for small variances with a linear one.
_PRIOR_POWER = 0.3
# Beyond this, rounding error in the criterion could pass for a high density.
_MOST_ROUNDING = 0.05
# The coordinates are logarithms, whose prior alone gives more curvature than this.
_FLATTEST = 0.3
# A step that gains less than this starts a twentieth of a standard deviation from the peak.
ARRIVED = 1e-3


class Likelihood:
    """A REML criterion. A subclass may give it parameters of the residuals.

    Attributes
    ----------
    start
        Those parameters, in unbounded coordinates and near their peak.
    """

    start: Floats = np.zeros(0)

    def __init__(self, criterion: Criterion) -> None:
        self._criterion = criterion

    def criterion(self, residual: Floats) -> Criterion:
        """That at some parameters of the residuals, less twice their log prior."""
        return self._criterion

    def gradient(self, residual: Floats, point: Evaluation) -> Floats:
        """Its gradient in those parameters, with a row for each member of a batch."""
        return np.zeros((len(point.lambdas), 0))


class VariancePosterior:
    """A position has the residuals' parameters, some columns' log sds, and their correlations.

    The sds are those of standardised columns over σ, so units and origins do not matter. Each has
    about a half-Student-t(3) prior on the scale of a row's whole sd, and correlations have LKJ(1).
    The other columns keep their estimates. Where columns are in several formulas, ``totals`` has
    for each the whole variance of its own formula's predictor.
    """

    def __init__(
        self, solution: Solution, likelihood: Likelihood, varied: Flags,
        totals: Floats | None = None,
    ) -> None:  # fmt: skip
        problem, layout, estimate = solution.problem, solution.layout, solution.optimum.lambdas
        self.likelihood, self._estimate, self._varied = likelihood, estimate, np.ix_(varied, varied)
        self._plan = plan_varying(solution.criterion.plan, varied)
        self._sds = slice(len(likelihood.start), len(likelihood.start) + varied.sum())
        self._unit = inverse_cholesky(problem.mean_squares[None])[0].T[self._varied]
        self._correlations = Correlations(layout.in_block[self._varied], np.ones(varied.sum()))
        total = problem.mean_inverse_weight + (problem.mean_squares @ estimate * estimate).sum()
        self._log_scale = np.log(3 * (total if totals is None else totals[varied])) / 2

        # About one standard error above the estimate, which is where a zero variance has its peak.
        basis, root = solution.near_final.natural_coordinates()
        above = basis @ (root @ root.T + np.diag(layout.column_levels**-0.5)) @ basis.T
        above = np.linalg.solve(self._unit, np.linalg.solve(self._unit, above[self._varied]).T)
        log_sds = np.minimum(np.log(above.diagonal()) / 2, self._log_scale)
        partial = self._correlations.positions(above[None] * (1 + 1e-9 * np.eye(len(above))))[0]
        self.start = np.r_[likelihood.start, log_sds, partial]
        self.curvature: Floats = np.eye(len(self.start))

    def lambdas(self, positions: Floats) -> Floats:
        """Λ at each position."""
        result = np.repeat(self._estimate[None], len(positions), axis=0)
        roots = self._correlations.roots(positions[:, self._sds.stop :])
        result[:, self._varied[0], self._varied[1]] = self._unit @ (
            np.exp(positions[:, self._sds, None]) * roots
        )
        return result

    def runs(self, positions: Floats) -> list[tuple[Floats, Floats]]:
        """Each run of positions with the same residuals: their parameters, and the run's Λ."""
        residual, lambdas = positions[:, : self._sds.start], self.lambdas(positions)
        runs = [list(run) for _, run in groupby(range(len(lambdas)), residual.tolist().__getitem__)]
        return [(residual[run[0]], lambdas[run]) for run in runs]

    def at(self, positions: Floats, *, gradient: bool) -> tuple[Floats, Floats]:
        """The log density, which is NaN where it cannot be computed, and its gradient if asked."""
        values, in_residual, moments = [], [], []
        for residual, lambdas in self.runs(positions):
            criterion = self.likelihood.criterion(residual)
            criterion = criterion if len(residual) else replace(criterion, plan=self._plan)
            singly = gradient and len(residual)
            for point in map(
                criterion.at, lambdas[:, None] if singly else criterion.batches(lambdas)
            ):
                values.append(np.where(point.rounding < _MOST_ROUNDING, point.value, np.nan))
                if gradient:
                    in_residual.append(self.likelihood.gradient(residual, point))
                    moments.append(
                        np.subtract(*point.moments())[:, self._varied[0], self._varied[1]]
                    )

        log_sds, partial = positions[:, self._sds], positions[:, self._sds.stop :]
        excess, rise, fall = 2 * (log_sds - self._log_scale), 1 + _PRIOR_POWER, 2 + _PRIOR_POWER / 2
        density = (rise * log_sds - fall * np.logaddexp(0, excess)).sum(axis=1)
        density += self._correlations.log_prior(partial) - np.concatenate(values) / 2
        if not gradient:
            return density, positions[:, :0]
        roots = self._correlations.roots(partial)
        steadied = np.nan_to_num(roots) + 1e-100 * np.eye(len(self._unit))
        in_roots = -transposed(np.linalg.inv(steadied)) @ np.concatenate(moments)
        in_sds = diagonals(in_roots @ transposed(roots)) + rise - 2 * fall * special.expit(excess)
        in_partial = self._correlations.gradient(partial, in_roots)
        return density, np.hstack([-np.concatenate(in_residual) / 2, in_sds, in_partial])

    def climb(self) -> Floats:
        """Move ``start`` to the peak, and return it. ``curvature`` is then the Hessian there."""

        def depth(positions: Floats) -> tuple[Floats, Floats]:
            density, slopes = self.at(positions, gradient=True)
            return -density, -slopes

        if len(self.start):
            found = minimise_smooth(depth, self.start[None], ARRIVED, flattest=_FLATTEST)
            self.start, self.curvature = found.positions[0], found.hessians[0]
        return self.start
