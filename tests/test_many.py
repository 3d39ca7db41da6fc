"""Many responses, against a single fit of each."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from designs import crossed
from scipy import stats

import mlmshrink as mlm
from mlmshrink.many import run


def responses(data, count=8, missing=0.0):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=(len(data), count))[data["b"]] * rng.choice([0, 1], count)
    values = (
        rng.normal(size=effects.shape) + effects + np.outer(data["y"], rng.choice([0, 1], count))
    )
    values = values * 10.0 ** rng.integers(-6, 6, count) + 1e6 * (np.arange(count) == 1)
    return np.where(rng.random(values.shape) < missing * (np.arange(count) % 2), np.nan, values)


def assert_agrees(many, name, fit):
    tables = [(many.coef_table().drop(columns="p_fdr"), fit.coef_table()), (many.icc(), fit.icc())]
    for ours, theirs in [*tables, (many.variance_components(), fit.variance_components())]:
        ours = ours.loc[name].loc[theirs.index]
        for column in theirs.select_dtypes("number"):
            slack = 1e-4 * np.nan_to_num(theirs[column].abs().max())
            np.testing.assert_allclose(ours[column], theirs[column], rtol=2e-3, atol=slack)
    flags = many.flags.loc[name]
    assert flags["llf"] == pytest.approx(fit.llf, abs=1e-5)
    assert (flags["nobs"], flags["singular"], flags["converged"]) == (fit.nobs, fit.singular, True)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("~ x + f + (1 | b)", {}),
        ("~ x + offset(z) + (x | a)", {"weights": "w", "reml": False}),
        ("~ x + (1 | a) + (z || b)", {"weights": "w"}),
        ("~ center(x) + (1 | b / a)", {}),
    ],
)
def test_each_agrees_with_its_own_fit(data, formula, options):
    values = responses(data, missing=0.3)
    data.loc[7, "x"] = np.nan
    many = mlm.lmer_many(formula, data, values, **options)
    for number, y in enumerate(values.T):
        assert_agrees(many, number, mlm.lmer(f"y {formula}", data.assign(y=y), **options))


def test_a_large_design_and_a_known_scale():
    data = crossed(0, 6000, (600, 40))
    values = np.c_[data["y"], data["y"] * data["z"]]
    many = mlm.lmer_many("~ x + (1 | a) + (1 | b)", data, values, scale=2)
    for number, y in enumerate(values.T):
        assert_agrees(
            many, number, mlm.lmer("y ~ x + (1 | a) + (1 | b)", data.assign(y=y), scale=2)
        )


@pytest.mark.parametrize("name", ["far", "inside", "zero"])
def test_the_higher_of_two_peaks(name):
    data = pd.read_csv(Path(__file__).parent / "data" / f"two_peaks_{name}_best.csv")
    assert_agrees(
        mlm.lmer_many("~ x + (1 | g)", data, ["y"]), "y", mlm.lmer("y ~ x + (1 | g)", data)
    )


def test_a_response_that_cannot_be_fitted_loses_no_others(data):
    data = data.assign(
        constant=3.0,
        empty=np.nan,
        infinite=np.where(data.index == 4, np.inf, data["y"]),
        copied=2 * data["x"],
        alone=data["y"].where(data["a"] == 0),
        once=data["y"].where(~data["a"].duplicated()),
        text="t",
        no_baseline=data["y"].where(data["f"] != "lo"),
        no_top=data["y"].where(data["f"] != "top"),
    )
    names = [*data.columns[7:], "y"]
    with pytest.warns(UserWarning, match="8 of 10 responses.*For 'constant'"):
        many = mlm.lmer_many("~ x + f + (1 | a)", data, names)
    reasons = "constant", "missing", "infinite", "perfectly", "one level", "residual", "numeric"
    for note, reason in zip(many.flags["note"], (*reasons, "baseline", "f[T.top]"), strict=False):
        assert reason in note
    assert many.coef_table().loc[names[:8]].isna().all(axis=None)
    assert many.coef_table().loc["no_top", "f[T.top]"].isna().all()
    for name in names[8:]:
        assert_agrees(many, name, mlm.lmer(f"{name} ~ x + f + (1 | a)", data))


def test_false_discovery_rate_is_within_each_term(data):
    table = mlm.lmer_many("~ x + z + (1 | b)", data, responses(data, 20)).coef_table()
    for _, own in table.groupby("term"):
        np.testing.assert_allclose(own["p_fdr"], stats.false_discovery_control(own["p"]))


def test_the_forms_of_the_responses_and_the_workers_agree(data, monkeypatch):
    monkeypatch.setattr(run, "_RESPONSES", 3)
    values = responses(data, missing=0.1)
    table, before = pd.DataFrame(values).add_prefix("y"), values.copy()
    expected = mlm.lmer_many("~ x + (x | b)", data, values).coef_table().to_numpy()
    for source, given in (
        (data, table),
        (data, pl.from_pandas(table)),
        (data.join(table), table.columns),
    ):
        many = mlm.lmer_many("~ x + (x | b)", source, given, n_jobs=2)
        np.testing.assert_allclose(many.coef_table(), expected, rtol=1e-6)
        assert many.flags.index.tolist() == table.columns.tolist()
    np.testing.assert_array_equal(values, before)


@pytest.mark.parametrize(
    ("formula", "given", "message"),
    [
        ("y ~ (1 | a)", ["y"], "no left side"),
        ("~ x", ["y"], "no random term"),
        ("~ C(a) + (1 | a)", ["y"], "fixed effects already fit"),
        ("~ (1 | a)", ["Y"], "Did you mean 'y'"),
        ("~ (1 | a)", ["y", "y"], "different names"),
        ("~ (1 | a)", np.zeros((2, 300)), "transpose"),
        ("~ (1 | a)", [], "at least one"),
    ],
)
def test_refusals(data, formula, given, message):
    with pytest.raises(ValueError, match=message):
        mlm.lmer_many(formula, data, given)


@pytest.mark.parametrize("draw", ["normal", "random"])
def test_a_simulated_predictor_is_not_the_stand_in_response(draw):
    data = {"x": getattr(np.random.default_rng(0), draw)(size=100), "g": np.arange(100) % 10}
    data["y"] = np.random.default_rng(1).poisson(3, 100)
    assert mlm.lmer_many("~ x + (1 | g)", data, ["y"]).flags["converged"].all()
    assert mlm.glmer("y ~ x + (1 | g)", data, "poisson").converged


@pytest.mark.filterwarnings("ignore:.*could not be fitted")
@pytest.mark.parametrize(
    ("term", "gone", "comparable"),
    [
        ("C(f, Sum)", "top", False),
        ("C(f, Treatment(-1))", "top", False),
        ("C(f, Poly)", "mid", False),
        ("C(f, Treatment('top'))", "lo", True),
        ("0 + f", "lo", True),
        ("I(x / x.std())", "lo", True),
    ],
)
def test_coefficients_keep_their_meaning_or_fail(data, term, gone, comparable):
    data["y"] = data["y"].mask(data["f"] == gone)
    many = mlm.lmer_many(f"~ {term} + (1 | a)", data, ["y"])
    assert many.flags["failed"].item() != comparable
    if comparable:
        assert_agrees(many, "y", mlm.lmer(f"y ~ {term} + (1 | a)", data))


def test_odd_columns_and_orders(data):
    with pytest.warns(UserWarning, match="complex"):
        many = mlm.lmer_many("~ x + (1 | a)", data.assign(c=1j), ["c", "y"])
    assert many.flags["failed"].tolist() == [True, False]
    with pytest.raises(ValueError, match="another order"):
        mlm.lmer_many("~ x + (1 | a)", data, {"y": data["y"][::-1]})
    with pytest.raises(ValueError, match="2-D array"):
        mlm.lmer_many("~ x + (1 | a)", data, data["y"])
