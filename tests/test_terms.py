"""ANOVA tables and marginal means, against lmerTest 3.2-1 and emmeans 2.0.4 on unbalanced data."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mlmshrink as mlm
from mlmshrink.inference import multiplicity

FORMULA = "y ~ x*f + h + f:h + z + (1 + x | a) + (1 | b)"
TERMS = ["x", "f", "h", "z", "x:f", "f:h"]
# For x, f and x:f, the statistic and its denominator df.
FROM_R = {
    (1, "satterthwaite"): [[22.06931, 22.82706], [1.724500, 266.2471], [0.167921, 262.9291]],
    (2, "satterthwaite"): [[22.56123, 22.99213], [2.870793, 255.4842], [0.123087, 262.3236]],
    (3, "satterthwaite"): [[22.49916, 23.06491], [2.432697, 254.0820], [0.123087, 262.3236]],
    (3, "kenward-roger"): [[22.25255, 22.80234], [2.415395, 254.1133], [0.120265, 263.2517]],
}


@pytest.fixture
def data(data):
    return data.assign(h=np.where(data["a"] % 3 == 0, "p", "q"))


@pytest.fixture
def with_empty_cell(data):
    with pytest.warns(UserWarning, match="Dropped"):
        return mlm.lmer("y ~ f * h + x + (1 | a)", data[(data["f"] != "mid") | (data["h"] != "p")])


@pytest.mark.parametrize(("kind", "ddf"), FROM_R)
def test_anova_matches_lmertest(data, kind, ddf):
    table = mlm.lmer(FORMULA, data).anova(kind, ddf)
    assert table.index.tolist() == TERMS
    assert_allclose(table.loc[["x", "f", "x:f"], ["F", "df_den"]], FROM_R[kind, ddf], rtol=2e-5)
    assert_allclose(table["p"], stats.f.sf(table["F"], table["df_num"], table["df_den"]))


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_anova_does_not_depend_on_the_contrasts(data, kind):
    coded = FORMULA.replace("f", "C(f, Helmert)").replace("h", "C(h, Sum)")
    expected, got = (mlm.lmer(formula, data).anova(kind) for formula in (FORMULA, coded))
    assert_allclose(got, expected, rtol=1e-5)


def test_type_three_tests_sum_coded_coefficients(data):
    formula = "y ~ poly(x, 2):{f} + {f} + poly(x, 2) + {h}:{f} + (1 | a)"
    summed = mlm.lmer(formula.format(f="C(f, Sum)", h="C(h, Sum)"), data).wald_test_terms().table
    table = mlm.lmer(formula.format(f="f", h="h"), data).anova()
    assert_allclose(sorted(table["F"]), sorted(summed["statistic"][1:]), rtol=1e-6)


def test_anova_with_an_empty_cell_tests_what_it_can(with_empty_cell):
    with pytest.warns(UserWarning, match="empty cells"):
        table = with_empty_cell.anova()
    assert table["df_num"].to_dict() == {"f": 1, "h": 0, "x": 1, "f:h": 1}
    with pytest.warns(UserWarning, match="cannot be estimated"):
        t = with_empty_cell.pairwise("f").loc["lo - top", "t"]
    assert_allclose(table.loc[["f", "h"], "F"], [t**2, np.nan])


def test_means_and_pairs_match_emmeans(data):
    fit = pickle.loads(pickle.dumps(mlm.lmer(FORMULA, data)))
    fit.remove_data()
    means = fit.marginal_means("f", by="h").loc[("q", "mid")]
    assert_allclose(means[["estimate", "se", "lower"]], [2.629373, 0.504387, 1.576283], rtol=1e-5)
    pairs = fit.pairwise("f", by="h").loc[("p", "lo - mid")]
    assert_allclose(pairs[["estimate", "lower", "p"]], [-0.512727, -1.220511, 0.2043], rtol=2e-4)
    holm = fit.pairwise("f", by="h", adjust="holm").loc["p"]
    assert_allclose(holm["p"], [0.2667, 0.2667, 0.8675], rtol=2e-4)
    assert holm["lower"].iloc[0] == pytest.approx(-1.236227, rel=1e-5)
    plain = fit.pairwise("f", adjust="none")
    assert_allclose(plain["p"], 2 * stats.t.sf(plain["t"].abs(), plain["df"]))


def test_means_are_averages_of_predictions_on_the_grid(data):
    data["two"] = 5.0 * (data["z"] > 1)
    fit = mlm.lmer("y ~ f * C(b) + I(x^2) + two + h + offset(log(w)) + (1 | a)", data)
    values = {"f": ["lo", "mid", "top"], "b": range(8), "h": ["p", "q"], "two": [0, 5]}
    grid = pd.MultiIndex.from_product(values.values(), names=values).to_frame(index=False)
    for x, at in ((data["x"].mean(), None), (2, {"x": 2})):
        predicted = fit.predict(grid.assign(x=x, w=data["w"].mean()), random=False)
        expected = predicted.groupby([grid["b"], grid["h"]]).mean()
        got = fit.marginal_means(["C(b)", "h"], at=at)["estimate"]
        pd.testing.assert_series_equal(got, expected, check_names=False)


def test_an_empty_cell_gives_nan_and_the_reason(with_empty_cell):
    with pytest.warns(UserWarning, match="'mid' cannot be estimated, because of empty cells"):
        table = with_empty_cell.marginal_means("f")
    assert table["estimate"].isna().tolist() == [False, True, False]
    assert "empty cells" in table.attrs["reason"]
    with pytest.warns(UserWarning, match="cannot be estimated"):
        assert with_empty_cell.pairwise("f", by="h")["p"].isna().sum() == 2


def test_bad_arguments_are_named(data):
    fit = mlm.lmer(FORMULA, data)
    for call, message in (
        (lambda: fit.anova(4), "type must be"),
        (lambda: fit.marginal_means("a"), "not among the fixed"),
        (lambda: fit.marginal_means("f", by="f"), "none twice"),
        (lambda: fit.pairwise("x"), "held at one value"),
        (lambda: fit.pairwise("f", adjust="scheffe"), "adjust must be"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("means", [3, 40])
def test_studentized_range_matches_scipy(means):
    q, df = np.array([0.3, 3, 5, 9, 40, 6]), np.array([2, 1, 17.5, 60, 4, 5000])
    tail, pairs = multiplicity.range_tail(means), means * (means - 1) // 2
    p = multiplicity.largest_sf(tail, q / 2**0.5, df)
    assert_allclose(p, stats.studentized_range.sf(q, means, df), rtol=1e-4)
    critical = multiplicity.largest_isf(tail, 0.05, pairs, df) * 2**0.5
    assert_allclose(stats.studentized_range.sf(critical, means, df), 0.05, rtol=1e-4)


@pytest.mark.parametrize(
    ("term", "column"), [("C(x > 1)", "high"), ("I(x > 1)", "high"), ("factor(b * 10)", "C(ten)")]
)
def test_a_factor_made_in_the_formula_is_like_a_stored_one(data, term, column):
    data = data.assign(high=data["x"] > 1, ten=data["b"] * 10)
    made, stored = (mlm.lmer(f"y ~ f + {name} + (1 | a)", data) for name in (term, column))
    assert_allclose(made.marginal_means("f"), stored.marginal_means("f"), rtol=1e-6)
    pd.testing.assert_frame_equal(
        made.marginal_means(term), stored.marginal_means(column), check_names=False
    )
