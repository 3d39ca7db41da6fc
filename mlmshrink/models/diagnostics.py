"""The results' methods that check a linear fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects import choice, parameters, predict, standardised, variance
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference import influence
from mlmshrink.plots.covariance import plot_covariance


class Diagnostics:
    """Residuals, leverage, influence and the implied covariance."""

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

    def marginal_cov(self, rows: Any) -> pd.DataFrame:
        """The model's covariance matrix of some observations.

        Parameters
        ----------
        rows : positions, slice or mask
            Among the rows that were fitted, as in ``fit.fittedvalues.iloc[rows]``.
        """
        return variance.marginal_cov(self._fit, rows)

    def plot_covariance(
        self, rows: Any = None, *, correlation: bool = False, ax: Any = None, fig: Any = None
    ) -> Any:
        """Draw `marginal_cov` as a heat map: nesting makes blocks, and crossing makes stripes.

        Parameters
        ----------
        rows : positions, slice or mask, optional
            Among the rows that were fitted, and drawn in this order. By default all of up to 200,
            or else some rows of the largest groups, sorted by group.
        correlation : bool
            Draw correlations instead.
        ax : Axes, optional
        fig : Figure or SubFigure, optional
            Where to draw. By default pyplot makes a figure.

        Returns
        -------
        Figure
        """
        fit = self._fit
        positions = choice.telling_rows(fit) if rows is None else rows
        matrix = self.marginal_cov(positions).to_numpy()
        if not len(matrix):
            raise ValueError("rows selects nothing. Give some positions, or leave it out.")
        groups = [fit.design.groups[f] for f in choice.coarse_to_fine(fit)]
        codes = np.atleast_1d(fit.rows.codes[groups[0].name][positions])
        outer = groups[0].levels[codes].to_flat_index().rename(groups[0].name)
        part = f"{len(matrix):,} of " * (len(matrix) != len(fit.rows))
        shown = f"{part}{len(fit.rows):,} rows"
        if rows is None:
            shown += ", by " + ", then ".join(group.name for group in groups)
        kind = "Correlation" if correlation else "Covariance"
        matrix = parameters.correlation(matrix) if correlation else matrix
        labels = shown, f"{kind} of {fit.design.response_name}"
        return plot_covariance(matrix, outer, labels, ax, fig)

    def _plotted_residuals(self) -> tuple[Floats, Floats, tuple[str, str]]:
        """The fitted values, the residuals with a variance of one, and the names of the two."""
        fit = self._fit
        scaled = predict.pearson_residuals(fit).to_numpy() / fit.solution.scale**0.5
        residuals = standardised.standardise(scaled, 1, influence.leverage(fit).to_numpy())
        labels = f"Fitted {fit.design.response_name}", "Standardised residual"
        return predict.predict(fit, None, True).to_numpy(), residuals, labels
