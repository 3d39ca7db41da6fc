"""The attributes of a fit. Each is read from its state anew, so none can disagree with it."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodModelResults

from mlmshrink.arrays import Floats
from mlmshrink.effects import variance
from mlmshrink.engine.solver import NumericalError
from mlmshrink.fitting.state import Fitted
from mlmshrink.models.base import PreparedModel
from mlmshrink.readonly import ReadOnly


class Estimates(ReadOnly, LikelihoodModelResults):  # type: ignore[misc]
    """statsmodels' attributes, labelled without its wrapper, which is of another class."""

    _remedy = (
        "A fit is read-only: work on a copy of the value, or get another fit with refit(y). To "
        "simulate under other values, use simulate(params=). For other tests, t_test and wald_test "
        "take cov_p=, use_t= and use_f=."
    )
    _reserved = frozenset({
        "cov_params_default", "fe_params", "bse_fe", "vcomp", "random_effects",
        "sigma", "theta", "rho", "reml",
    })  # fmt: skip
    _labelled = True

    def __init__(self, model: PreparedModel, fit: Fitted) -> None:
        self._model, self._fit = model, fit

    @property
    def _results(self) -> Self:
        """The fit with arrays for tables, which statsmodels' MICE takes out of a wrapper."""
        bare = type(self)(self._model, self._fit)
        bare._labelled = False
        return bare

    @cached_property
    def _coefficient_names(self) -> pd.Index:
        return pd.Index(self._fit.coefficient_names, dtype=str)

    def _by_coefficient(self, values: Floats, *, square: bool = False) -> Any:
        """A copy of the values, with the fixed effects' names."""
        if not self._labelled:
            return values.copy()
        names = self._coefficient_names
        if values.ndim == 1:
            return pd.Series(values.copy(), names.view(), copy=False)
        return pd.DataFrame(values, names.view(), names.view() if square else None, copy=True)

    @property
    def model(self) -> PreparedModel:
        """The `LinearMixedModel` or `GeneralizedMixedModel` that was fitted."""
        return self._model

    @property
    def params(self) -> pd.Series:
        """The fixed effects."""
        return self._by_coefficient(self._fit.params)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of the fixed effects."""
        errors = np.sqrt((self._fit.cov_root**2).sum(axis=0))
        return self._by_coefficient(np.where(np.isfinite(self._fit.params), errors, np.nan))

    @property
    def tvalues(self) -> pd.Series:
        """The fixed effects over their standard errors."""
        return self.params / self.bse

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """The covariance matrix of the fixed effects, over `scale`."""
        return self.cov_params(scale=1.0)

    def cov_params(
        self,
        r_matrix: Any = None,
        column: Any = None,
        scale: float | None = None,
        cov_p: Any = None,
        other: Any = None,
    ) -> Any:
        """The covariance matrix of the fixed effects. The arguments are those of statsmodels."""
        if cov_p is None:
            root = self._fit.cov_root
            cov_p = root.T @ root * (1 if scale is None else scale / self.scale)
        matrix = super().cov_params(r_matrix, column, cov_p=np.asarray(cov_p), other=other)
        whole = r_matrix is None and column is None
        return self._by_coefficient(matrix, square=True) if whole else matrix

    @property
    def scale(self) -> float:
        """The residual variance, at a weight of one. It is 1 on a latent scale."""
        return self._fit.solution.scale

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, the covariance matrix of its random effects, in the data's units."""
        return variance.cov_re(self._fit)

    @property
    def residual_params(self) -> pd.Series:
        """A family's shapes, such as ``theta``, or the parameters of a residual structure."""
        return pd.Series(self._fit.solution.residual_params, dtype=float)

    @property
    def llf(self) -> float:
        """The log-likelihood, restricted under REML. ``-2 * llf`` is lmer's criterion."""
        return -self._fit.solution.value / 2

    @property
    def aic(self) -> float:
        """Akaike's criterion. REML fits compare only if their fixed effects are the same."""
        return self._fit.aic

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the number of rows as the sample size."""
        return self._fit.bic

    @property
    def method(self) -> str:
        """The criterion of the fit: "REML" or "ML"."""
        return "REML" if self._fit.reml else "ML"

    @property
    def nobs(self) -> int:
        """The number of rows that were fitted."""
        return self._fit.problem.nobs

    @property
    def k_constant(self) -> int:
        """1 if the fixed effects have an intercept, and otherwise 0."""
        return self._model.k_constant

    @property
    def df_model(self) -> int:
        """The number of fixed effects without the intercept."""
        return len(self._fit.names) - self.k_constant

    @property
    def df_resid(self) -> int:
        """`nobs` less the number of fixed effects. The tests do not use it."""
        return self.nobs - len(self._fit.names)

    @property
    def use_t(self) -> bool:
        """True, since the tests are t and F tests unless their own arguments say otherwise."""
        return True

    @property
    def converged(self) -> bool:
        """Whether the last Newton step predicted no further gain, also out of the boundary.

        With the iterative solver, its `numerical_error` must be within the tolerances too.
        """
        return self._fit.solution.optimum.converged

    @property
    def solver(self) -> str:
        """The solver that was used: ``"direct"`` or ``"iterative"``."""
        return self._fit.solution.criterion.plan.name

    @property
    def numerical_error(self) -> pd.Series:
        """How far the iterative solver may be from the direct one, whose own error counts as zero.

        ``estimates`` is in standard errors, ``errors`` is a share of those standard errors, and
        ``criterion`` is in minus twice the log-likelihood.
        """
        return pd.Series(self._fit.solution.numerical_error or 0.0, list(NumericalError._fields))

    @property
    def singular(self) -> bool:
        """Whether a variance is zero, a covariance matrix lacks full rank, or rho runs to ±1."""
        return self._fit.solution.singular or bool(self._fit.residual_cov.at_bounds)

    @property
    def aliased(self) -> list[str]:
        """The fixed-effect columns that were dropped as combinations of earlier ones."""
        return self._fit.aliased
