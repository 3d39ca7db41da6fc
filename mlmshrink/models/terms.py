"""The results' methods that are about whole terms: ANOVA tables, means, slopes and contrasts."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mlmshrink.inference import anova
from mlmshrink.inference.marginal.contrasts import Plan, of_contrasts
from mlmshrink.inference.marginal.grid import Grid, Names
from mlmshrink.inference.marginal.tables import of_cells
from mlmshrink.models.hypotheses import FixedEffectTests


class TermTests(FixedEffectTests):
    """Tests and means that do not depend on how the factors are coded."""

    def anova(self, type: int | str = 3, ddf: str | None = None) -> pd.DataFrame:
        """An F test of each fixed term, as in lmerTest, and of those of ``zero=`` and the like.

        Parameters
        ----------
        type : {3, 2, 1}
            3 averages a term's effects over the other factors' levels, with covariates at zero.
            2 adjusts it for every term that does not contain it. 1 adjusts it for those before it.
        ddf : {"satterthwaite", "kenward-roger", "asymptotic"}

        Returns
        -------
        DataFrame
            The columns ``F, df_num, df_den, p``, for the terms by degree and then as written.
        """
        return anova.anova(self._fit, type, self._denominator(ddf))

    def marginal_means(
        self,
        factors: Names,
        by: Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        which: str = "linear",
        ddf: str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """The mean response at each level of some factors, as in emmeans.

        The other factors' levels are averaged, and covariates are at their means. A factor that is
        nested in another is averaged within that one's levels, and is shown with them.

        Parameters
        ----------
        factors, by : str or list of str
            Columns of the fixed part. ``by`` makes the outer levels of the index.
        at : dict, optional
            Values for some columns, in place of their levels or means.
        weights : {"equal", "proportional"}
            The other factors' levels count equally, or by their shares of the fitted rows.
        which : {"linear", "mean"}
            The scale of the linear predictor, or of the response. The second takes the averages
            back through the link, or through a ``log`` or ``sqrt`` on the formula's left side.
            A generalized model also takes "conditional", "zero" and "dispersion", as in `predict`.
        ddf, alpha
            As in `coef_table`.

        Returns
        -------
        DataFrame
            The columns of `coef_table`, and with ``which="mean"`` the value ``null`` that p tests.
            What an empty cell makes inestimable is NaN, with the reason in a warning and in
            ``attrs["reason"]``.
        """
        grid = Grid(self._fit, factors, by, at, weights, which=which)
        return of_cells(grid, self._denominator(ddf), alpha)

    def slopes(
        self,
        x: str,
        by: Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        which: str = "linear",
        ddf: str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """The derivative of `marginal_means` in a numeric predictor, as emmeans' emtrends.

        Parameters
        ----------
        x : str
            A column, which is followed through every term that has it. For the slope in a term
            such as ``log(x)``, name that. Where the slope varies with x, it is taken at x's mean.
        by : str or list of str, optional
            Gives a slope for each level of these, or for each of their values in ``at``.
        at, weights, which, ddf, alpha
            As in `marginal_means`.
        """
        grid = Grid(self._fit, None, by, at, weights, x, which)
        return of_cells(grid, self._denominator(ddf), alpha)

    def contrast(
        self,
        factors: Names,
        method: Any = "pairwise",
        by: Names = None,
        *,
        slope: str | None = None,
        control: Any = None,
        adjust: str | None = "auto",
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        which: str = "linear",
        ratios: bool | None = None,
        ddf: str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Contrasts among `marginal_means` or `slopes`, whose arguments it takes.

        Parameters
        ----------
        factors : str or list of str
            Several give their interaction contrasts, which are contrasts of contrasts.
        method : {"pairwise", "control", "consecutive", "polynomial"}, dict or list
            Each pair of levels, each level less the control, each less the one before, or trends
            over equal steps. A dict has weights by name, each as a list for all cells of the
            factors or as a dict by level. A list has a method for each factor.
        slope : str, optional
            Compare the slopes in this predictor instead of the means.
        control : level, or dict of levels by factor, optional
            By default the first level.
        adjust : {"auto", "tukey", "dunnett", "sidak", "holm", "bonferroni", "fdr", "none"}
            The adjustment of the p-values and intervals, within each cell of ``by``. "auto" is
            Tukey's for pairs, Dunnett's for a control or consecutive levels, and otherwise none.
            With "holm" and "fdr" the intervals are Bonferroni's.
        ratios : bool, optional
            With ``which="mean"``, contrasts are odds, rate or hazard ratios where the link makes
            them so, and otherwise differences of the means. False asks for the differences.

        Returns
        -------
        DataFrame
            As `marginal_means`, with the adjustment in ``attrs["adjust"]``.
        """
        grid = Grid(self._fit, factors, by, at, weights, slope, which)
        plan, denominator = Plan.of(grid, method, control), self._denominator(ddf)
        return of_contrasts(grid, plan, adjust, denominator, alpha, ratios=ratios)

    def pairwise(
        self,
        factor: Names,
        by: Names = None,
        adjust: str | None = "tukey",
        *,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        which: str = "linear",
        ratios: bool | None = None,
        ddf: str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Each pair of `marginal_means` compared. The arguments are those of `contrast`.

        With several factors it compares all of their cells, and not their interaction.
        """
        grid = Grid(self._fit, factor, by, at, weights, which=which)
        plan, denominator = Plan.of(grid, "pairwise", cells=True), self._denominator(ddf)
        return of_contrasts(grid, plan, adjust, denominator, alpha, ratios=ratios)
