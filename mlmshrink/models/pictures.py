"""The results' methods that draw a fit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects import choice, lines, standardised, variance
from mlmshrink.fitting.state import Fitted
from mlmshrink.plots.diagnostics import plot_diagnostics
from mlmshrink.plots.lines import plot_lines
from mlmshrink.plots.ranef import plot_ranef
from mlmshrink.plots.shrinkage import plot_shrinkage


class Pictures:
    """Figures of a fit. They need the ``plot`` extra."""

    _fit: Fitted
    shrinkage: Callable[..., pd.DataFrame]
    _plotted_residuals: Callable[[], tuple[Floats, Floats, tuple[str, str]]]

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
        predictors = {
            name: choice.level_predictor(self._fit, name, next(iter(by_term)), x)
            for name, by_term in tables.items()
            if len(by_term) == 1
        }
        response = self._fit.design.response_name
        return plot_shrinkage(tables, predictors, response, variance.cov_re(self._fit), ax, fig)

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
        points, curves = lines.group_lines(fit, f, along, chosen)
        sizes = pd.Series(fit.problem.counts[f], fit.design.groups[f].levels).iloc[chosen]
        labels = along.expression.name, fit.design.response_name
        return plot_lines(sizes, points, curves, labels, along.levels, ax, fig)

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
            name: standardised.effect_intervals(self._fit, name, columns, alpha)
            for name, columns in choice.terms(self._fit, factor, term).items()
        }
        return plot_ranef(tables, f"{100 * (1 - alpha):g}% interval", ax, fig)

    def plot_diagnostics(self, *, ax: Any = None, fig: Any = None) -> Any:
        """Draw residuals against fitted values, and Q-Q plots of them and of each random effect.

        Each residual and BLUP is divided by its own standard deviation under the model, so that
        all are standard normal if the model is right, whatever the sizes of the groups.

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
        effects = standardised.standardised_effects(self._fit)
        return plot_diagnostics(fitted, residuals, labels, effects, ax, fig)
