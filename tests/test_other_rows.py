"""Terms that take something from other rows: remembered where possible, and otherwise refused."""

import datetime
import io
import pickletools
from dataclasses import replace

import cloudpickle
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mlmshrink as mlm
from mlmshrink.formula.summaries import Memory

SCOPE = {
    "np": np,
    "pd": pd,
    "stats": stats,
    "centred": lambda x: x - x.mean(),
    "capped": lambda x: x.clip(upper=x.quantile(0.999)),
    "softplus": lambda x: np.log1p(np.exp(x.astype("float32"))),
    "start": pd.Timestamp("2024-01-01"),
}

SUMMARIES = [
    "I(x - x.mean())",
    "I((x - np.mean(x)) / x.std(ddof=0))",
    "I(x - np.nanmean(x) + x.values.mean() * z)",
    "I(x > x.quantile(.9))",
    "I(x / max(x) + z / len(x))",
    "I(x / (x**2).sum())",
    "I(x - x[f == 'top'].mean())",
    "I(x - x.iloc[0])",
    "I((x - mean(x)) / sd(x) + z * median(x) / var(x))",
    "I((day - day.min()).dt.days)",
    "I((zoned - zoned.median()).dt.days + zoned.min().hour)",
    "I((arrow - arrow.min()).dt.days)",
    "I((day - start) / (day - start).max())",
    "I((month - month.min()).map(lambda step: step.n))",
    "I(date.map(lambda d: (d - date.min()).days))",
    "C(x > x.median(), Sum)",
    "I(f == f.mode()[0])",
    "np.digitize(x, np.percentile(x, [30, 60]))",
    "pd.cut(x, x.quantile([0, .5, 1]), include_lowest=True)",
    "I(x - f.map(x.groupby(f).mean()))",
    "I(np.ones(len(x)) * x.mean() * z)",
    "I(x / center(x).std() + scale(z))",
    "poly(x - x.min(), 2)",
    "bs(x / x.max(), df=4)",
    "scale(x, center=median(x), scale=sd(z))",
    "np.array([v - x.mean() for v in x])",
    "offset(log(w / w.mean()))",
    "(0 + I(x - x.mean()) | b)",
    "(1 | np.floor(3 * (x - x.min())))",
    "group_center(x - x.min(), b)",
]
LOCAL = [
    "x.clip(0, 1)",
    "softplus(x)",
    "I(day.dt.day_of_week)",
    "I(arrow.dt.day)",
    "bs(x, df=4, lower_bound=x.min() - 1)",
    "f.str.upper()",
    "f.map({'lo': 1, 'mid': 2, 'top': 4})",
    "b.map(dict(enumerate(range(8)))).astype(str)",
    "I(ranked > 'lo')",
    "pd.cut(x, [-9, 0, 9])",
    "offset(np.full(len(x), 2.0))",
    "offset(np.ones(x.shape))",
    "np.mean([x, z], axis=0)",
    "np.log(x[x > 0]).reindex(x.index, fill_value=0)",
    "x.apply(lambda v: max(v, 0))",
    "stats.norm.cdf(x)",
]
OTHERS = [
    "x.rank()",
    "x.cumsum()",
    "x.shift(fill_value=0)",
    "x.groupby(b).transform('mean')",
    "f.astype('category').cat.codes",
    "I(ranked.cat.codes)",
    "pd.qcut(x, 3)",
    "pd.cut(x, 3, labels=False)",
    "stats.zscore(x)",
    "centred(x)",
    "capped(x)",
    "np.arange(len(x))",
    "center(x.rank())",
    "I(centred(day).dt.days)",
]


@pytest.fixture
def table(data):
    day = SCOPE["start"] + pd.to_timedelta(np.arange(300) ** 2 % 211, "D")
    return data.assign(
        day=day,
        zoned=day.tz_localize("Europe/Paris"),
        month=day.to_period("M"),
        date=day.date,
        arrow=pd.array(day.date, "date32[pyarrow]"),
        ranked=pd.Categorical(data["f"], ordered=True),
    )


def fitted(term, table):
    return mlm.lmer(f"y ~ {term} + (1 | a)", table, eval_env=SCOPE)


def reopened(fit):
    fit.save(file := io.BytesIO(), remove_data=True)
    return mlm.load(io.BytesIO(file.getvalue()))


def without_memory(fit):
    """The fit as 0.2.0 saved it."""
    variables = fit._fit.design.variables
    for code, own in variables.items():
        variables[code] = replace(own, states=own.states[Memory.of(own.states) is not None :])
    return fit


@pytest.mark.parametrize("term", SUMMARIES + LOCAL)
def test_fitted_rows_keep_their_values_among_others(table, term):
    table.loc[1, "y"] = np.nan
    fit = fitted(term, table)
    for rows in ([7], [250, 9, 31]):
        assert_allclose(reopened(fit).predict(table.loc[rows]), fit.fittedvalues[rows], rtol=1e-6)
    states = cloudpickle.dumps([own.states for own in fit._fit.design.variables.values()])
    assert not any("pandas" in str(name) for _, name, _ in pickletools.genops(states))


@pytest.mark.parametrize("term", OTHERS)
def test_what_cannot_be_remembered_is_fitted_but_refused_for_new_rows(table, term):
    fit = fitted(term, table)
    scope = SCOPE | dict(table.items()) | {"I": lambda v: v, "center": SCOPE["centred"]}
    assert fit.llf == pytest.approx(fitted("own", table.assign(own=eval(term, scope))).llf)
    fit = reopened(fitted(f"{term} + I(z > 0)", table))
    for call in (lambda: fit.predict(table[:1]), lambda: fit.marginal_means("z")):
        with pytest.raises(ValueError, match=r"depends on other rows.*as a column") as raised:
            call()
        assert str(raised.value).startswith(term)


def test_a_refused_grouping_is_not_needed_for_the_fixed_part(table):
    fit = fitted("x + (1 | pd.qcut(y + z, 9))", table)
    assert_allclose(fit.predict(table[:2], random=False), fit.predict(random=False)[:2])
    with pytest.raises(ValueError, match="qcut"):
        fit.predict(table[:2])


@pytest.mark.parametrize("term", [*SUMMARIES[:10], *OTHERS[:5], *OTHERS[7:]])
def test_an_older_fit_never_learns_from_new_rows(table, term):
    fit = without_memory(fitted(term, table))
    for new in (table[:1], table[:40]):
        with pytest.raises(ValueError, match="Fit the model again"):
            fit.predict(new)


@pytest.mark.parametrize("term", LOCAL)
def test_an_older_fit_predicts_with_local_terms(table, term):
    fit = without_memory(fitted(term, table))
    assert_allclose(fit.predict(table[3:4]), fit.fittedvalues[3:4], rtol=1e-6)


def test_centring_does_not_change_marginal_means(table):
    centred, plain = fitted("f * I((x - mean(x)) / sd(x))", table), fitted("f * x", table)
    for at in (None, {"x": [1, 3]}):
        assert_allclose(centred.marginal_means("f", at=at), plain.marginal_means("f", at=at), 1e-4)


def test_a_users_variable_may_have_the_name_of_a_summary(table):
    scope = {"mean": 2.0, "sd": 4.0, "group_mean": {"lo": 0, "mid": 1, "top": 5}}
    model = mlm.LinearMixedModel(
        "y ~ I((x - mean) / sd + f.map(group_mean)) + (1 | a)", table, eval_env=scope
    )
    assert_allclose(model.exog[:, 1], (table["x"] - 2) / 4 + table["f"].map(scope["group_mean"]))


@pytest.mark.parametrize("term", ["I(x - x.mean())", "x.rank()", "group_center(x, a)", "x.abs()"])
def test_many_responses_with_gaps_are_single_fits(table, term):
    table["gapped"] = table["y"].where(table["x"] < 1)
    many = mlm.lmer_many(f"~ {term} + (1 | a)", table, ["y", "gapped"])
    single = mlm.lmer(f"gapped ~ {term} + (1 | a)", table)
    assert_allclose(many.coef_table().loc["gapped", "estimate"], single.params, rtol=1e-5)


BOTH = "y ~ f + group_center(x, {0}) + group_mean(x, {0}) + (group_center(x, {0}) | a)"


def by_hand(table, groups="a"):
    mean = table.groupby(groups.split(", "))["x"].transform("mean")
    table = table.assign(within=table["x"] - mean, between=mean)
    return mlm.lmer("y ~ f + within + between + (within | a)", table)


@pytest.mark.parametrize("groups", ["a", "ranked", "zoned", "month", "date", "b, f"])
@pytest.mark.parametrize("lazy", [False, True])
def test_group_means_are_those_of_pandas(table, groups, lazy):
    table["ranked"] = table["b"].astype("category")
    table["zoned"] = table["zoned"].dt.floor("10D")
    table["date"] = table["zoned"].dt.date
    with dask.config.set({"dataframe.convert-string": False}):
        fit = mlm.lmer(BOTH.format(groups), dd.from_pandas(table, 4) if lazy else table)
    expected = by_hand(table, groups)
    assert_allclose(fit.params, expected.params, rtol=1e-5)
    assert_allclose(reopened(fit).predict(table[5:6]), expected.fittedvalues[5:6], rtol=1e-5)
    assert_allclose(fit.marginal_means("f"), expected.marginal_means("f"), rtol=1e-4)


def test_an_unseen_level_has_the_mean_of_its_own_rows(table):
    fit, expected = mlm.lmer(BOTH.format("a"), table), by_hand(table)
    new = pd.DataFrame({"a": [99, 0, 99], "x": [1.0, 2, 5], "f": "lo"})
    mean = np.array([3, table["x"][table["a"] == 0].mean(), 3])
    for random in (True, False):
        values = expected.predict(new.assign(within=new["x"] - mean, between=mean), random=random)
        assert_allclose(fit.predict(new, random=random), values, rtol=1e-6)
    assert_allclose(fit.predict(dd.from_pandas(table, 7)).compute(), fit.fittedvalues)
    with pytest.raises(ValueError, match="did not see 99"):
        fit.predict(dd.from_pandas(new, 2)).compute()
    with pytest.raises(ValueError, match="another type"):
        fit.predict(new.astype({"a": str}), random=False)


def test_without_its_groups_a_group_mean_is_the_overall_mean(table):
    fit, expected, mean = mlm.lmer(BOTH.format("a"), table), by_hand(table), table["x"].mean()
    new = pd.DataFrame({"x": [1.0, 2], "f": "lo"})
    held = new.assign(within=new["x"] - mean, between=mean)
    assert_allclose(fit.predict(new, random=False), expected.predict(held, random=False), 1e-6)
    assert_allclose(fit.icc(at={"x": 2}), expected.icc(at={"within": 2 - mean}), 1e-5)
    means = expected.marginal_means("f", at={"within": 2 - mean})
    assert_allclose(fit.marginal_means("f", at={"x": 2}), means, 1e-4)
    with pytest.raises(ValueError, match="no column 'a'"):
        fit.predict(new)


def test_groups_that_are_a_fixed_factor_keep_their_means(table):
    means = fitted("f + group_center(x, f)", table).marginal_means("f")
    assert_allclose(means, fitted("f + x", table).marginal_means("f"), rtol=1e-4)


@pytest.mark.parametrize(
    ("term", "message"),
    [("group_mean(f, a)", "one numeric column"), ("group_center(x, 'a')", "without quotes")],
)
def test_group_means_refuse_other_arguments(table, term, message):
    with pytest.raises(ValueError, match=message):
        fitted(term, table)


@pytest.mark.parametrize(
    ("convert", "term"),
    [
        (lambda d: d, "(t - start) / pd.Timedelta(days=1)"),
        (lambda d: d.dt.as_unit("s"), "(t - t.min()).dt.total_seconds() / 86400"),
        (lambda d: d.dt.tz_localize("Asia/Tokyo"), "(t - t.min()) / pd.Timedelta(days=1)"),
        (lambda d: d - SCOPE["start"], "t.dt.total_seconds() / 86400"),
        (lambda d: d.dt.date, "t.map(lambda d: d.toordinal()) - start.toordinal()"),
        (lambda d: d.dt.date.astype("date32[pyarrow]"), "t.dt.day - 1"),
        (lambda d: d.dt.to_period("D"), "t.dt.day_of_year - 1"),
        (lambda d: d.map(lambda t: datetime.time(0, t.day - 1)), "t.map(lambda t: t.minute)"),
    ],
)
def test_dates_and_durations_are_held_at_their_mean(data, convert, term):
    days = np.tile([0, 1, 2, 3, 24], 60)
    data = data.assign(days=days, t=convert(pd.Series(SCOPE["start"] + pd.to_timedelta(days, "D"))))
    expected = fitted("f * days", data).marginal_means("f")
    assert_allclose(fitted(f"f * I({term})", data).marginal_means("f"), expected, rtol=1e-4)
