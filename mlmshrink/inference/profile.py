"""Profiles of the deviance, and the confidence intervals that they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from mlmshrink.confidence import normal_quantile
from mlmshrink.display import Tabular
from mlmshrink.effects import parameters, variance
from mlmshrink.engine.linear.starts import affords_many
from mlmshrink.engine.profiles import constrained
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.solve import by_method
from mlmshrink.fitting.state import Fitted
from mlmshrink.plots.profile import plot_profile
from mlmshrink.progress import progress

_MOST_STEPS = 60
_SAME_HEIGHT = 2e-3
# In steps: where a table stops if the interval does not.
_FAR = 1000


@dataclass
class _Curve:
    """One quantity's profile, with the fields of `Held`."""

    fit: Fitted
    section: constrained.Section
    estimate: float
    step: float
    limits: tuple[float, float]
    shown: Callable[[float], float] = float
    thorough: bool = False
    seen: dict[float, float] = field(default_factory=dict)
    ends: dict[float, tuple[float, float]] = field(default_factory=dict)

    def height(self, value: float) -> float:
        """The root of the rise of the deviance."""
        if value not in self.seen:
            self.seen[value] = self._height(value, self.thorough)
        return self.seen[value]

    @single_threaded_blas()
    def _height(self, value: float, thorough: bool) -> float:
        least = self.fit.solution.value - self.fit.solution.refinement
        with np.errstate(all="ignore"):
            return max(self.section(value, thorough) - least, 0) ** 0.5

    def interval(self, alpha: float) -> tuple[float, float]:
        """Where the profile reaches the normal quantile, or the limits of the parameter."""
        if alpha not in self.ends:
            target, self.seen[self.estimate] = normal_quantile(alpha), 0.0
            self.ends[alpha] = self._end(target, self.limits[0]), self._end(target, self.limits[1])
        return self.ends[alpha]

    def _end(self, target: float, limit: float) -> float:
        """Following one peak stops short where another takes over. Then every point tries all."""
        end = self._crossing(target, self.estimate, limit)
        affordable = affords_many(self.fit.solution.criterion)
        if end == limit or not affordable or self.thorough:
            return end
        if (height := self._height(end, thorough=True)) > target - _SAME_HEIGHT:
            return end
        self.thorough, self.seen = True, {self.estimate: 0.0, end: height}
        return self._crossing(target, end, limit)

    def _crossing(self, target: float, inside: float, limit: float) -> float:
        direction = np.sign(limit - self.estimate)
        reach = abs(inside - self.estimate) + self.step * (target - self.height(inside))
        for _ in range(_MOST_STEPS):
            if inside == limit:
                break
            outside = self.estimate + direction * reach
            outside = limit if reach >= abs(limit - self.estimate) else outside
            if (height := self.height(outside)) >= target:
                xtol = 1e-5 * abs(outside - self.estimate)
                return optimize.brentq(
                    lambda v: self.height(v) - target, inside, outside, xtol=xtol
                )
            inside, reach = outside, reach * min(1.15 * target / max(height, 1e-9), 4)
        return limit


class Profile(Tabular):
    """The ML deviance as a function of each parameter, with the others at their best.

    Points are computed when an interval or a table needs them, and are kept.

    Attributes
    ----------
    estimate : Series
        The maximum likelihood estimates, also for a fit by REML.
    """

    def __init__(self, fit: Fitted, names: str | Sequence[str] | None = None) -> None:
        self._fit = by_method(fit, reml=False)
        everything = parameters.estimates(self._fit)
        self._positions = parameters.positions_of(
            everything.index if names is None else names, everything.index
        )
        self.estimate = everything.iloc[self._positions]
        self._curves: dict[int, _Curve] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_curves": {}}

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals of the level ``1 - alpha``, as ``lower, upper`` by parameter.

        An end that the profile does not reach is the parameter's own limit, such as zero or ±1.
        """
        ends = []
        with progress("Profiling", len(self.estimate)) as advance:
            for number, name in enumerate(self.estimate.index):
                curve = self._curve(number)
                ends.append(sorted(map(curve.shown, curve.interval(alpha))))
                advance(1, name)
        return pd.DataFrame(ends, self.estimate.index, ["lower", "upper"])

    def table(self, alpha: float = 0.01, points: int = 15) -> pd.DataFrame:
        """``parameter, value, zeta`` across each interval of the level ``1 - alpha``.

        ``zeta`` is the signed root of the rise of the deviance. It is a straight line if the
        estimate is normal.
        """
        rows = []
        for number, name in enumerate(self.conf_int(alpha).index):
            curve = self._curve(number)
            ends = np.clip(
                curve.interval(alpha), *curve.estimate + np.array([-_FAR, _FAR]) * curve.step
            )
            values = np.union1d(np.linspace(ends[0], ends[1], points), curve.estimate)
            # Going outwards lets each search start from its neighbour's result.
            for value in sorted(values, key=lambda value: abs(value - curve.estimate)):
                curve.height(value)
            centre = curve.shown(curve.estimate)
            heights = sorted((curve.shown(v), curve.height(v)) for v in values)
            rows += [(name, v, h if v >= centre else -h) for v, h in heights]
        return pd.DataFrame(rows, columns=["parameter", "value", "zeta"])

    def plot(self, alpha: float = 0.05, fig: Any = None) -> Any:
        """Draw a panel for each parameter, with its interval, and return the figure.

        Needs the ``plot`` extra. ``fig`` is a matplotlib figure to draw in.
        """
        return plot_profile(self.table(alpha / 5), self.conf_int(alpha), alpha, fig)

    def _shown(self) -> pd.DataFrame:
        return self.conf_int().assign(estimate=self.estimate.array)[["estimate", "lower", "upper"]]

    def _curve(self, number: int) -> _Curve:
        if number not in self._curves:
            with single_threaded_blas():
                held = _held(self._fit, self._positions[number], self.estimate.iloc[number])
                self._curves[number] = _Curve(self._fit, *held)
        return self._curves[number]


def _held(fit: Fitted, position: int, estimate: float) -> constrained.Held:
    solution, components, p = fit.solution, parameters.components(fit), len(fit.params)
    surface = fit.surface()
    if position < p:
        section, beta = surface.hold_fixed_effect(position), solution.coefficients.values[position]
        if np.isfinite(estimate):
            step = float(np.linalg.norm(solution.coefficients.cov_root[:, position]))
            return constrained.Held(section, beta, step, (-np.inf, np.inf))
        # Under separation the fit stopped at a large value, which stands for infinity.
        if np.isnan(estimate):
            return constrained.Held(lambda *_: -np.inf, 0.0, 1.0, (-np.inf, np.inf))
        limits = (-np.inf, beta) if estimate > 0 else (beta, np.inf)
        return constrained.Held(
            section, beta, abs(beta) / 8, limits, lambda v: estimate if v == beta else v
        )
    if position >= p + len(components):
        return surface.hold_residual(position - p - len(components))
    if (columns := components[position - p].columns)[0] == columns[1]:
        return constrained.hold_sd(surface, columns[0])
    estimate, levels = np.nan_to_num(estimate), solution.layout.column_levels[columns[0]]
    step = (1 - estimate**2 if abs(estimate) < 1 - 1e-12 else 0.01) / np.sqrt(levels)
    return constrained.Held(
        constrained.hold_correlation(surface, columns), estimate, step, (-1.0, 1.0)
    )


@single_threaded_blas()
def icc_intervals(fit: Fitted, at: Any, alpha: float) -> pd.DataFrame:
    """``lower, upper`` for each ICC. The REML profile covers better than ML's with few groups."""
    fit, layout = by_method(fit, reml=fit.has_reml), fit.problem.layout
    (squares, strata), table, ends = variance.rows_at(fit, at), variance.icc(fit, at), []
    surface, squares = fit.surface(strata), squares * variance.of_mean(fit)
    for f, icc in enumerate(table["icc"]):
        inside = np.repeat(fit.problem.nesting[f], layout.widths) & variance.of_mean(fit)
        if np.isnan(icc) or not squares[inside].any():
            ends.append((icc, icc))
            continue
        if np.isinf(fit.problem.mean_inverse_weight):
            ends.append((icc, np.nan))
            continue
        # The profile runs over the root of the odds, which has no upper limit.
        root_odds, levels = (icc / (1 - icc)) ** 0.5, layout.levels[f]
        step = (root_odds + (levels / fit.problem.nobs) ** 0.5) / np.sqrt(2 * levels)
        section = constrained.hold_variance_ratio(surface, squares, inside)
        curve = _Curve(fit, section, root_odds, step, (0.0, 1e5))
        lower, upper = (1 - 1 / (1 + end**2) for end in curve.interval(alpha))
        ends.append((lower, upper))
    return pd.DataFrame(ends, table.index, ["lower", "upper"])
