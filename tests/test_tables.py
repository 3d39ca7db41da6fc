"""Tables as people load them give the same fit as a clean one."""

import datetime
import decimal
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mlmshrink as mlm

FORMULA = "y ~ center(x) + f + flag + count + (1 | a) + (1 | b)"
CONVERSIONS = {
    "objects": lambda d: d.astype(object),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow dtypes": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "categories": lambda d: d.astype({"f": "category", "a": "category"}),
    "decimals": lambda d: d.assign(x=[None if pd.isna(v) else decimal.Decimal(v) for v in d["x"]]),
    "repeated index": lambda d: d.set_index(np.arange(len(d))[::-1] // 3),
    "multi-index": lambda d: d.set_index(["w", "z"]),
    "polars": lambda d: pl.from_pandas(d.convert_dtypes()),
    "polars categories": lambda d: pl.from_pandas(d.convert_dtypes()).cast({"f": pl.Categorical}),
    "arrow": lambda d: pa.Table.from_pandas(d.convert_dtypes()),
    "arrow dictionary": lambda d: pa.Table.from_pandas(d.astype({"f": "category"})),
    "dict of arrays": lambda d: {name: d[name].to_numpy() for name in d},
    "dict of lists": lambda d: {name: d[name].tolist() for name in d},
}


@pytest.fixture
def gapped(data):
    data = data.assign(flag=(data["z"] > 0).astype(object), count=np.arange(300.0) % 7)
    for row, name in enumerate(["y", "x", "f", "a", "flag", "count"]):
        data[name] = data[name].where(data.index != row, None)
    return data


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_every_kind_of_table(gapped, convert, gaps):
    clean = gapped[6:].astype({"flag": bool, "a": int, "count": int})
    expected, table = mlm.lmer(FORMULA, clean), convert(gapped if gaps else clean)
    fit = mlm.lmer(FORMULA, table)
    pd.testing.assert_series_equal(fit.params, expected.params, rtol=1e-9)
    assert_allclose(fit.predict(table)[-294:], expected.fittedvalues)
    assert ("Rows dropped: 6 with missing values" in str(fit.summary())) == gaps


@pytest.mark.parametrize(
    "label",
    [
        lambda i: 2**62 + i,
        lambda i: -i * 10**9,
        lambda i: 10**30 + i,
        lambda i: decimal.Decimal(10**18 + i),
        lambda i: i / 4,
        lambda i: f"id {i}" if i % 2 else i,
        lambda i: (i, "pair"),
        lambda i: uuid.UUID(int=i),
        lambda i: str(i).encode(),
        lambda i: datetime.date(2020, 1, 1 + i),
        lambda i: pd.Timestamp(2020, 1, 1 + i, tz="UTC"),
        lambda i: pd.Period(str(2000 + i), "Y"),
        lambda i: pd.Interval(i, i + 1),
    ],
)
def test_group_ids_of_any_type(data, label):
    expected = mlm.lmer("y ~ x + (1 | a)", data)
    data["a"] = pd.Series([label(int(i)) for i in data["a"]])
    fit = mlm.lmer("y ~ x + (1 | a)", data)
    assert_allclose(fit.predict(data), expected.fittedvalues)
    assert set(fit.ranef()["a"].index) == set(data["a"])


def test_large_ids_with_gaps_stay_distinct(data):
    ids = [None, *(2**60 + int(i) for i in data["a"][1:])]
    for table in (
        data.assign(a=pd.array(ids, "Int64")),
        dict(data) | {"a": ids},
        pl.from_pandas(data).with_columns(a=pl.Series(ids).cast(pl.Decimal(22, 0))),
        pl.from_pandas(data).with_columns(a=pl.Series(ids)),
    ):
        assert len(mlm.lmer("y ~ x + (1 | a)", table).ranef()["a"]) == 25


def test_rows_go_before_transforms_learn_and_unused_levels_go(data):
    data["f"] = pd.Categorical(data["f"], ["never", "top", "mid", "lo"])
    data.loc[data["f"] == "mid", "w"] = 0
    data.loc[:9, "w"] = np.nan
    before = data.copy()
    fit = mlm.lmer("y ~ scale(x) + f + (1 | a)", data, weights="w")
    assert list(fit.params.index) == ["Intercept", "f[T.lo]", "scale(x)"]
    assert fit.model.exog[:, 2].mean() == pytest.approx(0, abs=1e-12)
    assert fit.fittedvalues.index.equals(data.index[data["w"] > 0])
    zero = (data["w"] == 0).sum()
    assert f"10 with missing values, {zero} with a weight of zero" in str(fit.summary())
    pd.testing.assert_frame_equal(data, before)


def test_text_in_expressions_behaves_as_text(data):
    fit = mlm.lmer("y ~ I(f > 'm') + (1 | I(f + a.astype(str)))", data)
    assert fit.llf == pytest.approx(mlm.lmer("y ~ I(f != 'lo') + (1 | f:a)", data).llf)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (
            ["north", "North ", "south"],
            r"only in case or surrounding spaces: \('North ', 'north'\)",
        ),
        (["north", " ", "south"], "look like missing values: ' '"),
    ],
)
@pytest.mark.parametrize("formula", ["y ~ f + (1 | a)", "y ~ x + (1 | f)"])
def test_doubtful_labels_draw_a_warning(data, labels, message, formula):
    with pytest.warns(UserWarning, match=message) as said:
        mlm.lmer(formula, data.assign(f=labels * 100))
    assert said[0].filename == __file__


def test_few_decimal_commas_draw_a_warning(data):
    with pytest.warns(UserWarning, match="look like numbers"):
        mlm.lmer("y ~ f + (1 | a)", data.assign(f=["0,5", "1,0", "2,0"] * 100))


def test_an_ordered_category_keeps_its_order_in_every_library(data):
    order = ["mid", "top", "lo"]
    arrow = pa.Table.from_pandas(data.astype({"f": pd.CategoricalDtype(order, ordered=True)}))
    for table in (
        arrow,
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
        pl.from_pandas(data).cast({"f": pl.Enum(order)}),
    ):
        assert list(mlm.lmer("y ~ f + (1 | a)", table).params.index[1:]) == ["f[T.top]", "f[T.lo]"]


def test_ids_that_differ_only_in_type_are_noticed(data):
    with pytest.warns(UserWarning, match=r"\(0, '0'\)"):
        mlm.lmer(
            "y ~ x + (1 | a)", data.assign(a=[a if i % 2 else str(a) for i, a in data["a"].items()])
        )
    days = pd.to_datetime(data["a"], unit="D")
    for fitted, new, message in (
        (data["a"].map("{:05}".format), data["a"], "another type"),
        (days, days.dt.tz_localize("UTC"), "with a zone here"),
    ):
        with pytest.raises(ValueError, match=message):
            mlm.lmer("y ~ x + (1 | a)", data.assign(a=fitted)).predict(data.assign(a=new))


def test_plus_and_minus_are_ordinary_labels(data):
    assert mlm.lmer("y ~ f + (1 | a)", data.assign(f=["+", "-"] * 150)).converged


DAYS = pd.date_range("2024-03-28", periods=6)
# Plain values, their type in Arrow, and a predictor made of them.
ARROW_TYPES = {
    "zoned": (DAYS.tz_localize("Europe/Paris"), pa.timestamp("ms", "Europe/Paris"), "v.dt.day"),
    "offset": (DAYS.tz_localize("-05:00"), pa.timestamp("s", "-05:00"), "v.dt.hour + v.dt.day"),
    "naive": (DAYS, pa.timestamp("ns"), "v.dt.day_of_week"),
    "date32": (DAYS, pa.date32(), "v.dt.day_of_week"),
    "date64": (DAYS, pa.date64(), "(v - v.dt.normalize()).dt.days + v.dt.day"),
    "duration": (DAYS - DAYS[0], pa.duration("s"), "v.dt.days"),
    "time": ([datetime.time(hour) for hour in range(6)], pa.time64("us"), "v.astype(str) > '03'"),
    "string_view": (list("fbdace"), pa.string_view(), "v > 'c'"),
    "large_string": (list("fbdace"), pa.large_string(), "v.str.upper()"),
    "binary_view": (
        [letter.encode() for letter in "fbdace"],
        pa.binary_view(),
        "v.str.decode('ascii') > 'c'",
    ),
    "float16": (np.arange(6) / 2, pa.float16(), "v"),
}


def in_arrow(values, arrow_type):
    plain = pa.array(values)
    if str(arrow_type).endswith("_view"):
        # pyarrow 16 cannot cast to a view.
        return pa.array(plain.to_pylist(), arrow_type)
    return plain.cast(arrow_type)


@pytest.mark.parametrize(("values", "arrow_type", "term"), ARROW_TYPES.values(), ids=ARROW_TYPES)
def test_arrow_types_are_read_as_plain_pandas(data, values, arrow_type, term):
    data["v"] = pd.Series(values)[np.arange(300) * 7 % 6].set_axis(data.index).mask(data.index == 3)
    column = in_arrow(data["v"], arrow_type)
    arrow = pa.Table.from_pandas(data.drop(columns="v")).append_column("v", column)
    tables = [arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(arrow)]
    for formula in (f"y ~ I({term}) + (1 | a)", "y ~ C(v) + (1 | a)", "y ~ x + (1 | v)"):
        expected = mlm.lmer(formula, data)
        for table in [*tables, dict(data) | {"v": column}]:
            fit = mlm.lmer(formula, table)
            assert_allclose(fit.params, expected.params)
            assert_allclose(fit.predict(data), expected.predict(data))
            assert_allclose(expected.predict(table), expected.predict(data))


@pytest.mark.parametrize("name", ["zoned", "date32", "duration", "string_view", "float16"])
def test_arrow_dictionaries_of_any_type(data, name):
    values, arrow_type, _ = ARROW_TYPES[name]
    codes, labels = np.arange(300) * 7 % 6, in_arrow(values, arrow_type)
    data["v"] = pd.Series(values)[codes].set_axis(data.index).mask(data.index == 3)
    column = pa.DictionaryArray.from_arrays(pa.array(codes, pa.uint8(), data.index == 3), labels)
    later = pa.DictionaryArray.from_arrays(
        pa.array(5 - codes, pa.uint8(), data.index == 3), in_arrow(values[::-1], arrow_type)
    )[2:]
    expected = mlm.lmer("y ~ C(v) + (1 | a)", data)
    for table in (
        pa.Table.from_pandas(data.drop(columns="v")).append_column("v", column),
        dict(data) | {"v": pa.chunked_array([column[:2], later])},
        data.assign(v=pd.arrays.ArrowExtensionArray(column)),
    ):
        assert_allclose(mlm.lmer("y ~ v + (1 | a)", table).params, expected.params)
        assert_allclose(expected.predict(table), expected.predict(data))


def test_polars_needs_no_pyarrow():
    script = """
import sys; sys.modules["pyarrow"] = None
import datetime, mlmshrink, polars as pl
days = pl.Series([datetime.datetime(2024, 1, 1 + i % 3) for i in range(12)])
table = pl.DataFrame({"y": [i % 3 + i / 20 for i in range(12)], "f": ["p", "q"] * 6})
table = table.with_columns(day=days.dt.replace_time_zone("Asia/Tokyo"))
print(mlmshrink.lmer("y ~ f + (1 | day)", table).ranef()["day"].index[0])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "2024-01-01 00:00:00+09:00\n"


def test_a_column_of_lists_is_refused(data):
    table = pl.from_pandas(data).with_columns(a=pl.concat_list("a", "b"))
    with pytest.raises(ValueError, match="'a' must hold numbers or labels: it holds lists"):
        mlm.lmer("y ~ x + (1 | a)", table)


def test_scalars_and_a_series_are_rows(data):
    data["day"] = DAYS.tz_localize("Europe/Paris")[np.arange(300) % 6]
    fit = mlm.lmer("y ~ x + f + I(day.dt.day) + (x | a)", data)
    row, expected = data.iloc[7], fit.get_prediction(data.iloc[[7]]).summary_frame()
    for one in (row, row.to_dict(), row.to_dict() | {"x": np.array(row["x"])}):
        assert_allclose(fit.get_prediction(one).summary_frame(), expected)
    assert fit.predict(row).index.tolist() == [7]
    assert_allclose(
        fit.predict(row.to_dict() | {"x": [0, 1]}), fit.predict(data.iloc[[7, 7]].assign(x=[0, 1]))
    )
    assert np.isnan(fit.predict(row.to_dict() | {"x": None}).item())
    with pytest.raises(ValueError, match="'f' has the shape"):
        fit.predict(row.to_dict() | {"x": [0, 1], "f": ["lo"]})


@pytest.mark.filterwarnings("error")
def test_pythons_dates_are_the_same_labels_as_arrows(data):
    data["day"] = DAYS.date[np.arange(300) % 6]
    arrow = pa.Table.from_pandas(data)
    for fitted, new in ((data, arrow), (arrow, data), (arrow, data.astype({"day": "category"}))):
        fit = mlm.lmer("y ~ C(day) + (1 | a)", fitted)
        assert_allclose(fit.predict(new), fit.fittedvalues)
