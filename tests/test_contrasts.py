"""Slopes and contrasts, against emmeans 2.0.4, predictions, and SciPy's Dunnett test."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mlmshrink as mlm
from mlmshrink.inference import multiplicity

THREE = ["estimate", "se", "df"]


@pytest.fixture
def data(data):
    noise = np.random.default_rng(5).normal(size=len(data))
    return data.assign(
        h=np.where(data["a"] % 3 == 0, "p", "q"),
        dose=data["b"] % 5,
        two=5.0 * (data["z"] > 1),
        pos=np.exp(data["y"] / 3),
        hit=(data["y"] + noise > 2.5) * 1,
        kind=np.where(data["b"] < 3, "u", "v"),
        item="i" + data["b"].astype(str),
        rank="r" + (data["b"] - 3 * (data["b"] >= 3)).astype(str),
    )


@pytest.fixture
def fit(data):
    return mlm.lmer("y ~ x*f + h + f:h + z + two + factor(dose)*h + (1 + x | a)", data)


# The last row's estimate, standard error, lower end and p-value.
FROM_R = [
    (lambda m: m.slopes("x", by="f"), [0.841499, 0.206748, 0.4257, 0.0002]),
    (lambda m: m.contrast("f", slope="x"), [-0.198687, 0.221033, -0.7197, 0.6415]),
    (lambda m: m.contrast("dose", "control", by="h"), [-1.9909, 0.517129, -3.2574, 0.0007]),
    (lambda m: m.contrast("dose", "control", control=2), [-2.64759, 0.377166, -3.5752, 0.0000]),
    (lambda m: m.contrast("dose", "consecutive"), [-1.26931, 0.361431, -2.1678, 0.0020]),
    (lambda m: m.contrast("dose", "polynomial", by="h"), [6.89458, 2.04131, 2.8747, 0.0008]),
    (
        lambda m: m.contrast(["dose", "h"], ["polynomial", "consecutive"]),
        [-0.773853, 3.17601, -7.0290, 0.8077],
    ),
    (lambda m: m.contrast(["f", "h"], "pairwise"), [0.717113, 0.431496, -0.1327, 0.0978]),
    (
        lambda m: m.contrast("f", {"a": [2, -1, -1], "b": {"mid": 1, "top": -1}}, adjust="sidak"),
        [-0.310451, 0.213758, -0.7914, 0.2735],
    ),
    (lambda m: m.pairwise("dose", adjust="fdr"), [1.26931, 0.361431, 0.2457, 0.0009]),
    (
        lambda m: m.marginal_means("f", weights="proportional", at={"dose": [1, 2]}),
        [3.27264, 0.29543, 2.6760, 0.0000],
    ),
]


@pytest.mark.parametrize(("call", "expected"), FROM_R)
def test_tables_match_emmeans(fit, call, expected):
    row = call(pickle.loads(pickle.dumps(fit))).iloc[-1]
    assert_allclose(row[["estimate", "se"]], expected[:2], rtol=1e-4)
    assert_allclose(row[["lower", "p"]], expected[2:], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"variance_by": "h"}, {"weights": "w"}])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e7])
def test_a_slope_is_the_derivative_of_the_predictions(data, options, unit):
    data["v"] = data["pos"] * unit
    fit = mlm.lmer("z ~ bs(v, df=4) + log(v):f + offset(v / 1e7) + (1 | a)", data, **options)
    low, high = data["v"].min(), data["v"].max()
    at = np.array([low, data["v"].median(), high])
    ends = np.clip(at[:, None] * [1 - 1e-6, 1 + 1e-6], low, high)
    predicted = fit.predict({"v": ends.ravel(), "f": ["mid"] * 6}, random=False).to_numpy()
    fit.remove_data()
    slopes = fit.slopes("v", by=["f", "v"], at={"v": at}).loc["mid", "estimate"]
    assert_allclose(slopes, np.diff(predicted)[::2] / np.diff(ends)[:, 0], rtol=2e-4)


@pytest.mark.parametrize(
    ("terms", "unit", "origin"),
    [
        ("0 + cr(v, df=5)", 1e-9, 0),
        ("0 + cr(v, df=5)", 10, 1.7e9),
        ("v + I(v^2) + I(v^3)", 1e-6, 0),
        ("poly(v, 3)", 1e12, 0),
        ("poly(v, 3)", 1e-14, 0),
    ],
)
def test_a_slope_does_not_depend_on_units_or_origin(data, terms, unit, origin):
    formula, at = f"y ~ {terms} + (1 | a)", np.array([-0.7, 0, 0.4])
    plain = mlm.lmer(formula, data.assign(v=data["x"]))
    low, high = (plain.predict({"v": at + step}, random=False) for step in (-1e-5, 1e-5))
    fit = mlm.lmer(formula, data.assign(v=data["x"] * unit + origin))
    slopes = fit.slopes("v", by="v", at={"v": at * unit + origin})
    assert_allclose(slopes["estimate"] * unit, (high - low) / 2e-5, rtol=1e-5)


def test_there_is_no_slope_at_a_jump(data):
    fit = mlm.lmer("y ~ I(x > 0) + np.abs(x) + I(z^2) + sqrt(pos) + (1 | a)", data)
    beside = fit.slopes("x", by="x", at={"x": [-1e-9, 1e-9]})["estimate"]
    assert_allclose(beside, fit.params["np.abs(x)"] * np.array([-1, 1]))
    for name, column in (("x", "x"), ("I(z^2)", "z"), ("pos", "pos")):
        with pytest.raises(ValueError, match=f"no slope in .* at {column} = 0"):
            fit.slopes(name, at={column: 0})


def test_names_may_come_in_any_list(fit):
    expected = fit.marginal_means(["f", "dose"])
    for names in (pd.Index(["f", "dose"]), np.array(["f", "dose"], object)):
        pd.testing.assert_frame_equal(fit.marginal_means(names), expected)


def test_a_slope_may_be_in_a_term(data):
    fit = mlm.lmer("y ~ log(w) + scale(x) + (1 | a)", data)
    for term in ("log(w)", "scale(x)"):
        assert_allclose(fit.slopes(term), fit.coef_table().loc[[term]], rtol=1e-6)


def test_group_means_can_be_set(data):
    data["m"] = data.groupby("a")["x"].transform("mean")
    data["c"] = data["x"] - data["m"]
    mean, centred = "group_mean(x, a)", "group_center(x, a)"
    made = mlm.lmer(f"y ~ {mean} * {centred} + I({centred}**2) + (1 | a)", data)
    stored = mlm.lmer("y ~ m * c + I(c**2) + (1 | a)", data)
    expected = stored.slopes("c", by="m", at={"m": [0, 1], "c": 0.5})
    got = made.slopes(centred, by=mean, at={mean: [0, 1], centred: 0.5})
    assert_allclose(got[THREE], expected[THREE], rtol=1e-5)
    assert_allclose(made.slopes(mean)[THREE], stored.slopes("m", at={"c": 0})[THREE], rtol=1e-5)
    got = made.marginal_means("x", at={"x": [1.5], mean: 1})
    assert_allclose(got[THREE], stored.marginal_means("c", at={"c": 0.5, "m": 1})[THREE], rtol=1e-5)


def test_dunnetts_method_matches_scipy_and_keeps_its_digits_in_the_tail():
    rng = np.random.default_rng(0)
    control, *samples = (rng.normal(0.3 * i, size=n) for i, n in enumerate([9, 5, 14, 20, 7]))
    expected = stats.dunnett(*samples, control=control, random_state=0)
    sds = 1 / np.sqrt([9, 5, 14, 20, 7])
    spread = np.c_[-np.ones(4), np.eye(4)] * sds
    p, _ = multiplicity.adjusted("dunnett", expected.statistic, np.full(4, 50), spread, 0.05)
    assert_allclose(p, expected.pvalue, atol=2e-3)
    # All pairs of independent means are the studentized range.
    first, second = np.triu_indices(6, 1)
    pairs, t, df = np.eye(6)[first] - np.eye(6)[second], np.linspace(1, 12, 15), np.full(15, 30)
    each = [multiplicity.adjusted(name, t, df, pairs, 0.05) for name in ("dunnett", "tukey")]
    assert_allclose(*each, rtol=5e-3)


@pytest.mark.parametrize(
    ("left", "back"),
    [
        ("log(pos)", np.exp),
        ("np.log10(pos)", lambda eta: 10**eta),
        ("log(pos, 2)", np.exp2),
        ("log1p(pos)", np.expm1),
        ("I(log(0.5 + pos))", lambda eta: np.exp(eta) - 0.5),
        ("log(pos - 0.25 + 1)", lambda eta: np.exp(eta) - 0.75),
        ("sqrt(pos)", np.square),
        ("pos", np.positive),
    ],
)
def test_the_left_side_is_taken_back(data, left, back):
    fit, ends = mlm.lmer(f"{left} ~ f + x + (1 | a)", data), ["estimate", "lower", "upper"]
    means = fit.marginal_means("f", which="mean")
    assert_allclose(means[ends], back(fit.marginal_means("f")[ends]))
    assert_allclose(means["null"], back(0.0))
    lo, mid, _ = means["estimate"]
    row = fit.pairwise("f", which="mean").iloc[0]
    is_ratio = left in ("log(pos)", "np.log10(pos)", "log(pos, 2)")
    expected = ("lo / mid", lo / mid, 1) if is_ratio else ("lo - mid", lo - mid, 0)
    assert (row.name, row["estimate"], row["null"]) == pytest.approx(expected)


def test_differences_and_slopes_of_probabilities_follow_the_delta_method(data):
    fit = mlm.glmer("hit ~ h + x + (1 | a)", data, "binomial")
    x, beta = data["x"].mean(), fit.params.to_numpy()

    def difference(b):
        return special.expit(b @ [1, 0, x]) - special.expit(b @ [1, 1, x])

    def slope(b):
        return stats.logistic.pdf(b @ [1, 0, x]) * b[2]

    options = {"which": "mean", "ddf": "asymptotic"}
    tables = fit.pairwise("h", ratios=False, **options), fit.slopes("x", "h", **options)
    for table, function in zip(tables, (difference, slope), strict=True):
        gradient = np.array([function(beta + d) - function(beta - d) for d in 1e-6 * np.eye(3)])
        se = (gradient @ fit.cov_params() @ gradient) ** 0.5 / 2e-6
        assert_allclose(table.iloc[0][["estimate", "se", "null"]], [function(beta), se, 0], 1e-6)
    assert fit.marginal_means("h", which="mean")["null"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("terms", ["kind + item", "kind / item", "kind / rank", "item + kind"])
def test_a_nested_factor_is_averaged_within_its_parent(data, terms):
    with pytest.warns(UserWarning, match="Dropped"):
        fit = mlm.lmer(f"y ~ {terms} + f + (1 | a)", data)
    fit.remove_data()
    items = mlm.lmer("y ~ item + f + (1 | a)", data).marginal_means("item")["estimate"].to_numpy()
    inner = "rank" if "rank" in terms else "item"
    table = fit.marginal_means(inner)
    assert table.index.names == ["kind", inner]
    assert_allclose(table["estimate"], items, rtol=1e-6)
    kinds = [items[:3].mean(), items[3:].mean()]
    assert_allclose(fit.marginal_means("kind")["estimate"], kinds, rtol=1e-6)
    assert_allclose(fit.marginal_means("f")["estimate"].mean(), np.mean(kinds), rtol=1e-6)
    assert fit.pairwise(inner, by="kind").groupby("kind").size().tolist() == [3, 10]
    if inner == "item":
        some = fit.marginal_means("f", at={"item": ["i0", "i1"]})["estimate"].mean()
        assert some == pytest.approx(items[:2].mean())


def test_proportional_weights_average_over_the_rows(data):
    fit = mlm.lmer("y ~ f * I(kind == 'u') + C(x > 1) * h + two + (1 | a)", data)
    expected = [fit.predict(data.assign(f=f), random=False).mean() for f in ("lo", "mid", "top")]
    assert_allclose(fit.marginal_means("f", weights="proportional")["estimate"], expected)


def test_separation_is_explained_and_leaves_the_other_contrasts(data):
    data.loc[data["f"] == "top", "hit"] = 1
    with pytest.warns(UserWarning, match="every row with f = top is a success"):
        fit = mlm.glmer("hit ~ C(f, Sum) + x + (1 | a)", data, "binomial")
    odds = fit.contrast("f", "control", which="mean")
    assert np.isfinite(odds.loc["mid / lo", "p"])
    assert odds.loc["top / lo", "estimate"] == np.inf
    gaps = fit.contrast("f", "control", which="mean", ratios=False)
    lowest = fit.marginal_means("f", which="mean").loc["lo", "estimate"]
    assert_allclose(gaps.loc["top - lo", ["estimate", "se"]], [1 - lowest, np.nan])
    assert fit.slopes("x", "f", which="mean")["p"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("terms", "rows", "value", "family", "cause"),
    [
        ("f * h", "f == 'lo' and h == 'p'", 0, "binomial", "f = lo and h = p is a failure"),
        ("two + x", "two == 5", 0, "poisson", "every row with two = 5 has hit = 0"),
        ("C(dose)", "dose < 2", 1, "binomial", "dose = 0, or with dose = 1, is a success"),
        ("past", "past > 0", 1, "binomial", "every row with past >= 1 is a success"),
    ],
)
def test_the_cause_of_separation_is_named(data, terms, rows, value, family, cause):
    data["past"] = (data["dose"] - 2).clip(lower=0)
    data.loc[data.eval(rows), "hit"] = value
    with pytest.warns(UserWarning, match=cause):
        mlm.glmer(f"hit ~ {terms} + (1 | a)", data, family)


def test_a_hypothesis_may_spell_names_as_it_likes(data):
    data["x 2"] = data["z"]
    fit = mlm.lmer("y ~ I(x^2)*C(f,Treatment('mid')) + `x 2`:h + x + (1 | a)", data)
    for text, name in {
        "I(x ^ 2)": "I(x^2)",
        'I( x**2 ) : C(f,Treatment("mid"))[T.top]': "I(x^2):C(f, Treatment('mid'))[T.top]",
        "C(f,Treatment('mid'))[T.top]:I(x^2)": "I(x^2):C(f, Treatment('mid'))[T.top]",
        "f [lo]": "C(f, Treatment('mid'))[T.lo]",
        "h[q]:`x 2`": "x 2:h[q]",
    }.items():
        expected = fit.params[name] - 2 * fit.params["x"]
        assert fit.t_test(f"{text} - 2*x = 0").effect == pytest.approx(expected)
    assert fit.f_test(["f[lo] = 0", "f[top] = 0"]).df_num == 2


def test_bad_arguments_are_named(fit, data):
    for call, message in (
        (lambda: fit.slopes("f"), "not a numeric predictor"),
        (lambda: fit.slopes("dose"), "not a numeric predictor"),
        (lambda: fit.contrast("f", "helmert"), "method must be one of"),
        (lambda: fit.contrast("f", [1, -1, 0]), "Give weights a name"),
        (lambda: fit.contrast("f", {"a": [1, -1]}), "a number for each of the 3 levels"),
        (lambda: fit.contrast("f", {"a": {"low": 1}}), "'low' is not a level of f"),
        (lambda: fit.contrast("f", "control", control="none"), "Choose from 'lo'"),
        (lambda: fit.contrast("f", control="lo"), "control= is for"),
        (lambda: fit.contrast("f", "control", adjust="tukey"), "for all pairs"),
        (lambda: fit.contrast("f", ratios=True), "Ratios need"),
        (lambda: fit.marginal_means("f", weights="cells"), "weights must be"),
        (
            lambda: mlm.lmer("I(1/pos) ~ f + (1 | a)", data).pairwise("f", which="mean"),
            "takes back",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_weights_may_come_in_any_form(fit):
    expected = fit.pairwise("f", adjust="none").iloc[[1]].to_numpy()
    frame = pd.DataFrame({"a": [-1, 1]}, ["top", "lo"])
    for method in ({"a": [1, 0, -1]}, {"a": {"top": -1, "lo": 1}}, {"lo": 1, "top": -1}, frame):
        assert_allclose(fit.contrast("f", method), expected)
    cells = fit.contrast(["f", "h"], {"a": {("lo", "p"): 1, ("top", "p"): -1}})
    assert_allclose(cells, fit.pairwise("f", "h", "none").loc[[("p", "lo - top")]])
