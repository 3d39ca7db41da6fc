"""The results of a linear mixed model."""

from os import PathLike
from typing import IO, Any, cast

import numpy as np
import pandas as pd
from statsmodels.base import wrapper
from statsmodels.base.model import LikelihoodResultsWrapper

from mlmshrink.arrays import Floats
from mlmshrink.effects import blups, predict, shrinkage, variance
from mlmshrink.engine.solution import Solution
from mlmshrink.inference.wald import require_alpha
from mlmshrink.models import files, saved
from mlmshrink.models.base import PreparedModel
from mlmshrink.models.report import Summary
from mlmshrink.models.summary import summarise
from mlmshrink.models.terms import TermTests


class LinearMixedResults(TermTests):
    """A fitted linear mixed model.

    Attributes
    ----------
    params, bse, tvalues, pvalues : Series
        The fixed effects, with Satterthwaite's degrees of freedom behind the p-values.
    scale : float
        The residual variance, at a weight of one.
    nobs : int
        The number of rows that were fitted.
    converged : bool
        Whether the last Newton step predicted no further gain, also out of the boundary.
    singular : bool
        Whether a variance is exactly zero or a covariance matrix lacks full rank.
    aliased : list of str
        The fixed-effect columns that were dropped as combinations of earlier ones.
    """

    model: PreparedModel

    def __init__(self, model: PreparedModel, solution: Solution) -> None:
        self._fit = fit = model.prepared.with_solution(solution)
        normalized = solution.cov_root.T @ solution.cov_root / solution.scale
        super().__init__(model, solution.beta.copy(), normalized, solution.scale, use_t=True)
        self.method = "REML" if fit.reml else "ML"
        self.nobs = fit.problem.nobs
        self.df_model = len(self.params) - model.k_constant
        self.df_resid = self.nobs - len(self.params)
        self.converged = solution.optimum.converged
        self.singular = bool(solution.optimum.zero.any())
        self.aliased = fit.aliased

    @property
    def bse(self) -> Floats:
        """The standard errors of the fixed effects."""
        return np.sqrt((self._fit.solution.cov_root**2).sum(axis=0))

    @property
    def llf(self) -> float:
        """The log-likelihood, restricted under REML. ``-2 * llf`` is lmer's criterion."""
        return -self._fit.solution.value / 2

    @property
    def aic(self) -> float:
        """Akaike's criterion. REML fits compare only if their fixed effects are the same."""
        return -2 * self.llf + 2 * self._fit.n_parameters

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the number of rows as the sample size."""
        return float(-2 * self.llf + np.log(self.nobs) * self._fit.n_parameters)

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted mean of each row that was used, random effects included."""
        return self.predict()

    @property
    def resid(self) -> pd.Series:
        """The response less `fittedvalues`."""
        return predict.residuals(self._fit)

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, the covariance matrix of its random effects, in the data's units."""
        return variance.cov_re(self._fit)

    def variance_components(self) -> pd.DataFrame:
        """The variances and covariances of the random effects, and the residual variance.

        Returns
        -------
        DataFrame
            A row for each parameter, named like ``sd(Days|Subject)``, with the columns
            ``group, term, term2, variance, sd, corr``. A correlation's ``variance`` is the
            covariance of ``term`` and ``term2``.
        """
        return variance.variance_components(self._fit)

    def icc(self, *, at: Any = None) -> pd.DataFrame:
        """Intraclass correlations, with a row for each grouping factor.

        Parameters
        ----------
        at : dict or table, optional
            Values of the random slopes' variables, such as ``{"Days": 0}``. By default each
            variance is its mean over the fitted rows.

        Returns
        -------
        DataFrame
            ``variance`` is what the factor adds to a row, and ``share`` its part of the total.
            ``icc`` is the correlation of two rows in one group, so it includes the share of every
            factor that this one is nested in. With weights, the residual variance is its mean
            over the rows.
        """
        return variance.icc(self._fit, at)

    def marginal_cov(self, rows: Any) -> pd.DataFrame:
        """The model's covariance matrix of some observations.

        Parameters
        ----------
        rows : positions, slice or mask
            Among the rows that were fitted, as in ``fit.fittedvalues.iloc[rows]``.
        """
        return variance.marginal_cov(self._fit, rows)

    def ranef(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, the predicted random effects (BLUPs), with a row for each level."""
        return blups.ranef(self._fit)

    def coef(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, each level's coefficients: the fixed effects plus its BLUPs."""
        return blups.coef(self._fit)

    def ranef_cov(self) -> dict[str, Floats]:
        """By grouping factor, lme4's ``condVar``: levels × k × k, in the order of `ranef`.

        These covariances are conditional on the estimated fixed effects and variances.
        """
        return blups.ranef_cov(self._fit)

    def shrinkage(self, factor: str, term: str = "Intercept", alpha: float = 0.05) -> pd.DataFrame:
        """How far each level's coefficient was pulled towards the pooled one.

        Parameters
        ----------
        factor : str
            A grouping factor.
        term : str
            One of its random effects.
        alpha : float
            The intervals have the level ``1 - alpha``.

        Returns
        -------
        DataFrame
            A row for each level: its rows ``n``; its own estimate ``unpooled``, or NaN if its
            rows cannot give one; the fixed coefficient ``pooled``; the compromise ``shrunk``;
            the weight of its own estimate in that, ``reliability``; and ``se, lower, upper``,
            which include the uncertainty of the fixed effects but not of the variances.
        """
        require_alpha(alpha)
        return shrinkage.shrinkage(self._fit, factor, term, alpha)

    def predict(self, new: Any = None, random: predict.Random = True) -> pd.Series:
        """The predicted mean response.

        Parameters
        ----------
        new : table, optional
            By default, the rows that were fitted. A row that lacks a predictor gives NaN.
        random : bool or list of str
            The grouping factors whose random effects are included: all, none, or some. A level
            that the fit has not seen, or a missing one, gets the population value.
        """
        return predict.predict(self._fit, new, random)

    def summary(self) -> Summary:
        """The fit in lmer's layout, with ``as_text()``, ``as_html()`` and ``as_latex()``."""
        return summarise(self._fit, self.coef_table(), {"AIC": self.aic, "BIC": self.bic})

    def remove_data(self) -> None:
        """Forget the rows. Only their sums by level and by pair of levels remain."""
        self.model = self.model.of(self.model.prepared.with_options(kept_rows=None))
        self._fit = self.model.prepared.with_solution(self._fit.solution)

    def save(self, fname: str | PathLike[str] | IO[bytes], remove_data: bool = False) -> None:
        """Write the fit for `mlmshrink.load`. If that fails, an existing file stays as it was.

        Parameters
        ----------
        fname : path or binary file
        remove_data : bool
            Leave the rows out of the file. The fit in memory keeps them.
        """
        fit = self._fit.with_options(kept_rows=None) if remove_data else self._fit
        files.write(saved.Pickled(fit), fname)

    def __reduce__(self) -> tuple[Any, ...]:
        return saved.Pickled(self._fit).__reduce__()


class LinearMixedResultsWrapper(LikelihoodResultsWrapper):  # type: ignore[misc]
    """Puts the coefficients' names on what `LinearMixedResults` returns, as in statsmodels."""

    _wrap_attrs = {  # noqa: RUF012
        **dict.fromkeys(("params", "bse", "tvalues", "pvalues"), "columns"),
        "normalized_cov_params": "cov",
    }
    save = LinearMixedResults.save

    @classmethod
    def of(cls, model: PreparedModel, solution: Solution) -> LinearMixedResults:
        """The results as users get them."""
        return cast(LinearMixedResults, cls(LinearMixedResults(model, solution)))

    __reduce__ = LinearMixedResults.__reduce__

    def __repr__(self) -> str:
        return f"<Linear mixed model {self.model.formula!r}, fitted by {self.method}>"


wrapper.populate_wrapper(LinearMixedResultsWrapper, LinearMixedResults)
