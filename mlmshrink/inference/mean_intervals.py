"""Confidence intervals for a generalized model's predictions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.confidence import require_alpha
from mlmshrink.display import Tabular
from mlmshrink.effects.errors import Combination
from mlmshrink.effects.joint import joint_errors
from mlmshrink.effects.predict import Random, Target
from mlmshrink.effects.quantities import Slopes, gradient_of, in_coefficients, quantity_of
from mlmshrink.effects.response_scale import by_row, predictors_of
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting import working
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.intervals import long_runs, unseen_columns, warn_unless_robust
from mlmshrink.inference.wald import spread_of
from mlmshrink.mixtures import NormalMixture


@dataclass(frozen=True, repr=False)
class MeanPrediction(Tabular):
    """A generalized model's predictions, with intervals from the scale of the link.

    With ordered categories, each Series is a table with a column for each, and so is each column
    of the tables: ``summary_frame()["mean"]`` is what ``predict`` gives.
    """

    _fit: GeneralizedFit
    _target: Target
    _which: str
    _predictors: dict[str, Floats]
    _denominator: Denominator
    _known: dict[float, Floats] = field(default_factory=dict)

    @classmethod
    def of(
        cls, fit: GeneralizedFit, new: Any, random: Random, which: str, denominator: Denominator
    ) -> "MeanPrediction":
        """For a table's rows, or the fitted ones."""
        quantity, target = quantity_of(fit, which), Target.of(fit, new, random, all_slopes=True)
        predictors = predictors_of(fit, target, which)
        target.report_unknown(fit, quantity.values(predictors)[0])
        warn_unless_robust(fit, target)
        return cls(fit, target, which, predictors, denominator)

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
        return self._table(["lower", "upper"], self._numbers(alpha)[2:])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """``mean, mean_se, mean_ci_lower, mean_ci_upper``."""
        names = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
        return self._table(names, self._numbers(alpha))

    def _shown(self) -> pd.DataFrame:
        return self.summary_frame()

    def _table(self, names: list[str], numbers: Floats) -> pd.DataFrame:
        parts = [by_row(self._fit, self._target, each).reset_index(drop=True) for each in numbers]
        return pd.concat(parts, axis=1, keys=names).set_axis(self._target.table.index.copy())

    @single_threaded_blas()
    @np.errstate(all="ignore")
    def _numbers(self, alpha: float) -> Floats:
        """The estimates, their errors and the two ends, each as columns × rows."""
        require_alpha(alpha)
        if alpha in self._known:
            return self._known[alpha]
        fit, predictors = self._fit, self._predictors
        quantity = quantity_of(fit, self._which)
        linked, slopes = quantity.linked(predictors), quantity.linked_slopes(predictors)
        errors = self._errors(slopes, len(linked), alpha) * np.where(np.isfinite(linked), 1, np.nan)
        ends = quantity.link.mean(linked + errors[1:])
        if len(linked) > 2:
            # A middle category is flat at its peak, so a slope there says little of its error.
            shifts = self._errors(_past_cuts(fit, predictors), len(linked) - 2, alpha)[1:]
            for side, j in np.ndindex(shifts.shape[:2]):
                moved = quantity.values({"mean": predictors["mean"] + shifts[side, j]})[j + 1]
                ends[:, j + 1] = (
                    np.minimum(ends[0, j + 1], moved),
                    np.maximum(ends[1, j + 1], moved),
                )
        se = errors[0] * quantity.link.slope(linked)
        self._known[alpha] = np.array([quantity.values(predictors), se, *ends])
        return self._known[alpha]

    def _errors(self, slopes: Slopes, count: int, alpha: float) -> Floats:
        """On the link's scale: the standard errors, and what to add for the intervals' ends."""
        found = np.empty((3, count, len(self._target.rows)))
        for column in range(count):
            roles = {
                role: np.nan_to_num(each[column], posinf=0, neginf=0)
                for role, each in slopes.roles.items()
            }
            for chunk in long_runs(self._fit, self._target):
                mixture = self._mixture(roles, slopes.shapes[:, column, chunk], chunk)
                found[:, column, chunk] = mixture.se, *mixture.interval(alpha)
        return found

    def _mixture(self, slopes: dict[str, Floats], shapes: Floats, chunk: slice) -> NormalMixture:
        fit, rows, groups = self._fit, self._target.rows, self._fit.design.groups
        fixed = {
            r: working.fixed_columns(fit, rows, chunk, r) * s[chunk] for r, s in slopes.items()
        }
        if self._which == "linear":
            fixed["mean"] -= fit.solution.fixed_map.T @ ~fit.reported[:, None]
        gradient, random = gradient_of(fit, fixed, shapes), []
        for role, weights in slopes.items():
            own = [f for f in self._target.factors if groups[f].role == role]
            random += Combination.of_rows(fit, [(rows, weights)], chunk, own).random
        if not random:
            spread, df = spread_of(in_coefficients(fit, gradient), self._denominator)
            variances = (spread**2).sum(axis=1)[None]
            return NormalMixture(np.ones(1), np.zeros((1, 1)), variances, np.fmax(df, 1))
        unseen = {
            f: columns * slopes[groups[f].role][chunk]
            for f, columns in unseen_columns(fit, self._target, chunk).items()
            if groups[f].role in slopes
        }
        return joint_errors(fit, gradient, random, unseen)


def _past_cuts(fit: GeneralizedFit, predictors: dict[str, Floats]) -> Slopes:
    """Those of η less each middle category's two cut points, weighted by their densities."""
    at, cuts = fit.at(predictors), fit.solution.parameters.cut_map.T[:, :, None]
    densities = fit.family.link.slope(at.cuts - at.eta)[:, 0] + 1e-300
    upper = densities[1:] / (densities[1:] + densities[:-1])
    return Slopes({"mean": np.ones_like(upper)}, -upper * cuts[:, 1:] - (1 - upper) * cuts[:, :-1])
