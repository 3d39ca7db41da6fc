"""The results' methods that draw a fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects import choice, lines, standardised, variance
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula import spelling
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.marginal.curves import effects_of
from mlmshrink.inference.marginal.grid import Names
from mlmshrink.models.forest import plot_coefficients
from mlmshrink.plots.diagnostics import plot_diagnostics
from mlmshrink.plots.effects import plot_effects
from mlmshrink.plots.lines import plot_lines
from mlmshrink.plots.ranef import plot_ranef
from mlmshrink.plots.shrinkage import plot_shrinkage


class Pictures:
    """Figures of a fit. They need the ``plot`` extra."""

    _fit: Fitted
    _lines_of: lines.LinesOf = staticmethod(lines.straight_lines)
    shrinkage: Callable[..., pd.DataFrame]
    _plotted_residuals: Callable[[], tuple[Floats, Floats, tuple[str, str]]]
    _denominator: Callable[[str | None], Denominator]

    def plot_effects(
        self,
        x: str | None = None,
        by: Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        which: str | None = None,
        data: bool = True,
        ddf: str | None = None,
        alpha: float = 0.05,
        ax: Any = None,
        fig: Any = None,
    ) -> Any:
        """Draw `marginal_means` along a predictor, with confidence intervals, over the data.

        Parameters
        ----------
        x : str, optional
            A column of the fixed part, by default the first. A number gives curves, and a factor
            gives a point for each level.
        by : str or list of str, optional
            The first gets the colours, and the others the panels. A covariate is taken at its mean
            and one sd to each side.
        at : dict, optional
            Other values for any of the columns. For a numeric x, the ends of its range.
        which : {"mean", "linear"}, optional
            By default the response's scale, or that of a left side which cannot be taken back.
            A generalized model takes the others of its ``predict`` too.
        data : bool
            Draw the fitted rows too, if the fit has them. Zeros and ones become proportions.
        weights, ddf, alpha
            As in `marginal_means`.
        ax : Axes or list of Axes, optional
            One for each panel.
        fig : Figure or SubFigure, optional
            It gets all the panels. By default pyplot makes one.

        Returns
        -------
        Figure
        """
        tests = self._denominator(ddf)
        effects = effects_of(self._fit, x, by, at, weights, which, data, tests, alpha)
        return plot_effects(effects, ax, fig)

    def plot_coefficients(
        self,
        *,
        ratios: bool = False,
        intercept: bool = False,
        labels: Mapping[str, str] | None = None,
        ddf: str | None = None,
        alpha: float = 0.05,
        ax: Any = None,
        fig: Any = None,
    ) -> Any:
        """Draw a forest plot of `coef_table`, as `mlmshrink.plot_coefficients` does for several."""
        options: dict[str, Any] = {"labels": labels, "ddf": ddf, "alpha": alpha, "ax": ax}
        return plot_coefficients(self, ratios=ratios, intercept=intercept, fig=fig, **options)

    def _by_label(self, by_term: Mapping[str, Any]) -> dict[str, Any]:
        labels = spelling.labels(self._fit.design, by_term)
        return {labels[term]: value for term, value in by_term.items()}

    def plot_shrinkage(
        self,
        factor: str | None = None,
        term: str | Sequence[str] | None = None,
        *,
        x: str | None = None,
        ax: Any = None,
        fig: Any = None,
    ) -> Any:
        """Draw an arrow from each group's own estimate to its shrunk one, as in `shrinkage`.

        Parameters
        ----------
        factor : str, optional
            A grouping factor. By default each gets a panel, or each that ``x`` is constant within.
        term : str or pair of str, optional
            One random effect, or two to draw in their plane. By default, the factor's first two,
            or its only one.
        x : str, optional
            A group-level predictor to draw one effect against. By default that which ``pooled``
            depends on; ``pooled`` itself if there are several; and group size if there is none.
        ax : Axes or list of Axes, optional
            They get the first panels, one each.
        fig : Figure or SubFigure, optional
            It gets all the panels. By default pyplot makes one.

        Returns
        -------
        Figure
        """
        chosen = choice.constant_within(self._fit, choice.terms(self._fit, factor, term), x)
        if term is not None and max(map(len, chosen.values())) > 2:
            raise ValueError(f"term={term!r} has too many to draw. Name one term, or a pair.")
        if x is not None and term is not None and max(map(len, chosen.values())) > 1:
            raise ValueError("x= is the axis for one term. Name one, or leave x out for the plane.")
        tables = {
            name: {column: self.shrinkage(name, column) for column in columns[: 1 if x else 2]}
            for name, columns in chosen.items()
        }
        # At a limit, such as no extra zeros, a factor has nothing to draw.
        tables = {
            name: by_term
            for name, by_term in tables.items()
            if all(np.isfinite(table["shrunk"]).any() for table in by_term.values())
        }
        if not tables:
            raise ValueError("These coefficients are infinite in every level. Use plot_ranef().")
        predictors = {
            name: choice.level_predictor(self._fit, name, next(iter(by_term)), x)
            for name, by_term in tables.items()
            if len(by_term) == 1
        }
        covariances = {}
        for name, covariance in variance.cov_re(self._fit).items():
            labels = spelling.labels(self._fit.design, covariance.index)
            covariances[name] = covariance.rename(index=labels, columns=labels)
            if name in tables:
                tables[name] = {labels[term]: table for term, table in tables[name].items()}
        response = self._fit.design.response_name
        return plot_shrinkage(tables, predictors, response, covariances, ax, fig)

    def plot_lines(
        self,
        factor: str | None = None,
        x: str | None = None,
        levels: Any = None,
        *,
        ax: Any = None,
        fig: Any = None,
    ) -> Any:
        """Draw each group's rows and its regression line with no, partial and complete pooling.

        The lines differ only in the factor's random effects, which are the group's least-squares
        estimates, its BLUPs, or zero. Other predictors are averaged over the group's rows.

        Parameters
        ----------
        factor : str, optional
            A grouping factor. By default the first with a random slope, or else the first.
        x : str, optional
            A predictor that varies within groups: a column, or a term as the formula spells it.
            By default that of a random slope, or else the first.
        levels : list, optional
            The groups to draw. By default all of up to 24, or else 12 from smallest to largest.
        ax : Axes or list of Axes, optional
            One for each level.
        fig : Figure or SubFigure, optional
            It gets all the panels. By default pyplot makes one.

        Returns
        -------
        Figure
        """
        fit = self._fit
        f = choice.sloped_factor(fit, factor)
        along = lines.predictor(fit, f, x)
        chosen = choice.levels(fit, f, levels, None if ax is None else np.size(ax))
        points, curves = lines.group_lines(fit, f, along, chosen, self._lines_of)
        sizes = pd.Series(fit.problem.counts[f], fit.design.groups[f].levels).iloc[chosen]
        labels = along.expression.name, fit.design.response_name
        outcomes = getattr(fit.design.variables[fit.design.response].levels, "categories", None)
        return plot_lines(sizes, points, curves, labels, along.levels, ax, fig, outcomes)

    def plot_ranef(
        self,
        factor: str | None = None,
        term: str | Sequence[str] | None = None,
        alpha: float = 0.05,
        *,
        ax: Any = None,
        fig: Any = None,
    ) -> Any:
        """Draw a caterpillar plot: `ranef` in order, with intervals for the true effects.

        They include the uncertainty of the fixed effects and of the variances.

        Parameters
        ----------
        factor : str, optional
            A grouping factor. By default all.
        term : str or list of str, optional
            The random effects that get a panel. By default all.
        alpha : float
            The intervals have the level ``1 - alpha``.
        ax : Axes or list of Axes, optional
            They get the first panels, one each.
        fig : Figure or SubFigure, optional
            It gets all the panels. By default pyplot makes one.

        Returns
        -------
        Figure
        """
        tables = {
            name: self._by_label(standardised.effect_intervals(self._fit, name, columns, alpha))
            for name, columns in choice.terms(self._fit, factor, term).items()
        }
        return plot_ranef(tables, f"{100 * (1 - alpha):g}% interval", ax, fig)

    def plot_diagnostics(self, *, ax: Any = None, fig: Any = None) -> Any:
        """Draw residuals against fitted values, and Q-Q plots of them and of each random effect.

        Each residual and BLUP is divided by its own standard deviation under the model, so that
        all are standard normal if the model is right, whatever the sizes of the groups. A
        generalized model shows quantile residuals and one draw of the effects from their
        posterior, since its BLUPs are not normal.

        Parameters
        ----------
        ax : Axes or list of Axes, optional
            They get the first panels, one each.
        fig : Figure or SubFigure, optional
            It gets all the panels. By default pyplot makes one.

        Returns
        -------
        Figure
        """
        fitted, residuals, labels = self._plotted_residuals()
        return plot_diagnostics(fitted, residuals, labels, self._plotted_effects(), ax, fig)

    def _plotted_effects(self) -> dict[str, Floats]:
        return standardised.standardised_effects(self._fit)
