"""Comparing fits."""

from typing import Any

import pandas as pd

from mlmshrink.inference.compare import compare_fits
from mlmshrink.models.results import LinearMixedResults


def compare(
    *fits: LinearMixedResults, bootstrap: int | None = None, seed: Any = None, n_jobs: int = 1
) -> pd.DataFrame:
    """Compare fits of one response by likelihood-ratio tests.

    Fits by REML stay so if their fixed effects are the same. Otherwise all are refitted by
    maximum likelihood, with a warning, and the table's corner says which was used.

    Parameters
    ----------
    *fits
        Two or more results of `lmer`, in any order.
    bootstrap : int, optional
        Take the p-values from this many responses simulated from the smaller model.
    seed, n_jobs
        As in ``fit.bootstrap``.

    Returns
    -------
    DataFrame
        A row for each fit, from the smallest: ``npar, aic, bic, llf``, and ``chi2, df, p`` for
        the test against the row before. ``test`` says how p was found: "chi2"; "mixture" where
        one variance is tested; "conservative" where several are; "bootstrap"; or "not nested",
        which has no p-value.

    Raises
    ------
    ValueError
        If the fits differ in their rows or their response.
    """
    if len(fits) < 2 or not all(hasattr(fit, "_fit") for fit in fits):
        raise ValueError("compare takes two or more results of lmer: compare(fit0, fit1).")
    return compare_fits([fit._fit for fit in fits], bootstrap, seed, n_jobs)
