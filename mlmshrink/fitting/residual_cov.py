"""The residuals' covariance over σ², as a fit has estimated it. Independence is one structure."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.residuals.correlations import correlation_of
from mlmshrink.engine.residuals.series import Positions, Series
from mlmshrink.engine.residuals.solution import StructuredSolution
from mlmshrink.engine.residuals.structure import Structure
from mlmshrink.engine.residuals.whitened import series_of
from mlmshrink.fitting.neighbours import Neighbours, neighbours
from mlmshrink.formula.apply import new_places
from mlmshrink.formula.design import Rows
from mlmshrink.formula.residuals import Residuals
from mlmshrink.formula.structures import STRUCTURES
from mlmshrink.formula.table import Table

# A correlation competes with the groups' variance, and leaves about this share of the rows.
_CORRELATED_SHARE = 0.05
_ZERO_RHO = "rho is zero. It can be negative only if all gaps are multiples of the smallest."


def structure_of(learnt: Residuals) -> Structure:
    """The engine's form of a structure."""
    correlation, (main, *others) = correlation_of(learnt.kind, learnt.settings), learnt.factors
    log_sds = [np.zeros((len(main), correlation.size)), np.eye(main.max() + 1)[main]]
    log_sds += [np.eye(levels.max() + 1)[levels, 1:] for levels in others]
    return Structure(
        correlation, np.hstack(log_sds), slice(correlation.size, correlation.size + main.max() + 1)
    )


def positions_of(rows: Rows) -> Positions:
    """Some fitted rows' places, series and strata. An uncorrelated row is a series by itself."""
    if rows.positions:
        return Positions(**rows.positions)
    return Positions(np.zeros((1, len(rows))), np.arange(len(rows)), np.zeros(len(rows), int))


class Root:
    """D with D'D = R⁻¹, where σ²R is the covariance of some rows' residuals, weights included.

    Its methods take and return columns × rows, in the order of those rows. D joins only the rows of
    one series, and here is diagonal.
    """

    def __init__(self, rows: Rows) -> None:
        self._roots = np.sqrt(rows.precisions)

    def whiten(self, values: Floats) -> Floats:
        """D times the columns, whose errors it makes independent and alike."""
        return values * self._roots

    def transposed(self, values: Floats) -> Floats:
        """D' times the columns."""
        return values * self._roots

    def unwhiten(self, values: Floats, *, transpose: bool = False) -> Floats:
        """D⁻¹, or its transpose, times the columns."""
        return values / self._roots

    def covariance_times(self, values: Floats) -> Floats:
        """R times the columns."""
        return self.unwhiten(self.unwhiten(values, transpose=True))

    def entries(self) -> list[tuple[Ints, Floats]]:
        """The terms of each whitened row: the positions of the rows in it, and their weights."""
        return [(np.arange(len(self._roots)), self._roots)]

    def precisions(self) -> Floats:
        """The diagonal of R⁻¹."""
        return self._roots**2


class SeriesRoot(Root):
    """A structure's D at one ψ."""

    def __init__(self, rows: Rows, series: Series, psi: Floats) -> None:
        super().__init__(rows)
        self._order, self._whitening = series.order, series.at(psi)
        self._back = np.empty_like(series.order)
        self._back[series.order] = np.arange(len(rows))

    def whiten(self, values: Floats) -> Floats:  # noqa: D102
        return self._whitening.whiten((values * self._roots).take(self._order, 1)).take(
            self._back, 1
        )

    def transposed(self, values: Floats) -> Floats:  # noqa: D102
        return (
            self._whitening.transposed(values.take(self._order, 1)).take(self._back, 1)
            * self._roots
        )

    def unwhiten(self, values: Floats, *, transpose: bool = False) -> Floats:  # noqa: D102
        before, after = (self._roots, 1) if transpose else (1, self._roots)
        solved = self._whitening.unwhiten(
            (values / before).take(self._order, 1), transpose=transpose
        )
        return solved.take(self._back, 1) / after

    def entries(self) -> list[tuple[Ints, Floats]]:  # noqa: D102
        terms = [
            (self._order[rows[self._back]], by[self._back])
            for rows, by in self._whitening.entries()
        ]
        return [(rows, by * self._roots[rows]) for rows, by in terms]

    def precisions(self) -> Floats:  # noqa: D102
        return self._whitening.precisions().take(self._back) * self._roots**2


class Independent:
    """Uncorrelated residuals with the variances σ²/w. Other structures override what differs.

    Attributes
    ----------
    ratios, shares
        Each stratum's variance over σ², and its part of the mean of 1/w.
    df_per_row
        The degrees of freedom that a spare row gives the residual variance. Zero if that is known.
    at_bounds, notes
        What the summary says of parameters that have reached their bounds, and of the others.
    """

    correlated = False
    series_levels: pd.Index | None = None
    at_bounds: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __init__(self, solution: Solution) -> None:
        self.ratios: Floats = np.ones(1)
        self.shares: Floats = np.array([solution.problem.mean_inverse_weight])
        self.df_per_row = float(solution.criterion.scale is None)

    def description(self) -> list[str]:
        """The summary's lines on the correlation."""
        return []

    def series(self, rows: Rows) -> Ints:
        """A code for each of some fitted rows. Residuals with different codes are independent."""
        return positions_of(rows).series

    def variances(self, rows: Rows) -> Floats:
        """The residual variances of some fitted rows, over σ²."""
        return 1 / rows.precisions

    def between(self, first: Floats, second: Floats) -> Floats:
        """The correlation of two rows of one series at each pair of places."""
        return np.zeros(first.shape[1])

    def among(self, places: Floats) -> Floats:
        """That of two rows of one series at any two of some places, as a matrix."""
        count = places.shape[1]
        return self.between(places.repeat(count, axis=1), np.tile(places, count)).reshape(
            count, count
        )

    def correlations(self, rows: Rows, chosen: Ints) -> Floats:
        """The correlation matrix of the residuals of the fitted rows at these positions."""
        places, series, _ = positions_of(rows).take(chosen)
        matrix = 1.0 * (chosen[:, None] == chosen)
        first, second = np.nonzero((series[:, None] == series) & (matrix == 0))
        if len(first):
            matrix[first, second] = self.between(places[:, first], places[:, second])
        return matrix

    def root(self, rows: Rows) -> Root:
        """What whitens some fitted rows, and multiplies by their residuals' covariance."""
        return Root(rows)

    def neighbours(self, rows: Rows, new: Table, complete: Flags, variances: Floats) -> Neighbours:
        """Among the fitted rows, for complete new ones whose residuals have these variances."""
        raise ValueError(
            "forecast=True needs a model with an estimated correlation, such as "
            "correlation=mlm.AR1(time=, within=)."
        )


class StructuredCov(Independent):
    """A correlation within series, a variance for each stratum, or both."""

    def __init__(self, learnt: Residuals, solution: StructuredSolution) -> None:
        # Another study's rows may be off the fit's grid, so the solution's structure will not do.
        self.learnt, self.structure, self.psi = learnt, structure_of(learnt), solution.psi
        self.correlation, self.x = self.structure.correlation, self.psi[: self.structure.main.start]
        self.ratios, self.shares = self.structure.ratios(self.psi), solution.shares
        self.correlated, self.series_levels = bool(learnt.kind), learnt.series
        self.df_per_row = _CORRELATED_SHARE if len(self.x) else float(bool(learnt.names))
        ends = solution.at_bounds[: len(self.x)]
        self.notes = [_ZERO_RHO] * (
            learnt.parameters == ["rho"] and bool(ends[0] and not self.x[0])
        )
        self.at_bounds = found = []
        if (ends & (self.x != 0)).any():
            found.append(
                f"the correlation of the residuals tends to {STRUCTURES[learnt.kind].limit}"
            )
        levels = [] if learnt.strata is None else learnt.strata.tolist()
        for stratum in np.flatnonzero(self.structure.log_sds @ solution.at_bounds):
            end = "zero" if self.ratios[stratum] < self.ratios.max() else "infinity"
            found.append(f"the residual variance of {levels[stratum]!r} tends to {end}")

    def description(self) -> list[str]:  # noqa: D102
        values, nearest = self.correlation.reported(self.x[None])[0], float(np.tanh(self.psi[0]))
        return [
            STRUCTURES[self.learnt.kind].describe(self.learnt, values, nearest)
        ] * self.correlated

    def variances(self, rows: Rows) -> Floats:
        """Each row's is its stratum's, over its weight."""
        return self.ratios[positions_of(rows).strata] / rows.precisions

    def between(self, first: Floats, second: Floats) -> Floats:  # noqa: D102
        return self.correlation.between(self.x[None], first, second)[0]

    def root(self, rows: Rows, psi: Floats | None = None) -> Root:
        """At the estimate, or at another ψ."""
        series = series_of(self.structure, positions_of(rows))
        return SeriesRoot(rows, series, self.psi if psi is None else psi)

    def neighbours(self, rows: Rows, new: Table, complete: Flags, variances: Floats) -> Neighbours:  # noqa: D102
        if not len(self.x):
            return super().neighbours(rows, new, complete, variances)
        places, series = new_places(self.learnt, new)
        series = np.where(np.isnan(places).any(axis=0), -1, series)[complete]
        model = self.learnt, self.structure, self.x
        near = neighbours(*model, positions_of(rows), places[:, complete], series)
        sds = np.sqrt(variances / self.variances(rows)[near.positions])
        return near._replace(weights=near.weights * sds)
