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
from mlmshrink.limits import MAX_STRATA
from mlmshrink.notices import examples, level_text

# A gap is a whole number of steps if it is that to six digits, as times in a file may be.
_DIGITS = 2e-6


@dataclass(frozen=True, kw_only=True)
class AR1:
    """Residuals of one series have the correlation ``rho ** abs(time - other_time)``.

    Parameters
    ----------
    time : str
        A column of numbers, or of dates or durations, which count in days.
    within : str or list of str, optional
        The columns that identify a series. Without any, all rows are one series.
    """

    time: str
    within: str | Sequence[str] = ()


class Wanted(NamedTuple):
    """The columns that the user named."""

    time: str | None
    within: list[str]
    stratum: str | None

    @classmethod
    def of(cls, correlation: Any, variance_by: Any) -> "Wanted | None":
        """From the options of ``lmer``."""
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
        """All of them, which the table must have."""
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
    """What was learnt of those columns.

    Attributes
    ----------
    series, strata
        Their levels. The first has a level for each column of ``within``.
    step, regular
        The smallest gap in any series, and whether every gap is a whole number of those.
    origin
        For dates, the nanoseconds since 1970 from which days are counted.
    """

    time: str | None
    series: pd.Index | None
    step: float
    regular: bool
    origin: int | None
    strata: pd.Index | None

    @property
    def names(self) -> list[str]:
        """Those of the parameters."""
        others = [] if self.strata is None else self.strata[1:]
        name = None if self.strata is None else self.strata.name
        return ["rho"] * (self.time is not None) + [f"ratio({level}|{name})" for level in others]

    def steps(self, gaps: Floats) -> Floats:
        """Gaps of time, counted in steps."""
        return np.rint(gaps / self.step) if self.regular else gaps / self.step

    def rho(self, x: float) -> float:
        """The correlation per unit of time, or if it is negative per step, from its artanh."""
        return float(
            np.exp(-np.log1p(2 / np.expm1(2 * x)) / self.step) if x > 0 else np.tanh(x) + 0.0
        )

    def values(self, psi: Floats) -> list[float]:
        """The parameters as they are reported."""
        return [self.rho(psi[0])] * (self.time is not None) + np.exp(
            2 * (psi[2:] - psi[1])
        ).tolist()


def learn_residuals(
    wanted: Wanted, columns: Mapping[str, Column], count: int
) -> tuple[Residuals, Serial]:
    """Read the columns, which have no gaps."""
    strata, strata_levels = np.zeros(count, int), None
    if wanted.stratum is not None:
        strata, strata_levels = _encode(wanted.stratum, columns)
        _require_strata(wanted.stratum, strata, strata_levels)
    if wanted.time is None:
        serial = Serial(np.zeros(count), np.arange(count), strata)
        return Residuals(None, None, 1.0, False, None, strata_levels), serial

    series, series_levels = np.zeros(count, int), None
    if wanted.within:
        series, series_levels = labels.combinations(
            [_encode(name, columns) for name in wanted.within]
        )
    clock = columns[wanted.time]
    origin = int(_nanoseconds(wanted.time, clock).min()) if clock.kind == "date" else None
    serial = Serial(read_times(wanted.time, clock, origin), series, strata)
    order, gaps = serial.sorted_gaps()
    noise = 4 * np.spacing(np.abs(serial.times).max())
    if not np.isfinite(step := gaps.min()):
        raise ValueError(
            f"No series of {examples(wanted.within)} has two rows, so there is no correlation to "
            "estimate. within= names what is measured repeatedly, such as the subject."
        )
    if len(repeats := order[gaps <= noise]):
        name = (
            ""
            if series_levels is None
            else f" {level_text(series_levels[series[repeats[0]]])!r} of {examples(wanted.within)}"
        )
        raise ValueError(
            f"The series{name} has two rows at {wanted.time} = {clock.values[repeats[0]]}, and "
            f"{len(repeats):,} in all repeat a time. Their correlation would be one. Average them, "
            "or add the column that tells them apart to within=."
        )
    steps = gaps[np.isfinite(gaps)] / step
    regular = (
        np.abs(steps - steps.round()) <= np.minimum((_DIGITS + noise / step) * steps, 0.01)
    ).all()
    return Residuals(
        wanted.time, series_levels, float(step), bool(regular), origin, strata_levels
    ), serial


def read_times(name: str, column: Column, origin: int | None) -> Floats:
    """Numbers, or days since an origin."""
    if column.kind != ("number" if origin is None else "date"):
        raise ValueError(
            f"The time {name!r} must be numbers or dates, as in the fit if there is one, but is of "
            f"the kind {column.kind!r}. Convert it with pd.to_numeric or pd.to_datetime."
        )
    if origin is not None:
        return (_nanoseconds(name, column) - origin) / 86400e9
    if not np.isfinite(times := np.asarray(column.values, dtype=float)).all():
        raise ValueError(f"The time {name!r} has infinite values. Drop or replace those rows.")
    return times


def _nanoseconds(name: str, column: Column) -> Ints:
    values = pd.Series(column.values)
    if isinstance(values.dtype, pd.PeriodDtype):
        raise ValueError(f"The time {name!r} holds periods. Number them with .astype('int64').")
    try:
        stamps = values if values.dtype.kind == "m" else pd.to_datetime(values, utc=True)
        return np.asarray(stamps.dt.as_unit("ns").astype("int64"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The time {name!r} cannot be read ({error}). Give numbers.") from None


def _encode(name: str, columns: Mapping[str, Column]) -> tuple[Ints, pd.Index]:
    codes, levels = labels.encode(columns[name].values)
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
