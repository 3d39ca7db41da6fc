"""A generalized model's tests with few groups."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mlmshrink as mlm

SIZES = np.array([8, 12, 20, 35, 60, 105])


def trial(y, n=SIZES):
    table = {"y": y, "n": n, "arm": np.arange(len(n)) % 2, "g": np.arange(len(n))}
    return mlm.glmer("cbind(y, n - y) ~ arm + (1 | g)", table, "binomial")


@pytest.fixture(scope="module")
def rows():
    rng, g = np.random.default_rng(5), np.arange(320) % 8
    x, (own, other) = rng.normal(size=320), rng.normal(size=(2, 8))[:, g]
    counts = rng.poisson(np.exp(1.5 + 0.5 * own)) * (rng.random(320) > special.expit(other - 0.5))
    return pd.DataFrame({
        "g": g, "arm": np.array(["a", "b"])[g % 2], "x": x, "counts": counts,
        "binary": 1 * (rng.logistic(own) > 0), "rating": np.digitize(rng.logistic(own), [-1, 0, 1]),
        "amount": own + 0.5 * other * x + rng.normal(size=320),
    })  # fmt: skip


@pytest.fixture(scope="module", params=["binary", "rating", "counts"])
def fit(request, rows):
    family = {"binary": "binomial", "rating": "ordinal", "counts": "poisson"}[request.param]
    zero = "~ arm + (1 | g)" if family == "poisson" else None
    return mlm.glmer(f"{request.param} ~ arm + x + (1 | g)", rows, family, zero=zero)


@pytest.mark.parametrize("random", ["(1 | g)", "(x | g)"])
def test_the_gaussian_family_has_the_tests_of_lmer(rows, random):
    formula, some = f"amount ~ arm + x + {random}", rows.sample(90, random_state=1)
    fit, (ml, reml) = (
        mlm.glmer(formula, some, "gaussian"),
        (mlm.lmer(formula, some, reml=reml) for reml in (False, True)),
    )
    # bse has the Hessian's terms between β and the variances, which lmer leaves out.
    np.testing.assert_allclose(fit.df_resid_inference, reml.df_resid_inference, rtol=0.02)
    np.testing.assert_allclose(fit.coef_table()["se"] / fit.bse, reml.bse / ml.bse, rtol=0.005)


def test_large_equal_clusters_get_the_t_test_of_their_log_odds():
    n, y = np.full(6, 10**6), np.array([31, 52, 44, 47, 38, 66]) * 10**4
    want = stats.ttest_ind(special.logit(y / n)[1::2], special.logit(y / n)[::2])
    got = trial(y, n).coef_table().loc["arm", ["t", "df", "p"]]
    np.testing.assert_allclose(got, [want.statistic, 4, want.pvalue], rtol=1e-3)


def test_unequal_clusters_keep_the_level():
    rng = np.random.default_rng(0)
    fits = [trial(rng.binomial(SIZES, special.expit(rng.normal(0, 0.5, 6)))) for _ in range(300)]
    assert 0.03 <= np.mean([fit.pvalues["arm"] < 0.05 for fit in fits]) <= 0.08
    assert np.mean([abs(fit.tvalues["arm"]) > 1.96 for fit in fits]) > 0.15


def test_a_variance_that_is_only_just_zero_is_not_taken_as_known():
    alike, nearly_not = trial(SIZES // 2), trial(np.array([4, 6, 12, 15, 28, 55]))
    assert alike.coef_table()["se"].to_numpy() == pytest.approx(alike.bse, rel=1e-6)
    assert nearly_not.coef_table()["se"].to_numpy() == pytest.approx(nearly_not.bse, rel=1e-6)
    assert alike.df_resid_inference[1] == np.inf
    assert nearly_not.df_resid_inference[1] < 1000


def test_all_tests_agree(fit, rows):
    table, each = fit.coef_table(), np.eye(len(fit.params))
    np.testing.assert_allclose(fit.pvalues, table["p"])
    np.testing.assert_allclose(fit.conf_int(), table[["lower", "upper"]])
    np.testing.assert_allclose(fit.t_test(each).pvalue, table["p"])
    np.testing.assert_allclose([fit.wald_test(row).pvalue for row in each], table["p"], rtol=1e-6)
    arm = table.loc["arm[T.b]"]
    assert fit.anova().loc["arm", "p"] == pytest.approx(arm["p"])
    assert fit.wald_test_terms().table.loc["arm", "pvalue"] == pytest.approx(arm["p"])
    np.testing.assert_allclose(fit.pairwise("arm").iloc[0][["se", "df"]], arm[["se", "df"]])
    assert f"{arm['df']:.1f}" in str(fit.summary())


def test_only_coefficients_between_groups_have_few_df(fit):
    table = fit.coef_table()
    between = table.index.str.contains("arm")
    assert table["df"][between].between(4.5, 8).all()
    assert (table["se"] / fit.bse)[between].between(1.1, 1.25).all()
    assert table.loc["x", "df"] > 300
    assert table.loc["x", "se"] == pytest.approx(fit.bse["x"], rel=0.005)


def test_a_prediction_has_the_interval_of_its_contrast(rows):
    fit = mlm.glmer("binary ~ arm + x + (1 | g)", rows, "binomial")
    got = fit.get_prediction({"arm": ["b"], "x": [2.0]}, random=False, which="linear").conf_int()
    np.testing.assert_allclose(got, fit.t_test([1, 1, 2]).conf_int())


def test_the_tests_need_no_rows(fit):
    file = io.BytesIO()
    fit.save(file, remove_data=True)
    file.seek(0)
    pd.testing.assert_frame_equal(mlm.load(file).coef_table(), fit.coef_table())


def test_separated_rows_and_units_change_nothing(rows):
    sure = rows.assign(sure=1.0 * (rows.index < 16), x=1e4 * rows["x"] + 1e6)
    sure.loc[:15, "binary"] = 1
    with pytest.warns(UserWarning, match="Separation"):
        got = mlm.glmer("binary ~ arm + x + sure + (1 | g)", sure, "binomial").coef_table()
    want = mlm.glmer("binary ~ arm + x + (1 | g)", rows[16:], "binomial").coef_table()
    np.testing.assert_allclose(got[["t", "p"]][1:3], want[["t", "p"]][1:], rtol=1e-3)
    assert np.isnan(got.loc["sure", "p"])


def test_a_huge_variance_in_small_groups_keeps_its_correction():
    """Most patients have only zeros, and the working linear model sees little variance."""
    rng, g, time = np.random.default_rng(1), np.repeat(np.arange(30), 7), np.tile(np.arange(7), 30)
    y = 1 * (rng.logistic(rng.normal(-3, 8, 30)[g] - 0.5 * time) > 0)
    table = {"y": y, "g": g, "time": time, "arm": g % 2}
    fit = mlm.glmer("y ~ arm + time + (1 | g)", table, "binomial")
    assert fit.coef_table().loc["arm", "df"] < 28
    assert fit.coef_table().loc["arm", "se"] > 1.03 * fit.bse["arm"]
