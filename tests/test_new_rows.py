"""New rows in another time zone than the fit's, and tables with no row to predict."""

import datetime
import pickle
import time

import dask.dataframe as dd
import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mlmshrink as mlm

WEEKEND = "y ~ I(day.dt.day_of_week >= 5) + (1 | a)"


def with_days(data, zone="Asia/Tokyo"):
    days = pd.date_range("2024-01-01", periods=10, tz=zone)
    return data.assign(day=days[np.arange(len(data)) * 7 % 10])


def moved(data, zone="UTC"):
    return data.assign(day=data["day"].dt.tz_convert(zone))


def with_offsets(data):
    zones = [datetime.timezone(datetime.timedelta(hours=-hours)) for hours in range(3)]
    days = [day.astimezone(zones[i % 3]) for i, day in enumerate(data["day"])]
    return data.assign(day=pd.Series(days, data.index, object))


FORMS = {
    "pandas": lambda d: d,
    "categories": lambda d: d.astype({"day": "category"}),
    "arrow": pa.Table.from_pandas,
    "arrow dictionary": lambda d: dict(d) | {"day": pa.array(d["day"]).dictionary_encode()},
    "polars": pl.from_pandas,
    "dask": lambda d: dd.from_pandas(d, npartitions=2),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_new_rows_are_put_in_the_fits_zone(data, form):
    data = with_days(data)
    fit, expected = mlm.lmer(WEEKEND, form(data)), mlm.lmer(WEEKEND, data).fittedvalues
    for model in (fit, pickle.loads(pickle.dumps(fit))):
        for new in (form(moved(data)), with_offsets(data)):
            assert_allclose(np.asarray(model.predict(new)), expected)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "UTC", "+05:30"])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + offset(day.dt.day) + (1 | a)",
        "y ~ x + (0 + I(day.dt.day) | a) + (1 | C(day.dt.day_of_week))",
        "y ~ C(day) + group_mean(x, day):z + (1 | a)",
    ],
)
def test_every_part_of_a_formula_has_the_fits_zone(data, formula, zone):
    data = with_days(data, zone)
    fit = pickle.loads(pickle.dumps(mlm.lmer(formula, data)))
    new = moved(data, "America/Lima")
    assert_allclose(fit.predict(new), fit.fittedvalues)
    assert_allclose(
        fit.get_prediction(new[:9]).summary_frame(), fit.get_prediction(data[:9]).summary_frame()
    )


@pytest.fixture
def local_zone():
    if not hasattr(time, "tzset"):
        pytest.skip("The machine's zone cannot be set.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield dateutil.tz.tzlocal()
    time.tzset()


def test_a_zone_without_a_name_is_not_taken_for_utc(data, local_zone):
    data = with_days(data, local_zone)
    fit = mlm.lmer(WEEKEND, data)
    assert_allclose(fit.predict(moved(data)), fit.fittedvalues)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data), fit.fittedvalues)


@pytest.mark.parametrize("formula", [WEEKEND, "y ~ x + (1 | day)"])
def test_a_zone_on_one_side_only_is_refused(data, formula):
    zoned, naive = with_days(data), with_days(data, None)
    for fitted, new, remedy in (
        (zoned, naive, "'Asia/Tokyo'"),
        (zoned, naive.assign(day=naive["day"].dt.date), "'Asia/Tokyo'"),
        (naive, zoned, "None"),
    ):
        fit = pickle.loads(pickle.dumps(mlm.lmer(formula, fitted)))
        with pytest.raises(ValueError, match=rf"'day' holds dates.*tz_localize\({remedy}\)"):
            fit.predict(new)
        assert len(fit.predict(new.assign(day=pd.NaT))) == len(new)


def test_strata_need_a_zone_if_the_fits_had_one(data):
    fit = mlm.lmer("y ~ x + (1 | a)", with_days(data), variance_by="day")
    with pytest.raises(ValueError, match="'day' holds dates without a zone"):
        fit.get_prediction(with_days(data, None)).summary_frame()


def test_partitions_in_different_zones_are_refused(data):
    parts = [with_days(data), moved(with_days(data))]
    table = dd.from_map(lambda i: parts[i], [0, 1], meta=parts[0][:0], enforce_metadata=False)
    with pytest.raises(ValueError, match="'day' is in different time zones"):
        mlm.lmer(WEEKEND, table)


@pytest.mark.parametrize("family", [None, "poisson"])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_an_offset_with_no_row_to_predict(data, family, count):
    data = data.assign(y=np.arange(300) % 5 + data["a"] % 3, time=1.0 + np.arange(300) % 4)
    formula = "y ~ poly(x, 2) + f + offset(np.log(time)) + (1 | a)"
    fit = mlm.glmer(formula, data, family=family) if family else mlm.lmer(formula, data)
    for name in ("time", "x", "f"):
        new = data[:count].assign(**{name: np.nan})
        for result in (fit.predict(new), fit.get_prediction(new).summary_frame()):
            assert result.index.equals(new.index)
            assert result.isna().to_numpy().all()
