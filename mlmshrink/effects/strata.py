"""The residual variance of new rows, where it differs between strata."""

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import column_codes
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples


def strata_of(fit: Fitted, table: Table) -> Ints | None:
    """Each row's stratum, or -1 for a missing one, if both the model and the table have any."""
    levels = fit.design.strata
    if levels is None or levels.name not in table.names:
        return None
    codes = column_codes(levels, table)
    if ((codes < 0) & ~table.column(levels.name).missing).any():
        raise ValueError(
            f"{levels.name!r} has levels that the fit has no residual variance for. "
            f"Use those that it saw: {examples(levels.tolist())}."
        )
    return codes


def stratum_ratios(fit: Fitted, strata: Ints | None) -> Floats:
    """Their variances over σ². A row without a stratum gets the mean of the fitted rows'."""
    ratios, shares = fit.residual_cov.ratios, fit.residual_cov.shares
    return np.append(ratios, ratios @ shares / shares.sum())[[-1] if strata is None else strata]
