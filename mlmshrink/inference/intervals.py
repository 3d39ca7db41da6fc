"""Confidence and prediction intervals for rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.arrays import Floats, Ints
from mlmshrink.confidence import require_alpha
from mlmshrink.display import Tabular
from mlmshrink.effects import predict
from mlmshrink.effects.errors import RowErrors, row_errors
from mlmshrink.effects.response_scale import back_transformed
from mlmshrink.engine.generalized.links import Link
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.denominator import Normal
from mlmshrink.inference.satterthwaite import Satterthwaite


@dataclass(frozen=True, repr=False)
class Prediction(Tabular):
    """Predicted means with their errors, named as in statsmodels. Each attribute is a Series.

    Attributes
    ----------
    predicted_mean
        What ``predict`` gives.
    se_mean, df_mean
        The standard error and degrees of freedom for the true mean of the row.
    se_obs, df_obs
        The same for a new observation in that row.
    """

    predicted_mean: pd.Series
    se_mean: pd.Series
    df_mean: pd.Series
    se_obs: pd.Series
    df_obs: pd.Series

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> pd.DataFrame:
        """``lower, upper`` for the mean, or with ``obs`` for a new observation."""
        require_alpha(alpha)
        mean = self.predicted_mean.to_numpy()
        reach = self.se_obs.to_numpy() * _t_quantile(self.df_obs.to_numpy(), alpha)
        if not obs:
            # What holds an observation holds its mean too, however few df the mean's variance has.
            own = self.se_mean.to_numpy() * _t_quantile(self.df_mean.to_numpy(), alpha)
            reach = np.minimum(reach, own)
        return pd.DataFrame({"lower": mean - reach, "upper": mean + reach}, self.se_mean.index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """``mean, mean_se``, and both intervals as ``mean_ci_…`` and ``obs_ci_…``."""
        names = [f"{kind}_ci_{end}" for kind in ("mean", "obs") for end in ("lower", "upper")]
        columns = [
            self.predicted_mean,
            self.se_mean,
            self.conf_int(False, alpha),
            self.conf_int(True, alpha),
        ]
        return pd.DataFrame(
            np.column_stack(columns), self.se_mean.index, ["mean", "mean_se", *names]
        )

    def _shown(self) -> pd.DataFrame:
        return self.summary_frame()


@dataclass(frozen=True, repr=False)
class MeanPrediction(Tabular):
    """A generalized model's predictions, with intervals from the scale of the link."""

    _linear: Prediction
    _link: Link | None

    @property
    def predicted_mean(self) -> pd.Series:
        """What ``predict`` gives."""
        return self.summary_frame()["mean"]

    @property
    def se_mean(self) -> pd.Series:
        """Its standard error, by the delta method."""
        return self.summary_frame()["mean_se"]

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """``lower, upper`` for the mean."""
        return self.summary_frame(alpha).iloc[:, 2:].set_axis(["lower", "upper"], axis=1)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """``mean, mean_se, mean_ci_lower, mean_ci_upper``."""
        table = self._linear.summary_frame(alpha).iloc[:, :4]
        if self._link is None:
            return table
        plain = table.set_axis(["mean", "se", "lower", "upper"], axis=1)
        return back_transformed(plain, self._link, "mean", []).set_axis(table.columns, axis=1)

    def _shown(self) -> pd.DataFrame:
        return self.summary_frame()


def _t_quantile(df: Floats, alpha: float) -> Floats:
    """The quantile is smooth in 1/df, and costs a microsecond, so many rows interpolate it."""
    known = 1 / df[~np.isnan(df)]
    if len(known) < 1000 or known.min() == known.max():
        return special.stdtrit(df, 1 - alpha / 2)
    grid = np.linspace(known.min(), known.max(), 1000)
    with np.errstate(divide="ignore"):
        return np.exp(np.interp(1 / df, grid, np.log(special.stdtrit(1 / grid, 1 - alpha / 2))))


class _Own(NamedTuple):
    """The new rows' own residuals: their variances over σ², and their strata or -1."""

    variances: Floats
    strata: Ints


@single_threaded_blas()
def get_prediction(
    fit: Fitted, new: Any, random: predict.Random, weights: Any,
    uncertainty: Satterthwaite | Normal, forecast: bool = False,
) -> Prediction:  # fmt: skip
    """The predictions of a table's rows, or of the fitted ones."""
    target = predict.Target.of(fit, new, random, all_slopes=True)
    rows, mean, strata = target.rows, target.mean(fit), target.strata(fit)
    variances, parts = target.inverse_weights(fit, weights), [(rows, np.ones(len(rows)))]
    if forecast:
        # The neighbours' residuals are estimated, so their rows' errors count, with a minus sign.
        near = target.forecast(fit, weights)
        mean, variances = mean + predict.carried_over(fit, near), variances * near.left
        parts += zip(map(fit.rows.take, near.positions), -near.weights, strict=True)
    strata = np.full(len(rows), -1) if strata is None else strata

    errors = np.empty((4, len(rows)))
    for chunk in rows.chunks((len(fit.names) + 2) * (len(uncertainty.slopes) + 1)):
        found = row_errors(
            fit, [(own, share[chunk]) for own, share in parts], chunk, target.factors
        )
        own = _Own(variances[chunk], strata[chunk])
        errors[:, chunk] = _errors(fit, target, chunk, found, own, uncertainty)
    errors[:, ~np.isfinite(mean)] = np.nan
    return Prediction(*(target.spread(values) for values in (mean, *errors)))


def get_mean_prediction(
    fit: Fitted, new: Any, random: predict.Random, uncertainty: Normal, link: Link | None
) -> MeanPrediction:
    """The same for a generalized model, through a link or without one."""
    return MeanPrediction(get_prediction(fit, new, random, None, uncertainty), link)


def _errors(
    fit: Fitted,
    target: predict.Target,
    chunk: slice,
    found: RowErrors,
    own: _Own,
    uncertainty: Satterthwaite | Normal,
) -> list[Floats]:
    """The se and df of the mean and of an observation.

    Each part of a variance is a row of its value and of its slopes along the errors of the
    variance estimates. The BLUPs' conditional variance is taken to move with σ² alone.
    """
    solution, layout = fit.solution, fit.problem.layout
    rows, factors, (through_fixed, conditional) = target.rows, target.factors, found
    with_scale = np.append(1, uncertainty.scale_slopes)[:, None]
    of_fixed = np.concatenate([np.eye(len(fit.names))[None], uncertainty.slopes])
    mean = (of_fixed @ through_fixed * through_fixed).sum(axis=1) + with_scale * conditional
    by_stratum = np.c_[uncertainty.strata_slopes, uncertainty.scale_slopes][:, own.strata]
    extra = np.r_[np.ones((1, len(own.strata))), by_stratum] * solution.scale * own.variances

    of_random = np.concatenate([(solution.root @ solution.root.T)[None], uncertainty.random_slopes])
    for f, group in enumerate(fit.design.groups):
        unseen = rows.codes[group.name][chunk] < 0 if f in factors else np.True_
        if unseen.any():
            z = rows.build(group, chunk) * unseen
            (mean if f in factors else extra)[:] += (layout.corner(of_random, f) @ z * z).sum(
                axis=1
            )

    results = []
    for part in (mean, mean + extra):
        with np.errstate(divide="ignore", invalid="ignore"):
            df = np.where(part[0], part[0] ** 2 / (part[1:] ** 2).sum(axis=0), np.inf)
        results += [np.sqrt(part[0]), np.maximum(df, 1)]
    return results
