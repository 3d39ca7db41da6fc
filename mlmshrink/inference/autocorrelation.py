"""The autocorrelation of residuals along their series."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints, scattered, series_order
from mlmshrink.confidence import normal_quantile
from mlmshrink.effects.errors import Combination, errors_at
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.residual_cov import positions_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.limits import require_count

# The expected correlation at a lag is the mean over at most this many pairs of rows.
_MOST_PAIRS = 3000


@single_threaded_blas()
def autocorrelation(
    fit: Fitted, residuals: Floats, lags: int, time: str | None, within: str | None, alpha: float
) -> pd.DataFrame:
    """A row for each lag, in visits, that some series has."""
    require_count("lags", lags)
    times, series = _series(fit, time, within)
    order = series_order(times, series)
    values = residuals[order] / np.sqrt((residuals**2).mean())
    series = series[order]
    rows, fitted = [], _WhitenedFits(fit)
    left = 1 - fitted.variance(order[scattered(len(order), _MOST_PAIRS)])
    for lag in range(1, lags + 1):
        if not (paired := series[lag:] == series[:-lag]).any():
            break
        some = np.flatnonzero(paired)[scattered(paired.sum(), _MOST_PAIRS)]
        a, b = order[some], order[some + lag]
        # The residuals' covariance is the errors' less that of the fitted values' errors.
        expected = (fitted.variance(a) + fitted.variance(b) - fitted.variance(a, b)) / 2 / left
        rows.append(((values[lag:] * values[:-lag])[paired].mean(), expected, paired.sum()))
    table = pd.DataFrame(
        rows, pd.RangeIndex(1, len(rows) + 1, name="lag"), ["acf", "expected", "pairs"]
    )
    return table.assign(bound=normal_quantile(alpha) / np.sqrt(table["pairs"].astype(float)))


class _WhitenedFits:
    """The fitted values of the rows, transformed as their residuals are normalised."""

    def __init__(self, fit: Fitted) -> None:
        self._fit, self._terms = fit, fit.residual_cov.root(fit.rows).entries()

    def variance(self, *sets: Ints) -> float:
        """The mean error variance, over σ², of their sum over some equally long sets of rows."""
        fit = self._fit
        parts = [
            (fit.rows.take(rows[s]), weights[s]) for s in sets for rows, weights in self._terms
        ]
        sums = Combination.of_rows(fit, parts, slice(0, len(sets[0])), fit.problem.layout.factors)
        return (
            errors_at(fit.problem, fit.solution.final, sums).variances.mean() / fit.solution.scale
        )


def _series(fit: Fitted, time: str | None, within: str | None) -> tuple[Floats, Ints]:
    design, rows = fit.design, fit.rows
    if time is None and within is None and fit.residual_cov.correlated:
        return positions_of(rows).places[0], positions_of(rows).series
    clocks = {
        variable.expression.name: rows.values[code]
        for code, variable in design.variables.items()
        if code in rows.values and code != design.response and variable.width == 1
    }
    if time not in list(clocks) or within not in list(rows.codes):
        raise ValueError(
            "Name the series by a predictor and a grouping factor of this fit: time= from "
            f"{list(clocks)} and within= from {list(rows.codes)}. For other columns, fit with "
            "correlation= and pass normalized=False."
        )
    return np.ravel(clocks[str(time)]), rows.codes[str(within)]
