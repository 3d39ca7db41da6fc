"""The columns that give residuals their structure: time, series and stratum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.formula import labels
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Column, Table
from mlmshrink.formula.times import Clock, learn_clock, learn_grid, read_times, span_text
from mlmshrink.limits import MAX_STRATA
from mlmshrink.notices import examples, level_text


@dataclass(frozen=True, kw_only=True)
class AR1:
    """Residuals of one series have the correlation ``rho ** abs(time - other_time)``.

    Parameters
    ----------
    time : str
        A column of numbers, dates, periods or durations. Calendar steps, such as months, are
        regular steps. ``rho`` is per unit for numbers, and otherwise per day or per a span near
        the gaps, which the summary names.
    within : str or list of str, optional
        The columns that identify a series. Without any, all rows are one series.
    """

    time: str
    within: str | Sequence[str] = ()


class ResidualSpec(NamedTuple):
    """The columns that the user named for the residuals' time, series and stratum."""

    time: str | None
    within: list[str]
    stratum: str | None

    @classmethod
    def of(cls, correlation: Any, variance_by: Any) -> "ResidualSpec | None":
        """Read the options of ``lmer``. None stands for independent residuals of one variance."""
        if correlation is None:
            return None if variance_by is None else cls(None, [], variance_by)
        if not isinstance(correlation, AR1):
            raise ValueError(
                "correlation must be mlm.AR1(time='column', within='column'), "
                f"not {correlation!r:.60}."
            )
        within: Any = correlation.within
        listed = (
            list(within) if isinstance(within, list | tuple) else [within] * (within is not None)
        )
        return cls("" if correlation.time is None else correlation.time, listed, variance_by)

    def columns(self, table: Table) -> list[str]:
        """The names of the columns, which the table must have."""
        roles = [
            ("time", self.time),
            *(("within", name) for name in self.within),
            ("variance_by", self.stratum),
        ]
        for role, name in roles:
            if (name is not None or role == "within") and not isinstance(name, str):
                raise ValueError(
                    f"{role}= must be the name of a column, not a {type(name).__name__}."
                )
            if name is not None and name not in table.names:
                raise ValueError(f"{role}=: {unknown_column(name, table.names)}")
        return [name for _, name in roles if name is not None]


class Serial(NamedTuple):
    """Each row's time, series and stratum. -1 is a series or a stratum that the fit did not see."""

    times: Floats
    series: Ints
    strata: Ints

    def sorted_gaps(self) -> tuple[Ints, Floats]:
        """The order by series and time, and in it the time since each row's predecessor."""
        same, gaps = np.diff(self.series), np.diff(self.times)
        if ((same > 0) | ((same == 0) & (gaps >= 0))).all():
            order = np.arange(len(self.times))
        else:
            order = np.lexsort((self.times, self.series))
            same, gaps = np.diff(self.series[order]), np.diff(self.times[order])
        return order, np.r_[np.inf, np.where(same, np.inf, gaps)]


@dataclass(frozen=True)
class Residuals:
    """What the fitted rows say of the residuals' time, series and strata.

    Attributes
    ----------
    series, strata
        The levels of each. ``series`` has an index level for each column of ``within``.
    step, regular
        The smallest gap in any series, and whether every gap is a whole number of those.
        For dates the step is in days, and a calendar step has its mean length.
    clock
        How dates or durations are counted. None for numbers.
    """

    time: str | None
    series: pd.Index | None
    step: float
    regular: bool
    clock: Clock | None
    strata: pd.Index | None

    @property
    def names(self) -> list[str]:
        """The names of the residual structure's parameters."""
        others = [] if self.strata is None else self.strata[1:]
        name = None if self.strata is None else self.strata.name
        return ["rho"] * (self.time is not None) + [f"ratio({level}|{name})" for level in others]

    def steps(self, gaps: Floats) -> Floats:
        """Gaps between fitted times, counted in steps. Rounding evens out the calendar's."""
        return np.rint(gaps / self.step) if self.regular else gaps / self.step

    def steps_between(self, earlier: Floats, later: Floats) -> Floats:
        """The steps between pairs of times that need not lie on the grid."""
        gaps = later - earlier if self.clock is None else self.clock.gaps(earlier, later)
        return np.abs(gaps) / self.step

    @property
    def step_text(self) -> str:
        """The step, for a message."""
        return f"{self.step:g}" if self.clock is None else span_text(self.step)

    @property
    def unit(self) -> float:
        """The time over which a positive correlation is reported."""
        return 1.0 if self.clock is None else self.clock.unit

    def rho(self, x: float) -> float:
        """The correlation per unit of time, or if it is negative per step, from its artanh."""
        if x <= 0:
            return float(np.tanh(x) + 0.0)
        return float(np.exp(-np.log1p(2 / np.expm1(2 * x)) * self.unit / self.step))

    def correlation_text(self, x: float) -> str:
        """The summary's line, from the artanh of the correlation per step."""
        within = "" if self.series is None else f" within {':'.join(self.series.names)}"
        rho, per_step = self.rho(x), np.tanh(x)
        # Next to one, the digits that matter come after the nines.
        digits = 4 if not 0.99 < rho < 1 else 3 - int(np.log10(1 - rho))
        shown = f"rho = {rho:.{digits}g}" if rho or x <= 0 else "rho is below 1e-300"
        line = f"Residuals are AR(1) in {self.time}{within}: {shown}"
        if self.clock is None and self.step == 1:
            return line
        if x < 0:
            return f"{line} per step of {self.step_text}"
        line += " per " + (
            "unit" if self.clock is None else span_text(self.unit).removeprefix("1 ")
        )
        if np.isclose(self.step / self.unit, 1):
            return line
        return f"{line}, and {per_step:.4g} at the smallest gap of {self.step_text}"

    def values(self, psi: Floats) -> list[float]:
        """The parameters as they are reported."""
        return [self.rho(psi[0])] * (self.time is not None) + np.exp(
            2 * (psi[2:] - psi[1])
        ).tolist()

    def psi(self, values: Sequence[float]) -> Floats:
        """The inverse of `values`."""
        rho, *ratios = values if self.time is not None else [0.0, *values]
        if not -1 < rho < 1 or (rho < 0 and not self.regular):
            raise ValueError(
                f"rho must lie between -1 and 1, not at {rho:g}. It can be negative only if all "
                "gaps are multiples of the smallest."
            )
        if min(ratios, default=1) <= 0:
            raise ValueError("The ratios of the residual variances must be positive.")
        per_step = rho ** (self.step / self.unit) if rho > 0 else rho
        return np.r_[np.arctanh(per_step), 0, np.log(ratios) / 2]


def learn_residuals(
    spec: ResidualSpec, columns: Mapping[str, Column], count: int
) -> tuple[Residuals, Serial]:
    """Read the residuals' time, series and stratum from columns that have no gaps."""
    strata, strata_levels = np.zeros(count, int), None
    if spec.stratum is not None:
        strata, strata_levels = _encode(spec.stratum, columns)
        _require_strata(spec.stratum, strata, strata_levels)
    if spec.time is None:
        serial = Serial(np.zeros(count), np.arange(count), strata)
        return Residuals(None, None, 1.0, False, None, strata_levels), serial

    series, series_levels = np.zeros(count, int), None
    if spec.within:
        series, series_levels = labels.combinations(
            [_encode(name, columns) for name in spec.within]
        )
    column = columns[spec.time]
    clock = learn_clock(spec.time, column)
    serial = Serial(read_times(spec.time, column, clock), series, strata)
    order, gaps = serial.sorted_gaps()
    noise = 4 * np.spacing(np.abs(serial.times).max())
    if not len(later := np.flatnonzero(np.isfinite(gaps))):
        raise ValueError(
            f"No series of {examples(spec.within)} has two rows, so there is no correlation to "
            "estimate. within= names what is measured repeatedly, such as the subject."
        )
    if len(repeats := order[gaps <= noise]):
        name = (
            ""
            if series_levels is None
            else f" {level_text(series_levels[series[repeats[0]]])!r} of {examples(spec.within)}"
        )
        raise ValueError(
            f"The series{name} has two rows at {spec.time} = {column.values[repeats[0]]}, and "
            f"{len(repeats):,} in all repeat a time. Their correlation would be one. Average them, "
            "or add the column that tells them apart to within=."
        )
    grid = learn_grid(clock, serial.times[order[later - 1]], serial.times[order[later]], noise)
    return Residuals(spec.time, series_levels, *grid, strata_levels), serial


def _encode(name: str, columns: Mapping[str, Column]) -> tuple[Ints, pd.Index]:
    codes, levels = columns[name].encode()
    labels.question_labels(name, levels)
    return codes, levels.rename(name)


def _require_strata(name: str, codes: Ints, levels: pd.Index) -> None:
    if len(levels) == 1:
        raise ValueError(
            f"{name!r} has only one level in the rows that are used. Drop variance_by=."
        )
    if len(levels) > min(MAX_STRATA, len(codes) // 2):
        raise ValueError(
            f"{name!r} has {len(levels):,} levels in {len(codes):,} rows. variance_by= takes up to "
            f"{MAX_STRATA:,}, with two rows each on average. Merge levels, or use weights=."
        )
