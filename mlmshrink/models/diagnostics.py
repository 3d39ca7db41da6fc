"""The results' methods that check a fit."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from mlmshrink.effects import predict, variance
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference import influence


class Diagnostics:
    """Residuals, leverage, influence and explained variance."""

    _fit: Fitted

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted values."""
        return predict.residuals(self._fit)

    @property
    def resid_pearson(self) -> pd.Series:
        """The residuals times the roots of their weights, as in lme4."""
        return predict.pearson_residuals(self._fit)

    @property
    def resid_scaled(self) -> pd.Series:
        """The Pearson residuals over σ."""
        return self.resid_pearson / self._fit.solution.scale**0.5

    def leverage(self) -> pd.Series:
        """How far each row's fitted value follows its own response, at the estimated variances."""
        return influence.leverage(self._fit)

    def influence(
        self, factor: str, levels: Sequence[Any] | None = None, *, n_jobs: int = 1
    ) -> pd.DataFrame:
        """What leaving out each group does to the fixed effects.

        The model is fitted again without each, variances included, from the cross-products.

        Parameters
        ----------
        factor : str
            A grouping factor.
        levels : list, optional
            Leave out only these, one at a time.
        n_jobs : int
            The number of joblib workers.

        Returns
        -------
        DataFrame
            A row for each level: its rows ``n``, Cook's distance ``cooks_d``, and as
            ``dfbetas(name)`` how many standard errors the level adds to each coefficient.
        """
        return influence.influence(self._fit, factor, levels, n_jobs)

    def r2(self) -> pd.Series:
        """The share of the variance that the model explains (Nakagawa and Schielzeth; Johnson).

        ``marginal`` is that of the fixed effects, and ``conditional`` adds the random ones.
        """
        return variance.r2(self._fit)
