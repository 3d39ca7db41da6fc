"""The results of a linear mixed model."""

from functools import cached_property, partial
from typing import Any

import pandas as pd

from mlmshrink.bayes.linear import LinearSample
from mlmshrink.effects import predict
from mlmshrink.effects.predict import Random
from mlmshrink.fitting.linear import LinearFit
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.intervals import Prediction, get_prediction
from mlmshrink.inference.kenward_roger import KenwardRoger, kenward_roger
from mlmshrink.inference.satterthwaite import Satterthwaite
from mlmshrink.models.diagnostics import Diagnostics
from mlmshrink.models.results import MixedResults
from mlmshrink.models.rowwise import new_table, of_rows


class LinearMixedResults(Diagnostics, MixedResults):
    """A fitted linear mixed model. It has all that `MixedResults` has.

    Tests of the fixed effects have Satterthwaite's degrees of freedom, unless ``ddf`` asks for
    Kenward and Roger's.
    """

    _sampler = LinearSample

    _fit: LinearFit

    @cached_property
    def _usual(self) -> Satterthwaite:
        return Satterthwaite(self._fit.solution, self._fit.residual_errors())

    @cached_property
    def _kenward_roger(self) -> KenwardRoger:
        return kenward_roger(self._fit, lambda: self._usual)

    def _denominator(self, ddf: str | None) -> Denominator:
        if robust := self._robust(ddf):
            return robust
        method = "satterthwaite" if ddf is None else str(ddf).lower().replace("_", "-")
        if method not in ("satterthwaite", "kenward-roger"):
            raise ValueError(f"ddf must be 'satterthwaite' or 'kenward-roger', not {ddf!r}.")
        return self._usual if method == "satterthwaite" else self._kenward_roger

    def predict(
        self, new: Any = None, random: Random = True, *, forecast: bool = False, exog: Any = None
    ) -> pd.Series:
        """The predicted mean response.

        Parameters
        ----------
        new : table, optional
            By default, the rows that were fitted. A row that lacks a predictor gives NaN. A Dask
            DataFrame gives a lazy series.
        random : bool or list of str
            The grouping factors whose random effects are included: all, none, or some. A level
            that the fit has not seen, or a missing one, gets the population value.
        forecast : bool
            With ``correlation=``, add what the fitted rows of a new row's series say of its own
            residual.
        exog : table, optional
            statsmodels' name for ``new``.
        """
        new = new_table(new, exog)
        if forecast:
            return predict.predict(self._fit, new, random, forecast)
        predict.chosen_factors(self._fit, random)
        return of_rows(self._fit, new, partial(predict.predict, random=random))

    def get_prediction(
        self,
        new: Any = None,
        random: Random = True,
        *,
        weights: Any = None,
        forecast: bool = False,
        exog: Any = None,
    ) -> Prediction:
        """`predict` with confidence and prediction intervals.

        They carry the uncertainty of the fixed effects and of the BLUPs, and the whole variance
        of a level that was not seen. The factors that ``random`` leaves out add their variance
        to the interval for an observation, but not to that for the mean.

        Parameters
        ----------
        new, random, forecast, exog
            As in `predict`.
        weights : str or array_like, optional
            The precisions of the new observations. By default a new row has the mean residual
            variance of the fitted ones, or of its stratum if the table names it.

        Returns
        -------
        Prediction
            With ``summary_frame(alpha)`` and ``conf_int(obs, alpha)``, as in statsmodels.
        """
        new = new_table(new, exog)
        return get_prediction(self._fit, new, random, weights, self._usual, forecast)
