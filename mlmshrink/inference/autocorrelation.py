"""The autocorrelation of residuals along their series."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.confidence import normal_quantile
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.residuals import Serial
from mlmshrink.limits import require_count


def autocorrelation(
    fit: Fitted, residuals: Floats, lags: int, time: str | None, within: str | None, alpha: float
) -> pd.DataFrame:
    """A row for each lag, in visits, that some series has."""
    require_count("lags", lags)
    serial = _series(fit, time, within)
    order, _ = serial.sorted_gaps()
    values = residuals[order] / np.sqrt((residuals**2).mean())
    series = serial.series[order]
    rows = []
    for lag in range(1, lags + 1):
        if not (paired := series[lag:] == series[:-lag]).any():
            break
        rows.append(((values[lag:] * values[:-lag])[paired].mean(), paired.sum()))
    table = pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="lag"), ["acf", "pairs"])
    return table.assign(bound=normal_quantile(alpha) / np.sqrt(table["pairs"].astype(float)))


def _series(fit: Fitted, time: str | None, within: str | None) -> Serial:
    design, rows = fit.design, fit.rows
    correlated = design.residuals is not None and design.residuals.time is not None
    if time is None and within is None and correlated and rows.serial is not None:
        return rows.serial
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
    return Serial(np.ravel(clocks[str(time)]), rows.codes[str(within)], np.zeros(0, int))
