"""Dates as the time of an AR(1) series give the fit of the visits' numbers."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from designs import visits
from numpy.testing import assert_allclose

import mlmshrink as mlm

BERLIN = "Europe/Berlin"
MONTHS = pd.date_range("2023-11-01", periods=14, freq="MS")
HALF_MONTHS_A_DAY = 24 / 365.2425


def simulated(seed, rho, regular=True):
    """Unsorted series of 12 visits, some of them missed."""
    data, rng = visits(seed, regular=regular), np.random.default_rng(seed)
    s, t = data["s"].to_numpy(), data["t"].to_numpy()
    root = np.linalg.cholesky((s[:, None] == s) * (rho ** np.abs(t[:, None] - t) + 1))
    return data.assign(y=data["x"] + root @ rng.normal(size=len(s)))


def run(data):
    return mlm.lmer("y ~ x + (1 | s)", data, correlation=mlm.AR1(time="t", within="s"))


def line(fit):
    return next(line for line in str(fit.summary()).splitlines() if "are AR(1)" in line)


def every(freq, start="2024-03-26", **options):
    return lambda s: pd.date_range(start, periods=14, freq=freq, **options)


def own_start(step, tz=None):
    """Each subject starts on its own day, from the 20th to the 4th, and at its own hour."""

    def times(s):
        start = pd.Timestamp("2024-03-20 04:00") + pd.Timedelta(days=s, hours=s)
        return pd.DatetimeIndex([start + pd.DateOffset(**{step: n}) for n in range(14)], tz=tz)

    return times


def stripped(freq, start="2024-03-26", tz=BERLIN):
    """Local times as a database gives them: in UTC, without a zone."""
    return lambda s: every(freq, start, tz=tz)(s).tz_convert(None)


def midpoints(freq, short="0D"):
    edges = pd.date_range("2023-01-01", periods=15, freq=freq)
    return lambda s: edges[:-1] + (edges[1:] - edges[:-1] - pd.Timedelta(short)) / 2


def objects(times, convert):
    return lambda s: pd.Index([convert(time) for time in times(s)], dtype=object)


# Each subject's times, the span that rho is reported for, and how many steps that is.
SCHEDULES = {
    "month starts": (every("MS"), "month", 1),
    "month ends": (every("ME", unit="s"), "month", 1),
    "business month ends": (every("BME"), "month", 1),
    "second Mondays": (every("WOM-2MON"), "month", 1),
    "zoned quarters": (every("QS", tz=BERLIN), "3 months", 1),
    "put in UTC": (lambda s: MONTHS.tz_localize("Europe/London").tz_convert("UTC"), "month", 1),
    "own day of the month": (own_start("months", BERLIN), "month", 1),
    "stripped month starts": (stripped("MS"), "month", 1),
    "stripped month ends": (stripped("ME"), "month", 1),
    "stripped in London": (stripped("MS", tz="Europe/London"), "month", 1),
    "stripped business months": (stripped("BMS", tz="Australia/Sydney"), "month", 1),
    "stripped days": (stripped("D"), "day", 1),
    "a clock change in the forecast": (stripped("D", "2024-03-20"), "day", 1),
    "stripped weeks": (stripped("W", "2024-09-20", "America/New_York"), "day", 1 / 7),
    "middles of months": (midpoints("MS"), "month", 1),
    "middles of first and last days": (midpoints("MS", "1D"), "month", 1),
    "middle dates": (lambda s: midpoints("MS")(s).normalize(), "month", 1),
    "middles of quarters": (midpoints("QS"), "3 months", 1),
    "middles of years": (midpoints("YS"), "year", 1),
    "1st and 15th": (every("SMS", "2023-11-01"), "day", HALF_MONTHS_A_DAY),
    "15th and last": (every("SME", "2022-11-01", tz=BERLIN), "day", HALF_MONTHS_A_DAY),
    "stripped half months": (stripped("SMS", "2024-01-01"), "day", HALF_MONTHS_A_DAY),
    "5th and 20th": (
        lambda s: MONTHS.shift(4, "D").union(MONTHS.shift(19, "D")), "day", HALF_MONTHS_A_DAY
    ),
    "years": (every("YE", unit="ms"), "year", 1),
    "35 years": (every("35YS", "1690", unit="ns"), "35 years", 1),
    "old dates": (objects(every("100YS", "1200", unit="s"), pd.Timestamp.date), "100 years", 1),
    "periods": (lambda s: pd.period_range("1500Q1", periods=14, freq="Q"), "3 months", 1),
    "days": (every("D"), "day", 1),
    "own days over a clock change": (own_start("days", BERLIN), "day", 1),
    "days with offsets": (
        objects(every("D", tz=BERLIN), lambda t: datetime.datetime.fromisoformat(t.isoformat())),
        "day",
        1,
    ),
    "weeks over a clock change": (every("W", "2024-09-20", tz=BERLIN), "day", 1 / 7),
    "four weeks": (every("28D"), "28 days", 1),
    "half days": (lambda s: every("12h", "2024-03-28 08:00")(s).tz_localize(BERLIN), "12 hours", 1),
    "elapsed half days": (every("12h", "2024-03-28 08:00", tz=BERLIN), "12 hours", 1),
    "25 hours": (every("25h", tz="UTC"), "day", 24 / 25),
    "hours over a clock change": (every("h", "2024-10-26 21:00", tz=BERLIN), "hour", 1),
    "minutes": (every("min"), "minute", 1),
    "durations": (lambda s: pd.timedelta_range(0, periods=14, freq="20ms"), "20 milliseconds", 1),
    "times of day": (objects(every("15min"), pd.Timestamp.time), "15 minutes", 1),
}  # fmt: skip


def dated(data, times):
    each = {s: times(s) for s in range(16)}
    values = [each[s][t] for s, t in zip(data["s"], data["t"], strict=True)]
    return data.assign(t=pd.Series(values, data.index, each[0].dtype))


@pytest.fixture(scope="module", params=[-0.7, 0.6])
def numbered(request):
    """Visits with gaps, their fit, and new rows before, between and after them."""
    data = simulated(3, request.param)
    new = pd.concat([data[:20], data[:4].assign(t=[12, 13, 12, 13])], ignore_index=True)
    fit = run(data[20:])
    assert fit.residual_params["rho"] / request.param > 0.3
    return data[20:], fit, new


@pytest.mark.parametrize(("times", "span", "steps"), SCHEDULES.values(), ids=SCHEDULES)
def test_calendar_steps_are_regular(numbered, times, span, steps):
    data, expected, new = numbered
    fit, rho = pickle.loads(pickle.dumps(run(dated(data, times)))), expected.residual_params["rho"]
    assert fit.llf == pytest.approx(expected.llf, abs=1e-8)
    assert fit.residual_params["rho"] == pytest.approx(rho**steps if rho > 0 else rho)
    assert (f" per {span}" if rho > 0 else " per step of ") in line(fit)
    assert_allclose(fit.marginal_cov(slice(None)), expected.marginal_cov(slice(None)), atol=1e-6)
    assert_allclose(
        fit.get_prediction(dated(new, times), forecast=True).summary_frame(),
        expected.get_prediction(new, forecast=True).summary_frame(),
        atol=1e-6,
    )


@pytest.mark.parametrize("name", ["month ends", "own days over a clock change", "durations"])
def test_polars_and_arrow_count_alike(numbered, name):
    data, expected, new = numbered
    data, times = dated(data, SCHEDULES[name][0]), dated(new, SCHEDULES[name][0])
    arrow = pa.Table.from_pandas(data)
    for table in (arrow, pl.from_arrow(arrow), arrow.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_allclose(
            run(table).predict(times, forecast=True), expected.predict(new, forecast=True)
        )


@pytest.mark.parametrize("name", ["minutes", "35 years"])
def test_intervals_are_those_of_the_numbered_visits(numbered, name):
    data, expected, _ = numbered
    fit = run(dated(data, SCHEDULES[name][0]))
    assert_allclose(fit.profile("rho").conf_int(), expected.profile("rho").conf_int(), atol=1e-5)
    assert_allclose(fit.bootstrap(3, seed=1).draws, expected.bootstrap(3, seed=1).draws, atol=1e-5)


def test_compare_knows_months_for_their_numbers(numbered):
    data = numbered[0]
    small = mlm.lmer("y ~ x", data, correlation=mlm.AR1(time="t", within="s"))
    assert mlm.compare(small, run(dated(data, every("MS"))))["test"].iloc[1] == "mixture"


@pytest.mark.parametrize(("length", "span"), [(60, "minute"), (86400 * 365.2425, "year")])
def test_irregular_times_count_as_elapsed(length, span):
    data = simulated(2, 0.7, regular=False)
    elapsed = (data["t"] * length * 1e3).round().to_numpy().astype("m8[ms]")
    fit = run(data.assign(t=np.datetime64("2020-01-01") + elapsed))
    assert fit.residual_params["rho"] == pytest.approx(run(data).residual_params["rho"], rel=1e-4)
    assert f" per {span}, and " in line(fit)


@pytest.mark.parametrize(
    ("freq", "slip"), [("D", "1h"), ("14D", "1D"), ("SMS", "1D"), ("MS", "1D"), ("MS", "10D")]
)
def test_visits_near_a_calendar_stay_irregular(freq, slip):
    data = dated(simulated(3, 0.6), every(freq))
    data["t"] += pd.Timedelta(slip) * np.random.default_rng(0).integers(2, size=len(data))
    days = (data["t"] - data["t"].min()) / pd.Timedelta(days=1)
    assert run(data).llf == pytest.approx(run(data.assign(t=days)).llf, abs=1e-6)


def test_the_summary_says_when_rho_stops_at_zero():
    data = simulated(3, -0.7)
    fit = run(data.assign(t=data["t"] + np.random.default_rng(0).uniform(0, 0.1, len(data))))
    assert fit.residual_params["rho"] == 0
    assert "rho is zero. It can be negative only if" in str(fit.summary())


def test_a_weekend_is_a_gap_of_three_days(numbered):
    data = dated(numbered[0], every("B"))
    days = run(data.assign(t=data["t"].dt.day_of_year))
    assert_allclose(run(data).residual_params, days.residual_params)


def test_a_forecast_between_the_months():
    data = simulated(3, 0.6)
    row = data.sort_values("t").iloc[[-1]]
    fit, last = run(dated(data, lambda s: MONTHS)), MONTHS[row["t"].item()]
    assert_allclose(
        fit.predict(row.assign(t=last + pd.Timedelta(days=10)), forecast=True),
        run(data).predict(row.assign(t=row["t"] + 10 / 30.436875), forecast=True),
    )
    with pytest.raises(ValueError, match="whole steps of 1 month"):
        run(dated(simulated(3, -0.7), lambda s: MONTHS)).predict(
            row.assign(t=last + pd.Timedelta(days=10)), forecast=True
        )


def test_new_times_must_be_of_the_fits_kind(numbered):
    naive = dated(numbered[0], every("D"))
    zoned = naive.assign(t=naive["t"].dt.tz_localize(BERLIN))
    for fitted, new, remedy in (
        (zoned, naive, r"tz_localize\('Europe/Berlin'\)"),
        (naive, zoned, r"tz_localize\(None\)"),
        (naive, naive.assign(t=naive["t"] - naive["t"].min()), "holds durations here"),
    ):
        with pytest.raises(ValueError, match=f"'t'.*{remedy}"):
            run(fitted).predict(new, forecast=True)
    fit, tokyo = run(zoned), zoned.assign(t=zoned["t"].dt.tz_convert("Asia/Tokyo"))
    assert_allclose(fit.predict(tokyo, forecast=True), zoned["y"])


def test_numbers_keep_their_unit_and_show_their_digits():
    data = simulated(3, 0.6)
    rho, fit = run(data).residual_params["rho"], run(data.assign(t=1.7e9 + 86400 * data["t"]))
    shown = float(line(fit).split("rho = ")[1].split()[0])
    assert shown**86400 == pytest.approx(rho, rel=0.01)
    assert f"{rho:.4g} at the smallest gap of 86400" in line(fit)
    assert f"below 1e-300 per unit, and {rho:.4g}" in line(run(data.assign(t=data["t"] / 1e5)))
