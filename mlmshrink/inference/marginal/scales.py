"""A grid's means and slopes as functions of the coefficients, on each of their scales."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.effects.mean_scale import to_mean
from mlmshrink.effects.response_scale import in_the_limit
from mlmshrink.engine.families.links import Link
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.marginal.grid import Grid
from mlmshrink.inference.wald import spread_of

# How far a step along a slope moves the linear predictors, at most, as a share of their size.
_STEP = 1e-4


class Linearised(NamedTuple):
    """Some functions of the coefficients, as rows of the mean's [X offset].

    Attributes
    ----------
    values
        Those of functions that are not linear. ``rows`` then has their gradients as `spread_of`
        takes them, which are NaN where a value has no error.
    """

    rows: Floats
    values: Floats | None = None

    def estimates(self, fit: Fitted) -> Floats:
        """NaN for what cannot be estimated."""
        if self.values is not None:
            return self.values
        estimates = fit.solution.estimate(self.rows[:, fit.problem.kept]) + self.rows[:, -1]
        return np.where(fit.problem.estimable(self.rows[:, :-1]), estimates, np.nan)

    def errors(self, fit: Fitted, denominator: Denominator) -> tuple[Floats, Floats]:
        """F with the estimates' covariance FF', and their degrees of freedom."""
        if self.values is not None:
            return spread_of(self.rows, denominator)
        rows = self.rows[:, fit.problem.kept]
        return rows @ denominator.cov_root.T, denominator.df(rows)


def linear(grid: Grid) -> Linearised:
    """The means or slopes of the linear predictor."""
    return Linearised(grid.rows["mean"] if grid.slope is None else grid.slope_rows["mean"])


def on_mean_scale(grid: Grid) -> Linearised:
    """Those of the response. An ordinal one has all cells for each category in turn."""
    if grid.slope is None:
        return _means(grid, grid.rows)
    eta, along = (
        Linearised(rows["mean"]).estimates(grid.fit) for rows in (grid.rows, grid.slope_rows)
    )
    # Each predictor's change is at most the sum of its terms' changes.
    speeds = [np.abs(_terms(grid.fit, role, rows)).sum(1) for role, rows in grid.slope_rows.items()]
    speed = np.where(np.isfinite(eta + along), np.max(speeds, axis=0), np.nan)
    step = _STEP * np.maximum(np.abs(eta), 1) / np.where(speed == 0, 1, speed)
    moves = {role: np.nan_to_num(step)[:, None] * rows for role, rows in grid.slope_rows.items()}
    low, high = (
        _means(grid, {role: rows + sign * moves[role] for role, rows in grid.rows.items()})
        for sign in (-1, 1)
    )
    run = np.resize(2 * step, len(low.rows))
    rise = high.estimates(grid.fit) - low.estimates(grid.fit)
    return Linearised((high.rows - low.rows) / run[:, None], rise / run)


@np.errstate(divide="ignore", invalid="ignore")
def through_link(grid: Grid, link: Link) -> Linearised:
    """The link of the response's means. It is the linear predictor, unless they have more parts."""
    if grid.scale.is_plain:
        return linear(grid)
    means = _means(grid, grid.rows)
    linked = link.of_mean(means.estimates(grid.fit))
    return Linearised(means.rows / link.slope(linked)[:, None], linked)


def _terms(fit: Fitted, role: str, rows: Floats) -> Floats:
    """What each column of a formula's [X offset] adds to its predictor."""
    return np.c_[rows[:, fit.basis(role).kept] * fit.formula_beta(role), rows[:, -1]]


def _means(grid: Grid, rows: Mapping[str, Floats]) -> Linearised:
    fit, predictors = grid.fit, {}
    for role, own in rows.items():
        basis, near = fit.basis(role), _terms(fit, role, own).sum(axis=1)
        near = in_the_limit(fit, role, own[:, basis.kept], near, grid.which)
        predictors[role] = np.where(basis.estimable(own[:, :-1]), near, np.nan)
    eta = predictors[grid.which if grid.which in rows else "mean"]
    columns = {role: own[:, fit.basis(role).kept] for role, own in rows.items()}
    values, gradients = to_mean(fit, grid.which, predictors, columns)
    gradients[np.resize(~np.isfinite(eta), len(values))] = np.nan
    return Linearised(gradients, values)
