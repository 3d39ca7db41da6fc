"""The results' methods that are about whole terms: ANOVA tables and marginal means."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mlmshrink.inference import anova, means
from mlmshrink.models.hypotheses import FixedEffectTests


class TermTests(FixedEffectTests):
    """Tests and means that do not depend on how the factors are coded."""

    def anova(self, type: int | str = 3, ddf: str | None = None) -> pd.DataFrame:
        """An F test of each fixed term, as in lmerTest.

        Parameters
        ----------
        type : {3, 2, 1}
            3 averages a term's effects over the other factors' levels, with covariates at zero.
            2 adjusts it for every term that does not contain it. 1 adjusts it for those before it.
        ddf : {"satterthwaite", "kenward-roger"}

        Returns
        -------
        DataFrame
            The columns ``F, df_num, df_den, p``, for the terms by degree and then as written.
        """
        return anova.anova(self._fit, type, self._denominator(ddf))

    def marginal_means(
        self,
        factors: means.Names,
        by: means.Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        ddf: str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """The mean response at each level of some factors, as in emmeans.

        The other factors' levels are averaged with equal weights. Covariates are at their means.

        Parameters
        ----------
        factors, by : str or list of str
            Columns of the fixed part. ``by`` makes the outer levels of the index.
        at : dict, optional
            Values for some columns, in place of their levels or means.
        ddf, alpha
            As in `coef_table`.

        Returns
        -------
        DataFrame
            The columns of `coef_table`. What an empty cell makes inestimable is NaN, with the
            reason in a warning and in ``attrs["reason"]``.
        """
        grid = means.Grid.of(self._fit, factors, by, at)
        return means.marginal_means(self._fit, grid, self._denominator(ddf), alpha)

    def pairwise(
        self,
        factor: means.Names,
        by: means.Names = None,
        adjust: str | None = "tukey",
        *,
        at: Mapping[str, Any] | None = None,
        ddf: str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """The difference between each pair of `marginal_means`, whose arguments it takes.

        Parameters
        ----------
        adjust : {"tukey", "holm", "bonferroni", "none"}
            The adjustment of the p-values and intervals, within each cell of ``by``. With Holm's,
            the intervals are Bonferroni's.
        """
        grid = means.Grid.of(self._fit, factor, by, at)
        return means.pairwise(self._fit, grid, self._denominator(ddf), alpha, adjust)
