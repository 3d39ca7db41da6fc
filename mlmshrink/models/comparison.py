"""Comparing fits."""

from typing import Any

import pandas as pd

from mlmshrink.fitting.outside import MODELS, fit_again, kind_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.compare import compare_fits
from mlmshrink.keywords import explained


@explained
def compare(
    *fits: Any, bootstrap: int | None = None, seed: Any = None, n_jobs: int = 1
) -> pd.DataFrame:
    """Compare fits of one response by likelihood-ratio tests.

    Fits by REML stay so if their fixed effects are the same. Otherwise all are refitted by
    maximum likelihood, with a warning, and the table's corner says which was used. Generalized
    fits are refitted with the most nodes that one of them used and all of them can take.

    Families compare by AIC if they give probabilities, or densities, to the same rows. They are
    tested where one is a limit of the other, as the Poisson is of a zero-inflated one.

    Parameters
    ----------
    *fits
        Two or more results of `lmer` or of `glmer`, in any order. To test a model's only random
        effect, give the result of statsmodels' OLS, WLS, GLM, OrderedModel, BetaModel,
        ZeroInflatedPoisson or ZeroInflatedNegativeBinomialP as one of them.
    bootstrap : int, optional
        Take the p-values from this many responses simulated from the smaller model.
    seed, n_jobs
        As in ``fit.bootstrap``.

    Returns
    -------
    DataFrame
        A row for each fit, from the smallest: ``npar, aic, bic, llf``, and ``chi2, df, p`` for
        the test against the row before. ``test`` says how p was found: "chi2"; "mixture" where
        one variance is tested; "conservative" where several are; "approximate" where extra zeros
        with predictors are; "bootstrap"; or "not nested", which has no p-value.

    Raises
    ------
    ValueError
        If the fits differ in their rows or their response.
    """
    mixed = [fit._fit for fit in fits if hasattr(fit, "_fit")]
    if len(fits) < 2 or not mixed:
        raise ValueError("compare takes two or more results of lmer or glmer: compare(fit0, fit1).")
    for fit in mixed:
        fit.require_nonrobust("A likelihood-ratio test")
    reml = all(fit.reml for fit in mixed)
    states = [
        fit._fit if hasattr(fit, "_fit") else _without_random_effects(fit, mixed[0], reml)
        for fit in fits
    ]
    return compare_fits(states, bootstrap, seed, n_jobs)


def _without_random_effects(fit: Any, like: Fitted, reml: bool) -> Fitted:
    if kind_of(model := getattr(fit, "model", None)) is None:
        raise ValueError(
            f"compare takes results of lmer, glmer, OLS, {', '.join(MODELS[:-1])} or {MODELS[-1]}, "
            f"not a {type(fit).__name__}."
        )
    return fit_again(model, like, reml=reml)
