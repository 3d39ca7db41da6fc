"""The residuals' estimated covariance, as a labelled table."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import series_order
from mlmshrink.fitting.residual_cov import positions_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.limits import MAX_VISITS


def residual_table(fit: Fitted, correlation: bool) -> pd.DataFrame:
    """Between the visits, with one table below the other for any labels that have their own.

    Without visits, or with too many, it is between the first rows of the longest series.
    """
    cov, cells = fit.residual_cov, fit.design.residuals.cells
    if not cov.correlated:
        raise ValueError(
            "This needs a model with correlation=. For the residuals' variances, see "
            "variance_components()."
        )
    if cells is None:
        places, series, _ = positions_of(fit.rows)
        order = series_order(places[0], series)
        chosen = order[series[order] == np.bincount(series).argmax()][:MAX_VISITS]
        sds = np.sqrt(fit.solution.scale * cov.variances(rows := fit.rows.take(chosen)))
        matrix = cov.correlations(fit.rows, chosen) * (1 if correlation else np.outer(sds, sds))
        return pd.DataFrame(matrix, rows.index, rows.index)

    index, places, strata = cells
    matrix, sds = cov.among(places), np.sqrt(fit.solution.scale * cov.ratios[strata])
    np.fill_diagonal(matrix, 1)
    matrix *= 1 if correlation else np.outer(sds, sds)
    if index.nlevels == 1:
        return pd.DataFrame(matrix, index.copy(), index.copy())
    outer, visits = pd.factorize(index.droplevel(-1))[0], index.codes[-1]
    first, second = np.nonzero(outer[:, None] == outer)
    table = np.full((len(index), len(index.levels[-1])), np.nan)
    table[first, visits[second]] = matrix[first, second]
    return pd.DataFrame(table, index.copy(), index.levels[-1].copy())


def matrices(table: pd.DataFrame) -> dict[object, pd.DataFrame]:
    """The square tables in one, by their labels. A lone one has the label ""."""
    if table.index.nlevels == 1 or table.columns.nlevels > 1:
        return {"": table}
    outer = list(range(table.index.nlevels - 1))
    parts = table.groupby(level=outer if len(outer) > 1 else 0, sort=False, observed=True)
    return {label: part.droplevel(outer).dropna(axis=1, how="all") for label, part in parts}
