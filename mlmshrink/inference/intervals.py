"""Confidence and prediction intervals for rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.arrays import Floats, Ints
from mlmshrink.confidence import require_alpha
from mlmshrink.display import Tabular
from mlmshrink.effects import predict
from mlmshrink.effects.errors import Combination, errors_at
from mlmshrink.effects.uncertainty import averaged
from mlmshrink.engine.linear.solution import Nodes
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.lasting import nodes_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.working import random_columns
from mlmshrink.formula.design import Rows
from mlmshrink.inference.robust import Robust
from mlmshrink.inference.satterthwaite import Satterthwaite
from mlmshrink.notices import warn

_VALUES_AT_A_TIME = 2_000_000


@dataclass(frozen=True, repr=False)
class Prediction(Tabular):
    """Predicted means with their errors, named as in statsmodels. Each attribute is a Series.

    Attributes
    ----------
    predicted_mean
        What ``predict`` gives.
    se_mean, df_mean
        The standard error and degrees of freedom for the true mean of the row. Where the groups'
        variances are uncertain, its interval averages over them and need not be symmetric.
    se_obs, df_obs
        The scale and degrees of freedom of Student's interval for a new observation in that row.
    """

    predicted_mean: pd.Series
    se_mean: pd.Series
    df_mean: pd.Series
    se_obs: pd.Series
    df_obs: pd.Series
    _averaged: "_AveragedMeans | None"

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> pd.DataFrame:
        """``lower, upper`` for the mean, or with ``obs`` for a new observation."""
        require_alpha(alpha)
        sides = np.array([[-1], [1]])
        ends = sides * self.se_obs.to_numpy() * _t_quantile(self.df_obs.to_numpy(), alpha)
        # What holds an observation holds its mean too, however few df the mean's variance has.
        if self._averaged is not None:
            of_mean = np.array(
                list(map(self._averaged.target.spread, self._averaged.errors(alpha)[1:]))
            )
            ends = sides * np.maximum(sides * ends, sides * of_mean) if obs else of_mean + 0 * ends
        elif not obs:
            reach = self.se_mean.to_numpy() * _t_quantile(self.df_mean.to_numpy(), alpha)
            ends = sides * np.minimum(ends[1], reach)
        ends += self.predicted_mean.to_numpy()
        return pd.DataFrame(ends.T, self.se_mean.index, ["lower", "upper"])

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


def _t_quantile(df: Floats, alpha: float) -> Floats:
    """The quantile is smooth in 1/df, and costs a microsecond, so many rows interpolate it."""
    known = 1 / df[~np.isnan(df)]
    if len(known) < 1000 or known.min() == known.max():
        return special.stdtrit(df, 1 - alpha / 2)
    grid = np.linspace(known.min(), known.max(), 1000)
    with np.errstate(divide="ignore"):
        return np.exp(np.interp(1 / df, grid, np.log(special.stdtrit(1 / grid, 1 - alpha / 2))))


@dataclass(frozen=True)
class _AveragedMeans:
    """The errors of a weighted sum of sets of rows, averaged over the variances' posterior."""

    fit: Fitted
    nodes: Nodes
    target: predict.Target
    parts: Sequence[tuple[Rows, Floats]]
    known: dict[float, Floats] = field(default_factory=dict)

    @single_threaded_blas()
    def errors(self, alpha: float) -> Floats:
        """The standard errors, and what to add to the estimates for the ends of the intervals."""
        if alpha not in self.known:
            fit, rows = self.fit, self.target.rows
            found = np.empty((3, len(rows)))
            for chunk in long_runs(fit, self.target):
                estimates = Combination.of_rows(fit, self.parts, chunk, self.target.factors)
                mixture = averaged(
                    fit, self.nodes, estimates, unseen_columns(fit, self.target, chunk)
                )
                found[:, chunk] = mixture.se, *mixture.interval(alpha)
            self.known[alpha] = found
        return self.known[alpha]


def long_runs(fit: Fitted, target: predict.Target) -> list[slice]:
    """Each run of rows costs the factorisations at the variances' nodes again, so they are long."""
    nodes, count = nodes_of(fit) if target.factors else None, len(target.rows)
    width = len(fit.params) + (1 if nodes is None else len(nodes.weights))
    size = max(_VALUES_AT_A_TIME // width, fit.problem.layout.n_effects)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def unseen_columns(fit: Fitted, target: predict.Target, chunk: slice) -> dict[int, Floats]:
    """By factor, the working columns of the rows whose level the fit has not seen."""
    new = {f: target.rows.unseen_sd(fit.design.groups[f], chunk) for f in target.factors}
    return {f: random_columns(fit, target.rows, chunk, f) * new[f] for f in new if new[f].any()}


def warn_unless_robust(fit: Fitted, target: predict.Target) -> None:
    """Say where a fit's cluster-robust errors do not reach."""
    if fit.sandwich and target.factors:
        warn(
            "A prediction that uses a group's own effects has the model's errors, "
            "which are not cluster-robust. With random=False, the mean's are robust."
        )


class _NewResiduals(NamedTuple):
    """The new rows' own residuals: their variances over σ², and their strata or -1."""

    variances: Floats
    strata: Ints


@single_threaded_blas()
def get_prediction(
    fit: Fitted, new: Any, random: predict.Random, weights: Any,
    uncertainty: Satterthwaite, forecast: bool = False,
) -> Prediction:  # fmt: skip
    """The predictions of a table's rows, or of the fitted ones."""
    target = predict.Target.of(fit, new, random, all_slopes=True)
    rows, mean, strata = target.rows, target.mean(fit), target.strata(fit)
    variances, parts = target.inverse_weights(fit, weights), [(rows, np.ones(len(rows)))]
    warn_unless_robust(fit, target)
    if forecast:
        # The neighbours' residuals are estimated, so their rows' errors count, with a minus sign.
        near = target.forecast(fit, weights)
        mean, variances = mean + predict.carried_over(fit, near), variances * near.left
        parts += zip(map(fit.rows.take, near.positions), -near.weights, strict=True)
    strata = np.full(len(rows), -1) if strata is None else strata

    errors = np.empty((4, len(rows)))
    for chunk in rows.chunks((len(fit.names) + 2) * (len(uncertainty.slopes) + 1)):
        found = Combination.of_rows(fit, parts, chunk, target.factors)
        residuals = _NewResiduals(variances[chunk], strata[chunk])
        errors[:, chunk] = _errors(fit, target, chunk, found, residuals, uncertainty)
    over_variances = None
    if target.factors and (nodes := nodes_of(fit)) is not None:
        over_variances = _AveragedMeans(fit, nodes, target, parts)
        errors[0] = over_variances.errors(0.05)[0]
    errors[:, ~np.isfinite(mean)] = np.nan
    predicted, se_mean, df_mean, se_obs, df_obs = map(target.spread, (mean, *errors))
    return Prediction(predicted, se_mean, df_mean, se_obs, df_obs, over_variances)


def _errors(
    fit: Fitted,
    target: predict.Target,
    chunk: slice,
    found: Combination,
    residuals: _NewResiduals,
    uncertainty: Satterthwaite,
) -> list[Floats]:
    """The se and df of the mean and of an observation.

    Each part of a variance is a row of its value and of its slopes along the errors of the
    variance estimates. The BLUPs' conditional variance is taken to move with σ² alone.
    """
    solution, layout = fit.solution, fit.problem.layout
    rows, factors = target.rows, target.factors
    _, (loadings,), (conditional,) = errors_at(fit.problem, solution.final, found)
    through_fixed = uncertainty.widened(loadings)
    with_scale = np.append(1, uncertainty.scale_slopes)[:, None]
    of_fixed = np.concatenate([np.eye(len(fit.names))[None], uncertainty.slopes])
    mean = (of_fixed @ through_fixed * through_fixed).sum(axis=1) + with_scale * conditional
    by_stratum = np.c_[uncertainty.strata_slopes, uncertainty.scale_slopes][:, residuals.strata]
    extra = np.insert(by_stratum, 0, 1, axis=0) * solution.scale * residuals.variances

    of_random = np.concatenate([(solution.root @ solution.root.T)[None], uncertainty.random_slopes])
    for f, group in enumerate(fit.design.groups):
        unseen = rows.unseen_sd(group, chunk) if f in factors else np.sqrt(group.unit)
        if unseen.any():
            z = rows.build(group, chunk) * unseen
            (mean if f in factors else extra)[:] += (layout.corner(of_random, f) @ z * z).sum(
                axis=1
            )

    if fit.sandwich and not factors:
        variance, df = Robust(solution, fit.sandwich).of_errors(loadings.T)
        mean, extra = np.pad(0 * mean, ((0, 1), (0, 0))), np.pad(extra, ((0, 1), (0, 0)))
        mean[0], mean[-1] = variance, variance / np.sqrt(df)

    results = []
    for part in (mean, mean + extra):
        with np.errstate(divide="ignore", invalid="ignore"):
            df = np.where(part[0], part[0] ** 2 / (part[1:] ** 2).sum(axis=0), np.inf)
        results += [np.sqrt(part[0]), np.maximum(df, 1)]
    return results
