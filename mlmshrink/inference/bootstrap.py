"""The parametric bootstrap."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.confidence import percentiles
from mlmshrink.display import Tabular
from mlmshrink.effects import parameters, variance
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.replicates import Batch, Simulator
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.simulation import report_failures
from mlmshrink.notices import examples, warn
from mlmshrink.progress import in_parallel

_PART = 25

Statistic = Callable[[Fitted], Any]


@dataclass(frozen=True, repr=False)
class Bootstrap(Tabular):
    """The replicates of a parametric bootstrap.

    Attributes
    ----------
    draws : DataFrame
        A row for each replicate that succeeded, under its number, and a column for each parameter
        or each value of the statistic. A correlation is NaN where a variance is zero, and a
        coefficient is infinite where its replicate is separated.
    estimate : Series
        The same values for the original fit.
    failures : Series
        Why each of the other replicates failed.
    """

    draws: pd.DataFrame
    estimate: pd.Series
    failures: pd.Series
    _icc_draws: pd.DataFrame
    _icc: pd.DataFrame

    @property
    def failed(self) -> int:
        """The number of replicates that failed."""
        return len(self.failures)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Percentile intervals of the level ``1 - alpha``, as ``lower, upper``."""
        return percentiles(self.draws, alpha)

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """Each value's ``estimate``, the ``mean`` and ``sd`` of its draws, and `conf_int`."""
        with np.errstate(invalid="ignore"):
            columns = {"estimate": self.estimate, "mean": self.draws.mean(), "sd": self.draws.std()}
        table = pd.concat([pd.DataFrame(columns), self.conf_int(alpha)], axis=1)
        title = f"{len(self.draws)} replicates, {self.failed} failed"
        return table.rename_axis(columns=title)

    def icc(self, alpha: float = 0.05) -> pd.DataFrame:
        """The fit's ICCs with percentile intervals.

        With few groups these cover too seldom, and the fit's own ``icc(alpha=)`` is better.
        """
        return self._icc.join(percentiles(self._icc_draws, alpha))

    def _shown(self) -> pd.DataFrame:
        return self.summary()


class _Outcome(NamedTuple):
    values: Floats
    icc: Floats
    failures: list[str]


def bootstrap(
    fit: Fitted, count: int, statistic: Statistic | None, seed: Any, n_jobs: int
) -> Bootstrap:
    """Simulate ``count`` responses with new random effects, and fit each."""
    simulator = fit.simulator()
    batches = simulator.batches(count, seed)
    estimate = parameters.estimates(fit) if statistic is None else _as_series(statistic(fit))
    if statistic is not None and len(named := _of_known_groups(fit, statistic, estimate.index)):
        warn(
            f"The statistic depends on the predicted effects of particular groups, in its values "
            f"{examples(named)}. Each replicate draws new groups, so those intervals are about "
            "none of yours. Use sample(), with shrinkage() or poststratify(), or get_prediction()."
        )
    task = partial(_run, simulator, statistic, estimate.index)
    # A user's statistic may be slow, so its batches are shared out in parts.
    size = count if statistic is None else _PART
    jobs = [
        (batch, range(first, min(first + size, batch.size)))
        for batch in batches
        for first in range(0, batch.size, size)
    ]
    outcomes = in_parallel("Bootstrap", task, jobs, [len(part) for _, part in jobs], n_jobs)

    reasons = pd.Series(
        [reason for outcome in outcomes for reason in outcome.failures], dtype=object
    )
    good, icc = (reasons == "").to_numpy(), variance.icc(fit, None)
    report_failures(reasons[~good].tolist(), count)
    draws = pd.DataFrame(
        np.vstack([outcome.values for outcome in outcomes]), columns=estimate.index
    )
    icc_draws = pd.DataFrame(np.vstack([outcome.icc for outcome in outcomes]), columns=icc.index)
    return Bootstrap(draws[good], estimate, reasons[~good], icc_draws[good], icc)


def _of_known_groups(fit: Fitted, statistic: Statistic, names: pd.Index) -> pd.Index:
    """The values that change when the levels swap BLUPs, but for those made of residuals."""

    def probe(swap: int, shuffle: int) -> Floats:
        solution, rows, response = copy(fit.solution), fit.rows, fit.design.response
        # The ramp tells the levels apart where a variance is zero.
        vars(solution)["effects"] = [
            np.roll(b + np.linspace(0, b.std() or 0.01, b.shape[1]), swap, axis=1)
            for b in fit.solution.effects
        ]
        values = rows.values | {response: np.roll(rows.values[response], shuffle, axis=-1)}
        changed = replace(fit, solution=solution, kept_rows=replace(rows, values=values))
        return _aligned(_as_series(statistic(changed)), names).to_numpy()

    try:
        plain, swapped, shuffled = probe(0, 0), probe(1, 0), probe(0, 1)
    except Exception:
        # A statistic may fail on other fits, and its replicates then say so.
        return names[:0]
    same = partial(np.isclose, plain, rtol=1e-9, atol=0, equal_nan=True)
    return names[~same(swapped) & same(shuffled)]


def _as_series(value: Any) -> pd.Series:
    if isinstance(value, pd.DataFrame):
        value = pd.concat(dict(value.items()))
    elif np.ndim(value) > 1:
        value = np.ravel(value)
    series = pd.Series([value], ["statistic"]) if np.isscalar(value) else pd.Series(value)
    try:
        return series.astype(float)
    except (TypeError, ValueError):
        raise ValueError(f"The statistic must return numbers, not {value!r:.80}.") from None


def _aligned(values: pd.Series, names: pd.Index) -> pd.Series:
    if values.index.equals(names):
        return values
    if len(values) != len(names) or not names.is_unique or not names.isin(values.index).all():
        raise ValueError("the statistic's labels differ from those that it has for the fit")
    return values.reindex(names)


@single_threaded_blas()
def _run(
    simulator: Simulator, statistic: Statistic | None, names: pd.Index, job: tuple[Batch, range]
) -> _Outcome:
    fit, (batch, part) = simulator.fit, job
    found = simulator.refit(simulator.draw(deepcopy(batch))[:, part.start : part.stop])
    failures = np.where(found.converged, "", "no convergence").tolist()
    icc = variance.batch_icc(fit, fit.problem.mean_squares, found.roots, found.residual)["icc"]
    if statistic is None:
        roots = fit.problem.random_map @ found.roots
        table = parameters.parameter_table(
            fit, found.beta, roots, found.scales, found.residual_params
        )
        return _Outcome(table.to_numpy(), icc, failures)

    values = np.full((len(part), len(names)), np.nan)
    for member in np.flatnonzero(found.converged):
        try:
            values[member] = _aligned(_as_series(statistic(found.whole(int(member)))), names)
        except Exception as error:
            failures[member] = f"{type(error).__name__}: {error}"
    return _Outcome(values, icc, failures)
