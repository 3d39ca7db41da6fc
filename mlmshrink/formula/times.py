"""Reading the times of a series, and finding the grid that they lie on."""

import datetime
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.formula.table import Column
from mlmshrink.zones import Zone, Zones, plain_zone, time_zone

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
# No clock changes twice within this many days. Morocco's come closest, around Ramadan.
_BETWEEN_CLOCK_CHANGES = 21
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
        What the gaps are measured in: "elapsed" time, "local" time, the months between
        "midpoints", or a key of `_MONTHLY`.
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
        (start, before), (end, after) = self._local(earlier), self._local(later)
        gaps = later - earlier + (after - before) / _SECONDS
        days = np.rint(gaps)
        # Local days that were converted to UTC are an hour off where the clocks changed.
        gaps = np.where(_an_hour_off(gaps), days, gaps)
        if self.counts == "local":
            return gaps
        if self.counts == "midpoints":
            on_grid = _both_midpoints(np.array([start, end]))
        else:
            dates = (start // _SECONDS + np.outer([0, 1], days).astype(int)).astype("M8[D]")
            # They may also have moved to the day before or after.
            moved = ((before == 0) & (start % _SECONDS != 0)).astype(int)
            alike = [_in_months(self.counts, dates + sign * moved) for sign in (-1, 0, 1)]
            on_grid = _near(gaps, days) & np.any(alike, axis=0)
        return np.where(on_grid, _whole_steps(self.counts, gaps), gaps)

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


def _an_hour_off(gaps: Floats) -> Flags:
    days = np.rint(gaps)
    return (days > 0) & _near(np.abs(gaps - days), _HOUR)


def _whole_steps(counts: str, gaps: Floats) -> Floats:
    step = _MONTH / 2 if counts == "half months" else _MONTH
    return np.rint(gaps / step) * step


def _both_midpoints(seconds: Ints) -> Flags:
    """Whether 2 × pairs of times are the middles of months or years, perhaps cut to their dates."""
    times, found = seconds.astype("M8[s]"), []
    for unit in ("M8[M]", "M8[Y]"):
        spans = times.astype(unit)
        off = ((times - spans) - (spans + 1 - times)).astype(np.int64) / (2 * _SECONDS)
        found.append((np.abs(off) <= 1).all(axis=0) & (np.abs(off[1] - off[0]) <= 0.5))
    return np.asarray(np.any(found, axis=0))


def _in_months(counts: str, dates: Dates) -> Flags:
    months = dates.astype("M8[M]")
    return _MONTHLY[counts](dates, months.astype("M8[D]"), (months + 1).astype("M8[D]") - 1)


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


def _same_day_of_half(dates: Dates, first: Dates, last: Dates) -> Flags:
    """Such as the 5th and the 20th. The 15th goes with the 1st, and with the last day."""
    day = np.where(dates == last, 30, (dates - first).astype(int) + 1)
    halves = (np.abs(day[1] - day[0]) == 15) | np.isin(day, (1, 15)).all(axis=0)
    return np.asarray(halves | _same_day(dates, first, last))


# Whether 2 × pairs of dates have one place in their months, given those months' ends.
_MONTHLY = {
    "months": _same_day,
    "months by business day": _same_business_day,
    "months by weekday": _same_weekday,
    "half months": _same_day_of_half,
}


class Grid(NamedTuple):
    """The smallest gap, whether every gap is a whole number of those, and the clock, if any."""

    step: float
    regular: bool
    clock: Clock | None


def learn_grid(clock: Clock | None, earlier: Floats, later: Floats, noise: float) -> Grid:
    """The grid of some pairs of successive times, each of which is rounded by ``noise``.

    Calendars must fit exactly. A tolerance wide enough for half months, of 13 to 17 days, would
    also move irregular visits onto a grid.
    """
    gaps: Floats = later - earlier
    regular = _is_regular(gaps, noise)
    if clock is None:
        return Grid(float(gaps.min()), regular, None)
    wanders = clock.zone is None and _hour_wanders(earlier, later)
    for counts in [] if wanders else _calendars(clock, gaps, regular):
        calendar = replace(clock, counts=counts)
        counted = calendar.gaps(earlier, later)
        if counts != "local":
            fits = bool(_near(counted, _whole_steps(counts, counted)).all())
        else:
            # Steps of 25 hours are not days.
            fits = not regular or bool(_near(counted, gaps).all())
        if fits and counted.min() > _SHORTEST_LOCAL_STEP and _is_regular(counted, noise):
            clock, gaps, regular = calendar, counted, True
            break
    return Grid(float(gaps.min()), regular, replace(clock, unit=_unit(gaps, regular)))


def _calendars(clock: Clock, gaps: Floats, regular: bool) -> list[str]:
    """The ways of counting to try, in order, before elapsed time."""
    shortest = float(gaps.min())
    # Without a zone, a clock change shows only in steps of whole days.
    daily = clock.kind == "dates without a zone" and shortest > 1 - 1.5 * _HOUR
    local = ["local"] * (clock.zone is not None or daily)
    if clock.kind == "durations" or shortest < 12:
        return local
    # For a few visits, every fourth Monday is also the same Monday of each month, and every
    # 15th day the same day of each half month.
    if shortest < 3 * 7:
        return local + ["half months"] * (not regular)
    monthly = ["months", "months by business day", "midpoints"]
    return monthly + local + ["months by weekday"] * (not regular)


def _hour_wanders(earlier: Floats, later: Floats) -> bool:
    """Whether a series' time of day moves by an hour more often than clocks change."""
    series = np.cumsum(np.r_[False, earlier[1:] != later[:-1]])
    moves = np.flatnonzero(_an_hour_off(later - earlier))
    soon = later[moves[1:]] - earlier[moves[:-1]] < _BETWEEN_CLOCK_CHANGES
    return bool((soon & (np.diff(series[moves]) == 0)).any())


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
        raise _other_kind(f"The time {name!r}", kind, clock.kind, clock.zone)
    # Whole days are kept apart, since 64 bits of nanoseconds span only 292 years.
    days, rest = np.divmod(ticks, _NANOSECONDS // tick)
    carried, rest = np.divmod(rest * tick - clock.origin % _NANOSECONDS, _NANOSECONDS)
    return np.asarray(days + carried - clock.origin // _NANOSECONDS + rest / _NANOSECONDS)


def _other_kind(what: str, kind: str, fitted: str, zone: Zone | None) -> ValueError:
    remedy = _REMEDIES[fitted].format(zone=repr(zone) if isinstance(zone, str) else "")
    return ValueError(f"{what} holds {kind} here, but held {fitted} in the fit. {remedy}.")


def zone_of(name: str, column: Column) -> Zones:
    """The zone of a column without gaps, by name, unless it has several or holds no dates."""
    values = _dates_or_categories(column)
    if values.dtype.kind == "M":
        return {name: values.tz}
    naive = values.dtype == object and all(
        isinstance(value, datetime.date) and getattr(value, "tzinfo", None) is None
        for value in values.unique()
    )
    return {name: None} if naive else {}


def in_zone(name: str, column: Column, zone: datetime.tzinfo | None) -> Column:
    """A column without gaps in the fit's zone, on which its days and hours depend."""
    if not column.dated or not len(column.values):
        return column
    values = _dates_or_categories(column)
    if values.dtype == object and isinstance(values[0], datetime.date):
        values = _from_objects(name, values)
    if values.dtype.kind != "M":
        return column
    if (values.tz is None) != (zone is None):
        kinds = ["dates with a zone", "dates without a zone"]
        here, fitted = kinds if zone is None else kinds[::-1]
        raise _other_kind(
            f"Column {name!r}", here, fitted, None if zone is None else plain_zone(zone)
        )
    if zone is None:
        return column
    values = values.tz_convert(zone)
    if column.kind == "category":
        return Column(column.values.rename_categories(values), "category", dated=True)
    return Column(values.array, "date")


def _dates_or_categories(column: Column) -> pd.Index:
    return column.values.categories if column.kind == "category" else pd.Index(column.values)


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
            f"Column {name!r} has dates with a zone and dates without. Give all of them one."
        )
    utc = np.array([stamp.asm8 for stamp in stamps], "M8[us]")
    return pd.DatetimeIndex(utc[codes], tz="UTC" if zoned.pop() else None)
