"""Reading the times of a series, and finding the grid that they lie on."""

import datetime
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.formula.table import Column
from mlmshrink.zones import Zone, plain_zone, time_zone

Dates = NDArray[np.datetime64]

# A gap is a whole number of steps if it is that to six digits, as times in a file may be.
_DIGITS = 2e-6
_SECONDS = 86_400
_NANOSECONDS = _SECONDS * 10**9
# Lengths in days. A month and a year have their Gregorian means.
_MONTH, _HOUR = 365.2425 / 12, 1 / 24
_UNITS = {
    "year": 12 * _MONTH,
    "month": _MONTH,
    "day": 1.0,
    "hour": _HOUR,
    "minute": _HOUR / 60,
    "second": 1 / _SECONDS,
    "millisecond": 1e-3 / _SECONDS,
    "microsecond": 1e-6 / _SECONDS,
    "nanosecond": 1e-9 / _SECONDS,
}
# A clock change must be under half a step, so that elapsed time rounds to the right count.
_SHORTEST_LOCAL_STEP = 2.5 * _HOUR
# With typical gaps from a day up to this many, a correlation per day reads well.
_DAILY_UP_TO = 27.5
# So does one per step, with typical gaps of up to this many steps.
_FEW_STEPS = 10

_REMEDIES = {
    "dates without a zone": "Convert it with pd.to_datetime, or drop its zone with "
    ".dt.tz_localize(None)",
    "dates with a zone": "Say which zone it is in, with .dt.tz_localize({zone})",
    "periods": "Convert it with .dt.to_period()",
    "durations": "Subtract the start, or convert it with pd.to_timedelta",
}


@dataclass(frozen=True)
class Clock:
    """How dates, periods or durations are counted. Times are the days elapsed since an origin.

    Attributes
    ----------
    origin
        In nanoseconds since 1970.
    kind
        What the column held, or None in a fit from a release that did not record it.
    zone
        That of the dates, if they have one.
    counts
        What the gaps are measured in: "elapsed" time, "local" time, or a key of `_MONTHLY`.
    unit
        The days over which a positive correlation is reported.
    """

    origin: int
    kind: str | None
    zone: Zone | None = None
    counts: str = "elapsed"
    unit: float = 1.0

    def gaps(self, earlier: Floats, later: Floats) -> Floats:
        """The days between pairs of times, with all calendar days and all months equally long."""
        if self.counts == "elapsed":
            return later - earlier
        (start, before), (_, after) = self._local(earlier), self._local(later)
        gaps = later - earlier + (after - before) / _SECONDS
        days = np.rint(gaps)
        if self.zone is not None:
            # Local days that were converted to UTC are an hour off where the clocks changed.
            gaps = np.where((days > 0) & _near(np.abs(gaps - days), _HOUR), days, gaps)
        if self.counts in _MONTHLY:
            dates = (start // _SECONDS + np.outer([0, 1], days).astype(int)).astype("M8[D]")
            months = dates.astype("M8[M]")
            first, last = months.astype("M8[D]"), (months + 1).astype("M8[D]") - 1
            monthly = _near(gaps, days) & _MONTHLY[self.counts](dates, first, last)
            gaps = np.where(monthly, np.rint(days / _MONTH) * _MONTH, gaps)
        return gaps

    def _local(self, times: Floats) -> tuple[Ints, Ints]:
        """The local time in seconds since 1970, and the seconds by which it is ahead of UTC."""
        utc = self.origin // 10**9 + np.rint(times * _SECONDS).astype(np.int64)
        if self.zone is None:
            return utc, np.zeros_like(utc)
        stamps = pd.DatetimeIndex(utc.astype("M8[s]"), tz="UTC").tz_convert(time_zone(self.zone))
        local = stamps.tz_localize(None).to_numpy().astype(np.int64)
        return local, local - utc


def _near(days: Floats, others: Floats | float) -> Flags:
    return np.abs(days - others) < 1e-3 / _SECONDS


def _same_day(dates: Dates, first: Dates, last: Dates) -> Flags:
    """The 30th falls on the last day of February, and so does the 31st."""
    day = dates - first
    return np.asarray((day[0] == day[1]) | ((dates == last) & (day <= day[::-1])).any(axis=0))


def _same_business_day(dates: Dates, first: Dates, last: Dates) -> Flags:
    """The first or the last day that is not at a weekend."""
    edges = np.array([np.busday_offset(first, 0, "forward"), np.busday_offset(last, 0, "backward")])
    return np.asarray((dates == edges).all(axis=1).any(axis=0))


def _same_weekday(dates: Dates, first: Dates, last: Dates) -> Flags:
    """Such as the second Monday, or the last Friday."""
    week, left = (dates - first).astype(int) // 7, (last - dates).astype(int)
    same_week = (week[0] == week[1]) | (left < 7).all(axis=0)
    return np.asarray(same_week & ((dates[1] - dates[0]).astype(int) % 7 == 0))


# Whether 2 × pairs of dates have one place in their months, given those months' ends.
_MONTHLY = {
    "months": _same_day,
    "months by business day": _same_business_day,
    "months by weekday": _same_weekday,
}


class Grid(NamedTuple):
    """The smallest gap, whether every gap is a whole number of those, and the clock, if any."""

    step: float
    regular: bool
    clock: Clock | None


def learn_grid(clock: Clock | None, earlier: Floats, later: Floats, noise: float) -> Grid:
    """The grid of some pairs of successive times, each of which is rounded by ``noise``."""
    gaps: Floats = later - earlier
    regular = _is_regular(gaps, noise)
    if clock is None:
        return Grid(float(gaps.min()), regular, None)
    for counts in _calendars(clock, gaps, regular):
        calendar = replace(clock, counts=counts)
        counted = calendar.gaps(earlier, later)
        if counts in _MONTHLY:
            fits = bool(_near(counted, np.rint(counted / _MONTH) * _MONTH).all())
        else:
            # Steps of 25 hours are not days.
            fits = not regular or bool(_near(counted, gaps).all())
        if fits and counted.min() > _SHORTEST_LOCAL_STEP and _is_regular(counted, noise):
            clock, gaps, regular = calendar, counted, True
            break
    return Grid(float(gaps.min()), regular, replace(clock, unit=_unit(gaps, regular)))


def _calendars(clock: Clock, gaps: Floats, regular: bool) -> list[str]:
    """The ways of counting to try, in order, before elapsed time."""
    local = ["local"] * (clock.zone is not None)
    if clock.kind == "durations" or gaps.min() < 3 * 7:
        return local
    # For a few visits, every fourth Monday is also the same Monday of each month.
    return ["months", "months by business day", *local] + ["months by weekday"] * (not regular)


def _is_regular(gaps: Floats, noise: float) -> bool:
    steps = gaps / gaps.min()
    tolerance = np.minimum((_DIGITS + noise / gaps.min()) * steps, 0.01)
    return bool((np.abs(steps - steps.round()) <= tolerance).all())


def _unit(gaps: Floats, regular: bool) -> float:
    """A day or the step if either is near the typical gap, or else the nearest named unit."""
    typical, step = float(np.median(gaps)), float(gaps.min())
    if 1 - _DIGITS < typical < _DAILY_UP_TO:
        return 1.0
    if regular and typical <= _FEW_STEPS * step:
        return step
    return min(_UNITS.values(), key=lambda length: abs(np.log(typical / length)))


def span_text(days: float) -> str:
    """A length of time in words, such as "1 day", "3 months" or "15 minutes"."""
    counts = [(days / length, name) for name, length in _UNITS.items() if days > 0.999 * length]
    whole = [(n, name) for n, name in counts if n < 1000 and abs(n - round(n)) < 1e-4]
    count, name = (whole or counts)[0]
    return f"{count:.4g} {name}" + "s" * (f"{count:.4g}" != "1")


def learn_clock(name: str, column: Column) -> Clock | None:
    """A clock that counts elapsed time from a column's earliest value, or None for numbers."""
    if column.kind != "date":
        return None
    ticks, tick, kind, zone = _ticks(name, column)
    return Clock(int(ticks.min()) * tick, kind, zone)


def read_times(name: str, column: Column, clock: Clock | None) -> Floats:
    """A column without gaps as numbers, or as the days since a clock's origin."""
    if not len(column.values):
        return np.zeros(0)
    if column.kind != ("number" if clock is None else "date"):
        raise ValueError(
            f"The time {name!r} must be numbers or dates, as in the fit if there is one, but is of "
            f"the kind {column.kind!r}. Convert it with pd.to_numeric or pd.to_datetime."
        )
    if clock is None:
        if not np.isfinite(times := np.asarray(column.values, dtype=float)).all():
            raise ValueError(f"The time {name!r} has infinite values. Drop or replace those rows.")
        return times
    ticks, tick, kind, _ = _ticks(name, column)
    if clock.kind is not None and kind != clock.kind:
        zone = repr(clock.zone) if isinstance(clock.zone, str) else ""
        raise ValueError(
            f"The time {name!r} holds {kind} here, but held {clock.kind} in the fit. "
            f"{_REMEDIES[clock.kind].format(zone=zone)}."
        )
    # Whole days are kept apart, since 64 bits of nanoseconds span only 292 years.
    days, rest = np.divmod(ticks, _NANOSECONDS // tick)
    carried, rest = np.divmod(rest * tick - clock.origin % _NANOSECONDS, _NANOSECONDS)
    return np.asarray(days + carried - clock.origin // _NANOSECONDS + rest / _NANOSECONDS)


def _ticks(name: str, column: Column) -> tuple[Ints, int, str, Zone | None]:
    """Ticks since 1970 in UTC, the nanoseconds in a tick, the kind of values, and their zone."""
    values = pd.Index(column.values)
    if isinstance(values, pd.PeriodIndex):
        return values.asfreq("us", how="start").asi8, 1000, "periods", None
    if values.dtype == object:
        values = _from_objects(name, values)
    tick = int(np.timedelta64(1, values.unit) // np.timedelta64(1, "ns"))
    if isinstance(values, pd.TimedeltaIndex):
        return values.asi8, tick, "durations", None
    if values.tz is None:
        return values.asi8, tick, "dates without a zone", None
    return values.asi8, tick, "dates with a zone", plain_zone(values.tz)


def _from_objects(name: str, values: pd.Index) -> pd.Index:
    """Python's dates, times of day, and times in several zones, which are put in UTC."""
    codes, distinct = pd.factorize(values.to_numpy())
    try:
        if isinstance(distinct[0], datetime.time):
            return pd.to_timedelta([value.isoformat() for value in distinct])[codes]
        stamps = [pd.Timestamp(value) for value in distinct]
    except (TypeError, ValueError) as error:
        raise ValueError(f"The time {name!r} cannot be read ({error}). Give numbers.") from None
    if len(zoned := {stamp.tz is not None for stamp in stamps}) > 1:
        raise ValueError(
            f"The time {name!r} has dates with a zone and dates without. Give all of them one."
        )
    utc = np.array([stamp.asm8 for stamp in stamps], "M8[us]")
    return pd.DatetimeIndex(utc[codes], tz="UTC" if zoned.pop() else None)
