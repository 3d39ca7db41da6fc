"""The results of a generalized linear mixed model."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.bayes.generalized.sample import GeneralizedSample
from mlmshrink.effects import lines, response_scale
from mlmshrink.effects.predict import Random, Target, chosen_factors
from mlmshrink.effects.quantities import mean_response, quantity_of
from mlmshrink.effects.rates import mean_shrinkage
from mlmshrink.effects.response_scale import on_response_scale
from mlmshrink.effects.standardised import drawn_effects
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.inference import adequacy
from mlmshrink.inference.denominator import Denominator, Normal
from mlmshrink.inference.family_checks import family_faults
from mlmshrink.inference.marginal.curves import effects_of
from mlmshrink.inference.marginal.grid import Names
from mlmshrink.inference.mean_intervals import MeanPrediction
from mlmshrink.inference.proportional_odds import proportional_odds
from mlmshrink.inference.working_reml import WorkingReml
from mlmshrink.models.results import MixedResults
from mlmshrink.models.rowwise import detached, new_table, of_rows
from mlmshrink.notices import warn
from mlmshrink.plots.categories import plot_categories


class GeneralizedMixedResults(MixedResults):
    """A fitted generalized linear mixed model. It has all that `MixedResults` has.

    Tests of the fixed effects are Wald's, corrected for few groups: they have wider standard
    errors than ``bse``, and finite degrees of freedom. ``ddf="asymptotic"`` gives lme4's z tests.
    """

    _fit: GeneralizedFit
    _sampler = GeneralizedSample
    _lines_of = staticmethod(lines.mean_curves)

    @property
    def family(self) -> str:
        """The family's name, as `glmer` takes it."""
        return self._fit.family.name

    @property
    def link(self) -> str:
        """The link's name, as `glmer` takes it."""
        return self._fit.family.link_name

    @property
    def nagq(self) -> int:
        """The number of quadrature nodes that were used. 1 is Laplace's approximation."""
        return self._fit.solution.nagq

    @property
    def separated(self) -> list[str]:
        """The coefficients whose estimates are infinite."""
        return self._fit.separated

    @cached_property
    def _usual(self) -> WorkingReml:
        return WorkingReml(self._fit.solution)

    def _denominator(self, ddf: str | None) -> Denominator:
        if robust := self._robust(ddf):
            return robust
        method = "satterthwaite" if ddf is None else str(ddf).lower()
        if method not in ("satterthwaite", "asymptotic"):
            raise ValueError(
                f"A generalized model's ddf must be 'satterthwaite' or 'asymptotic', not {ddf!r}."
            )
        return self._usual if method == "satterthwaite" else Normal(self._fit.solution)

    @property
    def scale(self) -> float:
        """With the identity link the rows' mean residual variance if it is finite, and else 1."""
        variance = self._fit.problem.mean_inverse_weight
        return variance if self._fit.family.link is IDENTITY and np.isfinite(variance) else 1.0

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted mean of ``model.endog`` in each row, random effects included.

        For ordered categories that is the mean of their numbers, or of the Categorical's codes.
        """
        fit = self._fit
        predictors = response_scale.predictors_of(fit, Target.of(fit, None, True), "mean")
        return pd.Series(mean_response(fit).values(predictors)[0], fit.rows.index.copy())

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted mean. For a binomial response, both are proportions."""
        return detached(adequacy.residuals(self._fit, "response"))

    @property
    def resid_pearson(self) -> pd.Series:
        """The residuals over their standard deviations, given the random effects."""
        return detached(adequacy.residuals(self._fit, "pearson"))

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed roots of the rows' deviances, given the random effects."""
        return detached(adequacy.residuals(self._fit, "deviance"))

    def quantile_residuals(self, *, seed: Any = None) -> pd.Series:
        """Each response's randomised quantile, given simulated random effects.

        If the model is right they are independent and uniform between 0 and 1, in any family.
        A row has one residual, whatever its weight.
        """
        return detached(adequacy.quantile_residuals(self._fit, seed))

    def overdispersion(self, n: int = 200, *, seed: Any = None, n_jobs: int = 1) -> pd.Series:
        """Test whether the response varies more than its family allows.

        The model is fitted to ``n`` simulated responses, as in `bootstrap`.

        Returns
        -------
        Series
            The sum of the squared Pearson residuals ``chi2``, its mean in the simulations
            ``expected``, their ``ratio``, and the one-sided ``p``.
        """
        return adequacy.overdispersion(self._fit, n, seed, n_jobs)

    def proportional_odds(self, n: int = 200, *, seed: Any = None, n_jobs: int = 1) -> pd.DataFrame:
        """Test whether each fixed term of an ordinal model has one effect at all cut points.

        The model is fitted to ``n`` simulated responses, as in `bootstrap`.

        Returns
        -------
        DataFrame
            A row for each term, and one for all: the score statistic ``chi2`` for an effect at
            each cut point, the parameters ``df`` that this adds, and the simulated ``p``.
        """
        return proportional_odds(self._fit, n, seed, n_jobs)

    def plot_categories(
        self,
        x: str | None = None,
        by: Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        ax: Any = None,
        fig: Any = None,
    ) -> Any:
        """Stack an ordinal response's probabilities along a predictor, and return the figure.

        A number gives bands, and a factor gives bars. ``by`` makes the panels. The arguments are
        those of `plot_effects`, which shows the same probabilities with their intervals.
        """
        if not self._fit.family.categories:
            raise ValueError("plot_categories is for family='ordinal'. Use plot_effects().")
        effects = effects_of(self._fit, x, by, at, weights, "mean", False, self._usual, 0.05)
        return plot_categories(effects, ax, fig)

    def predict(
        self,
        new: Any = None,
        random: Random = True,
        *,
        which: str = "mean",
        average: bool = False,
        exog: Any = None,
    ) -> pd.Series | pd.DataFrame:
        """The predicted mean response, with its extra zeros, its truncation or its ends.

        A binomial response gives a probability, and an ordinal one a column for each category.

        Parameters
        ----------
        new, random, exog
            As in a linear model. An effect that is left out or unseen counts as zero. A factor of
            another formula is named like ``"zero~g"``.
        which : {"mean", "linear", "conditional", "zero", "dispersion"}
            The mean; its formula's predictor, on the scale of the link; the mean without the extra
            zeros; the probability of an extra zero; or the family's first shape, such as theta.
        average : bool
            Average the mean over the distribution of those effects instead. With
            ``random=False`` that is the mean of the population, not of its median group.
            On the link's scale it changes nothing, since the effects average zero there.
        """
        # A Dask table's prediction is lazy, and should not fail only when it is computed.
        quantity_of(self._fit, which)
        chosen_factors(self._fit, random)
        function = partial(response_scale.predict, random=random, which=which, average=average)
        columns = (
            self._fit.categories if self._fit.family.categories and which != "linear" else None
        )
        return of_rows(self._fit, new_table(new, exog), function, columns)

    def get_prediction(
        self, new: Any = None, random: Random = True, *, which: str = "mean", exog: Any = None
    ) -> MeanPrediction:
        """`predict` with Wald intervals from the link's scale, as ``summary_frame(alpha)``.

        They carry the uncertainty of the fixed and random effects of every formula, of the cut
        points and the shapes, and the whole variance of a level that was not seen.
        """
        tests = self._denominator(None)
        return MeanPrediction.of(self._fit, new_table(new, exog), random, which, tests)

    def shrinkage(
        self, factor: str, term: str = "Intercept", alpha: float = 0.05, *, which: str = "linear"
    ) -> pd.DataFrame:
        """The table of `MixedResults.shrinkage`, for the linear model that matches this one.

        With ``which="mean"``, an intercept becomes the mean response for each trial or each unit
        of exposure, averaged over the level's own rows. With one factor, ``unpooled`` is then the
        level's raw mean. That of ``"zero~g"`` becomes the probability of an extra zero, and that
        of ``"dispersion~g"`` the dispersion. A slope becomes a ratio, unless the link is the
        identity.
        """
        if on_response_scale(which):
            return mean_shrinkage(self._fit, factor, term, alpha)
        return super().shrinkage(factor, term, alpha)

    def anova(self, type: int | str = 3, ddf: str | None = None) -> pd.DataFrame:
        """A Wald test of each fixed term: the linear model's table, with ``chi2`` in front."""
        table = super().anova(type, ddf)
        table.insert(0, "chi2", table["F"] * table["df_num"])
        return table

    def _summary_notes(self) -> list[str]:
        for fault in self._faults:
            warn(fault)
        note = "Std. Error and df allow for the estimated variances. bse is the Hessian's alone."
        return [note] * (self._fit.sandwich is None) + self._faults

    @cached_property
    def _faults(self) -> list[str]:
        return family_faults(self._fit)

    def _plotted_effects(self) -> dict[str, Floats]:
        return drawn_effects(self._fit, seed=0)

    def _plotted_residuals(self) -> tuple[Floats, Floats, tuple[str, str]]:
        """Against fitted values that hold the BLUPs, these residuals would show a false trend."""
        uniform = self.quantile_residuals(seed=0).to_numpy()
        fitted = self.predict(random=False, which="linear").to_numpy()
        labels = f"Fixed part ({self.link} scale)", "Quantile residual"
        return fitted, special.ndtri(np.clip(uniform, 1e-15, 1 - 1e-15)), labels
