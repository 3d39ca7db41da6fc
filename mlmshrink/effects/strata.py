"""The residual variance of new rows, where it differs between strata."""

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import known_codes
from mlmshrink.formula.table import Table


def strata_of(fit: Fitted, table: Table) -> Ints | None:
    """Each row's stratum, or -1 for a missing one, if both the model and the table have any."""
    levels = fit.design.residuals.strata
    if levels is None or not all(name in table.names for name in levels.names):
        return None
    return known_codes(levels, table, "residual variance")


def stratum_ratios(fit: Fitted, strata: Ints | None) -> Floats:
    """Their variances over σ². A row without a stratum gets the mean of the fitted rows'."""
    ratios, shares = fit.residual_cov.ratios, fit.residual_cov.shares
    return np.append(ratios, ratios @ shares / shares.sum())[[-1] if strata is None else strata]
