"""The results' methods that check a linear fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects import choice, parameters, predict, standardised, variance
from mlmshrink.effects.residual_table import matrices, residual_table
from mlmshrink.engine.rows.members import touches
from mlmshrink.fitting.linear import LinearFit
from mlmshrink.inference import influence
from mlmshrink.inference.autocorrelation import autocorrelation
from mlmshrink.models.rowwise import detached, of_fitted_rows
from mlmshrink.plots.autocorrelation import plot_autocorrelation
from mlmshrink.plots.covariance import plot_covariance
from mlmshrink.plots.residual_cov import plot_residual_cov


class Diagnostics:
    """Residuals, leverage, influence and the implied covariance."""

    _fit: LinearFit

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted values."""
        return of_fitted_rows(self._fit, predict.residuals)

    @property
    def resid_pearson(self) -> pd.Series:
        """The residuals over their sds in units of σ, which weights and ``variance_by`` set."""
        return of_fitted_rows(self._fit, predict.pearson_residuals)

    @property
    def resid_scaled(self) -> pd.Series:
        """The Pearson residuals over σ."""
        return self.resid_pearson / self._fit.solution.scale**0.5

    @property
    def resid_normalized(self) -> pd.Series:
        """The scaled residuals with their correlation taken out."""
        return of_fitted_rows(self._fit, predict.normalized_residuals)

    def autocorrelation(
        self, lags: int = 10, *, normalized: bool = True, time: str | None = None,
        within: str | None = None, alpha: float = 0.05,
    ) -> pd.DataFrame:  # fmt: skip
        """The autocorrelation of the residuals within their series.

        Parameters
        ----------
        lags : int
            The longest lag. Lags count visits, not time.
        normalized : bool
            Use `resid_normalized`, which a correct structure leaves uncorrelated, or else
            `resid_scaled`.
        time, within : str, optional
            For a fit without ``correlation=``: one of its predictors and a grouping factor.
        alpha : float

        Returns
        -------
        DataFrame
            By lag: ``acf``; its ``expected`` value if the errors are independent, which fitted
            effects pull below zero; the number of ``pairs``; and the ``bound`` by which the two
            then differ with the probability ``alpha``.
        """
        kind = predict.normalized_residuals if normalized else predict.pearson_residuals
        return autocorrelation(self._fit, kind(self._fit).to_numpy(), lags, time, within, alpha)

    def plot_autocorrelation(
        self, lags: int = 10, *, normalized: bool = True, time: str | None = None,
        within: str | None = None, alpha: float = 0.05, ax: Any = None, fig: Any = None,
    ) -> Any:  # fmt: skip
        """Draw `autocorrelation` in ``ax``, ``fig`` or a new figure, and return the figure."""
        table = self.autocorrelation(
            lags, normalized=normalized, time=time, within=within, alpha=alpha
        )
        kind = "Normalised residuals" if normalized else "Scaled residuals"
        return plot_autocorrelation(
            table, kind, f"{100 * (1 - alpha):g}% band if independent", ax, fig
        )

    def leverage(self) -> pd.Series:
        """How far each row's fitted value follows its own response, at the estimated variances."""
        return detached(influence.leverage(self._fit))

    def influence(
        self, factor: str, levels: Sequence[Any] | None = None, *, n_jobs: int = 1
    ) -> pd.DataFrame:
        """What leaving out each group does to the fixed effects.

        The model is fitted again without each, variances and correlations included.

        Parameters
        ----------
        factor : str
            A grouping factor, or the ``within`` of ``correlation=``.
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
        return detached(influence.influence(self._fit, factor, levels, n_jobs))

    def residual_cov(self, *, correlation: bool = False) -> pd.DataFrame:
        """The covariance of one series' residuals, as ``correlation=`` has estimated it.

        Parameters
        ----------
        correlation : bool
            Give correlations instead.

        Returns
        -------
        DataFrame
            Visits × visits, for rows with a weight of one. Where ``by=`` or ``variance_by=`` makes
            several such tables, they are stacked under its levels. Without visits, or with over
            50, it is for the first 50 rows of the longest series.
        """
        return residual_table(self._fit, correlation)

    def plot_residual_cov(
        self, *, correlation: bool = False, ax: Any = None, fig: Any = None
    ) -> Any:
        """Draw `residual_cov` as heat maps in ``ax``, ``fig`` or a new figure, and return that."""
        label = f"Residual {'correlation' if correlation else 'covariance'}"
        return plot_residual_cov(
            matrices(self.residual_cov(correlation=correlation)), label, ax, fig
        )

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
        if groups:
            levels, name = groups[0].levels, groups[0].name
            codes = touches(fit.rows.codes[name])[0][0]
        elif (levels := fit.residual_cov.series_levels) is not None:
            codes, name = fit.residual_cov.series(fit.rows), ":".join(levels.names)
        else:
            codes, levels, name = np.zeros(len(fit.rows), int), pd.Index([""]), ""
        outer = levels[np.atleast_1d(codes[positions])].to_flat_index().rename(name)
        part = f"{len(matrix):,} of " * (len(matrix) != len(fit.rows))
        shown = f"{part}{len(fit.rows):,} rows"
        if rows is None and groups:
            shown += ", by " + ", then ".join(group.name for group in groups)
        kind = "Correlation" if correlation else "Covariance"
        matrix = parameters.correlation(matrix) if correlation else matrix
        labels = shown, f"{kind} of {fit.design.response_name}"
        return plot_covariance(matrix, outer, labels, ax, fig)

    def _plotted_residuals(self) -> tuple[Floats, Floats, tuple[str, str]]:
        """The fitted values, the residuals with a variance of one, and the names of the two."""
        fit = self._fit
        fitted = predict.predict(fit, None, True).to_numpy()
        name = f"Fitted {fit.design.response_name}"
        residuals = predict.normalized_residuals(fit).to_numpy()
        if fit.design.residuals.labels:
            return fitted, residuals, (name, "Normalised residual")
        residuals = standardised.standardise(residuals, 1, influence.leverage(fit).to_numpy())
        return fitted, residuals, (name, "Standardised residual")
