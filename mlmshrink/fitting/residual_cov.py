"""The residuals' covariance over σ², as a fit has estimated it. Independence is one structure."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.serial.solution import SerialSolution
from mlmshrink.engine.serial.structure import Structure, correlations
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.residuals import Serial

# A serial correlation competes with the groups' variance, and leaves about this share of the rows.
_CORRELATED_SHARE = 0.05
_ZERO_RHO = "rho is zero. It can be negative only if all gaps are multiples of the smallest."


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

    def series(self, rows: Rows) -> Serial:
        """Some fitted rows' times, series and strata. An uncorrelated row is a series by itself."""
        count = len(rows)
        return rows.serial or Serial(np.zeros(count), np.arange(count), np.zeros(count, int))

    def variances(self, rows: Rows) -> Floats:
        """The residual variances of some fitted rows, over σ²."""
        return 1 / rows.precisions

    def correlations(self, rows: Rows, positions: Ints) -> Floats:
        """The correlation matrix of the residuals of the fitted rows at these positions."""
        return 1.0 * (positions[:, None] == positions)

    def whitening(self, rows: Rows) -> list[tuple[Ints, Floats]]:
        """The terms of each whitened row: the positions of the rows in it, and their weights."""
        return [(np.arange(len(rows)), np.sqrt(rows.precisions))]

    def whitened(self, rows: Rows, values: Floats) -> Floats:
        """Columns × rows of some fitted rows, transformed so that their errors are alike."""
        return np.sum([values[..., at] * weights for at, weights in self.whitening(rows)], axis=0)


class SerialCov(Independent):
    """AR(1) within series, a variance for each stratum, or both."""

    def __init__(self, design: Design, solution: SerialSolution) -> None:
        assert design.residuals is not None
        self._design, self.learnt = design, design.residuals
        self.psi, self.ratios, self.shares = solution.psi, solution.ratios, solution.shares
        self.correlated, self.series_levels = self.learnt.time is not None, self.learnt.series
        self.df_per_row = _CORRELATED_SHARE if self.correlated else 1.0
        self.notes = [_ZERO_RHO] * (self.correlated and not self.psi[0])
        self.at_bounds = found = []
        if self.correlated and not solution.free[0] and self.psi[0]:
            found.append("the correlation of the residuals tends to ±1")
        if (strata := self.learnt.strata) is not None:
            held = np.arange(len(strata)) < (solution.criterion.scale is not None)
            for level in np.flatnonzero(~solution.free[1:] & ~held):
                end = "zero" if self.ratios[level] < self.ratios.max() else "infinity"
                found.append(f"the residual variance of {strata.tolist()[level]!r} tends to {end}")

    def description(self) -> list[str]:
        """The estimate of rho, with its unit of time."""
        return [self.learnt.correlation_text(self.psi[0])] if self.correlated else []

    def variances(self, rows: Rows) -> Floats:
        """Each row's is its stratum's, over its weight."""
        return self.ratios[self.series(rows).strata] / rows.precisions

    def correlations(self, rows: Rows, positions: Ints) -> Floats:
        """They fall with the time between two rows of a series."""
        times, series, _ = (values[positions] for values in self.series(rows))
        gaps = np.where(series[:, None] == series, np.abs(times[:, None] - times), np.inf)
        return correlations(self.psi[0], self.learnt.steps(gaps))[0]

    def whitening(self, rows: Rows) -> list[tuple[Ints, Floats]]:
        """A whitened row is made of the row itself and the one before it in its series."""
        structure = structure_of(self._design, rows)
        order, band, places = structure.order, structure.band(self.psi), np.empty(len(rows), int)
        places[order] = np.arange(len(rows))
        return [(order[places - lag], weights[places]) for lag, weights in enumerate(band)]


def structure_of(design: Design, rows: Rows) -> Structure:
    """The engine's form of the series and strata of the fitted rows, or of some of them."""
    learnt = design.residuals
    assert learnt is not None
    assert rows.serial is not None
    order, gaps = rows.serial.sorted_gaps()
    count = 1 if learnt.strata is None else len(learnt.strata)
    roots = np.sqrt(rows.precisions[order])
    return Structure(
        order, learnt.steps(gaps), learnt.regular, rows.serial.strata[order], count, roots
    )
