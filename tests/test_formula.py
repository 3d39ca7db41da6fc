"""What formulas mean, and how mistakes in them are pointed out."""

import contextlib
import logging
import math
import re
import warnings

import numpy as np
import patsy
import pytest
from numpy.testing import assert_allclose

import mlmshrink as mlm
from mlmshrink.notices import quietly


def model(formula, data, **options):
    return mlm.LinearMixedModel(formula, data, eval_env=1, **options)


@pytest.mark.parametrize(
    "fixed",
    [
        "x * f",
        "0 + f:z + x",
        "(x + z + f) ** 2 - x:z",
        "C(b, Sum) + C(f, Treatment('top')):x",
        "C(f, Poly) + I(x ** 2) + np.exp(z)",
        "center(x) + standardize(z) + scale(w, ddof=1)",
        "bs(x, df=4) + cr(z, df=3, constraints='center')",
        "C(f, levels=['top', 'lo', 'mid']) + I(x > 0) + Q('z')",
        "f / x + I((x > 0) | (z > 0))",
    ],
)
def test_fixed_part_is_patsys(data, fixed):
    ours, expected = model(f"y ~ {fixed} + (1 | a)", data), patsy.dmatrix(fixed, data)
    assert ours.exog_names == expected.design_info.column_names
    assert_allclose(ours.exog, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("random", "expected"),
    [
        ("(1|a)", {"a": (["Intercept"], [1])}),
        ("((x | a))", {"a": (["Intercept", "x"], [2])}),
        ("(0 + x | a) + (z | a)", {"a": (["x", "Intercept", "z"], [1, 2])}),
        ("(x - 1 | factor(a))", {"factor(a)": (["x"], [1])}),
        ("(f || a)", {"a": (["Intercept", "f[T.mid]", "f[T.top]"], [1, 1, 1])}),
        ("(1 | b/f/a)", {name: (["Intercept"], [1]) for name in ("b", "b:f", "b:f:a")}),
        ("(1 | a:f) + (0 + I(x^2) | f:a)", {"a:f": (["Intercept", "I(x^2)"], [1, 1])}),
    ],
)
def test_random_terms(data, random, expected):
    groups = model(f"y ~ x +\n {random}", data).prepared.design.groups
    assert {g.name: (g.columns, g.block_sizes) for g in groups} == expected


def test_caret_is_a_power_even_of_integers(data):
    data["i"] = np.arange(300, dtype=np.int16) * 100
    assert_allclose(
        model("y ~ 0 + I(i^5) + (1 | a)", data).exog[:, 0], (100.0 * np.arange(300)) ** 5
    )
    assert model("y ~ (x + z)^2 + (1 | a)", data).exog_names == ["Intercept", "x", "z", "x:z"]
    with pytest.warns(UserWarning, match=r"write I\(x\^2\)"):
        assert model("y ~ x^2 + (1 | a)", data).exog_names == ["Intercept", "x"]


def test_poly_is_orthonormal_with_rs_signs(data):
    x = data["x"].to_numpy()
    q, r = np.linalg.qr(x[:, None] ** np.arange(4))
    assert_allclose(
        model("y ~ poly(x, 3) + (1 | a)", data).exog[:, 1:],
        (q * np.sign(np.diag(r)))[:, 1:],
        atol=1e-12,
    )
    assert_allclose(model("y ~ poly(x, 2, raw=TRUE) + (1 | a)", data).exog[:, 2], x**2)


def test_offsets_come_off_the_response(data):
    fit = mlm.lmer("y ~ x + offset(2 * z) + offset(w) + (1 | a)", data)
    moved = mlm.lmer("I(y - 2 * z - w) ~ x + (1 | a)", data)
    assert_allclose(fit.params, moved.params)
    assert_allclose(fit.resid, moved.resid, atol=1e-10)


def test_any_column_name_works(data):
    names = {"y": "yield", "x": "dose.mg", "z": "a | (b", "f": "C", "a": "class", "w": "log"}
    formula = "yield ~ dose.mg + exp(`a | (b`) + C(C) + log(log) + (dose.mg | class)"
    fit = mlm.lmer(formula, data.rename(columns=names))
    assert fit.llf == pytest.approx(mlm.lmer("y ~ x + exp(z) + f + log(w) + (x | a)", data).llf)
    assert list(fit.params.index[-3:]) == ["dose.mg", "exp(`a | (b`)", "log(log)"]
    assert list(fit.ranef()) == ["class"]


def test_callers_names_are_seen_and_frozen(data):
    def shifted(values):
        return values + 1

    power, outside = 2, data["z"].to_numpy()  # noqa: F841
    data.loc[0, "y"] = np.nan
    fit = mlm.lmer("y ~ shifted(x) + I(w ** power) + outside + (1 | a)", data)
    assert fit.llf == pytest.approx(mlm.lmer("y ~ I(x + 1) + I(w^2) + z + (1 | a)", data).llf)
    assert_allclose(fit.predict(data.assign(outside=outside))[1:], fit.fittedvalues)


@pytest.mark.parametrize("log", [logging.getLogger(), math.log, 3.0])
def test_a_stray_log_does_not_hide_ours(data, log):
    assert_allclose(model("y ~ 0 + log(w) + (1 | a)", data).exog[:, 0], np.log(data["w"]))


def test_data_values_are_never_evaluated(data):
    data["f"] = data["f"].replace({"top": "1/0", "mid": "__import__('sys').exit()"})
    fit = mlm.lmer("y ~ f + (1 | a:f)", data)
    assert_allclose(fit.predict(data), fit.fittedvalues)


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("y ~ x + «(»1 | a", "never closed"),
        ("y ~ x + (1 | a)«)»", "closes nothing"),
        ("y ~ x + 1 «|» a", "needs parentheses"),
        ("y ~ x + «(| a)»", "has the form"),
        ("y ~ «(1 | a | b)»", "has the form"),
        ("y ~ «(0 | a)»", "no effects"),
        ("y ~ «(x | 1)»", "no grouping column"),
        ("y ~ x:«(1 | a)»", "only be added"),
        ("y ~ (1 | b) - «(1 | a)»", "only be added"),
        ("y ~ x:«offset(z)» + (1 | a)", "only be added"),
        ("y ~ I(x^2) + «*» z + (1 | a)", "syntax error"),
        ("y ~ (1 | a) + x «+»", "syntax error"),
        ("y ~ «x z» + (1 | a)", "backticks"),
        ("y ~ «.» + (1 | a)", "all other columns"),
        ("y ~ «`»x + (1 | a)", "never closed"),
        ("«y z» ~ x + (1 | a)", "syntax error"),
        ("«~» x + (1 | a)", "needs a response"),
        ("y ~ «X» + (1 | a)", "no column 'X'. Did you mean 'x'"),
        ("y ~ x + (1 | «`school id`»)", "no column 'school id'. Its columns are 'y'"),
        ("y ~ «log(dose.mg)» + (1 | a)", "no column 'dose.mg'"),
        ("y ~ x + (1 | «id»)", "no column 'id'"),
        ("y ~ «logit(x)» + (1 | a)", "no function 'logit'"),
        ("y ~ «data.x» + (1 | a)", "without the table 'data'"),
    ],
)
def test_mistakes_are_underlined(data, marked, message):
    start, end = marked.index("«"), marked.index("»") - 1
    formula = marked.replace("«", "").replace("»", "")
    with pytest.raises(ValueError, match=message) as raised:
        mlm.lmer(formula, data)
    assert str(raised.value).splitlines()[-2:] == [
        f"    {formula}",
        " " * (4 + start) + "^" * (end - start),
    ]


def test_any_text_gives_a_model_or_a_value_error(data):
    pieces = [*"xzfab01()()++-*:/^|~`'.,[ ", "||", "(1|a)", "I(", "log(", "offset(", "C(", "2", "#"]
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(1500):
        formula = "y ~ (1|b) + " + "".join(rng.choice(pieces, rng.integers(1, 7)))
        with warnings.catch_warnings(), contextlib.suppress(ValueError):
            warnings.simplefilter("ignore")
            mlm.LinearMixedModel(formula, data, eval_env={})
            accepted += 1
    assert 50 < accepted < 1000


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        ("y - z", lambda d: d["y"] - d["z"]),
        ("y^2", lambda d: d["y"] ** 2),
        ("-1000/w", lambda d: -1000 / d["w"]),
        ("(x > 0) + (z > 0)", lambda d: 1 * (d["x"] > 0) + 1 * (d["z"] > 0)),
        ("-(x > 0)", lambda d: -1 * (d["x"] > 0)),
        ("small - large", lambda d: -d["b"] - 1),
        ("log(w, 2)", lambda d: np.log2(d["w"])),
        ("scale(w, center=5, scale=F)", lambda d: d["w"] - 5),
    ],
)
def test_the_response_is_arithmetic_as_in_r(data, left, expected):
    data = data.assign(
        small=data["b"].astype(np.uint64), large=(2 * data["b"] + 1).astype(np.uint64)
    )
    assert_allclose(model(f"{left} ~ f + (1 | a)", data).endog, expected(data))


def test_any_edit_of_a_formula_gives_a_model_or_points_at_the_mistake(data):
    pieces = [*"xfa01()|+-*:/~^, `'[].=#\\$;", "||", "C(", "I(", "poly(", "offset(", "cbind(", "Q("]
    rng, texts = (
        np.random.default_rng(0),
        ["y=2 ~ (1|a)", "*x ~ (1|a)", "y ~ (1|\\)", "y ~ (1)Q(b)"],
    )
    for _ in range(1500):
        text = list("y~x+f+(1+z|a)+(1|b)")
        for place in rng.integers(len(text), size=rng.integers(1, 4)):
            text[place : place + rng.integers(2)] = rng.choice(pieces, rng.integers(3))
        texts.append("".join(text))
    errors = []
    for text in texts:
        try:
            with quietly():
                mlm.LinearMixedModel(text, data)
        except ValueError as error:
            errors.append(error)
    assert 50 < len(errors) < len(texts) - 50
    assert all(type(error) is ValueError and "_column" not in str(error) for error in errors)


def test_a_fit_keeps_the_numeric_columns_inside_its_predictors(data):
    data.loc[3, "y"] = np.nan
    formula = "y ~ poly(x, 2) + z + I(z^2) + I(f == 'top') + log(b + 1) + (log(w) | a) + (1 | b)"
    fit = model(formula, data).prepared
    bare = {v.expression.column: code for code, v in fit.design.variables.items()}
    for name in "xzwb":
        assert_allclose(fit.rows.values[bare[name]], [data[name].drop(3)])
        assert (bare[name] in fit.design.predictors) == (name == "z")
    assert "f" not in bare


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("(0 + x) * z", "0 + x * z"),
        ("z * (x - 1)", "0 + z * x"),
        ("(x + z - 1)^2", "0 + x * z"),
        ("(f + 0) / x", "0 + f / x"),
        ("(-1 + f):x", "0 + f:x"),
        ("x + (z + 0)", "0 + x + z"),
        ("x + ((-1))", "0 + x"),
        ("x + -(1)", "0 + x"),
        ("1 + (0 + x)", "0 + x"),
        ("x + z - (z + 1)", "0 + x"),
        ("(1 + x) * z", "x * z"),
        ("0 + (1 + x) * z", "x * z"),
        ("(0 + x) * (z + 1)", "x * z"),
        ("(1 + x) * (z + 0)", "0 + x * z"),
        ("(0 + x) * z + 1", "x * z"),
        ("0 + x - (z - 1)", "x"),
        ("0 + x - z:(w - 1)", "x"),
        ("0 + (x - 0) * z", "x * z"),
        ("0 + (x + z)^1", "0 + x + z"),
        ("I(x - 1) + np.maximum(z, 0) + (w > 1)", "I(x - 1) + np.maximum(z, 0) + (w > 1)"),
    ],
)
def test_the_last_zero_or_one_decides_on_the_intercept(data, written, meant):
    expected = patsy.dmatrix(meant, data).design_info.column_names
    ours = model(f"y ~ {written} + ({written} | a)", data)
    assert ours.exog_names == ours.prepared.design.groups[0].columns == expected


@pytest.mark.parametrize("term", ["1/x", "x*1"])
def test_arithmetic_with_one_is_no_term(data, term):
    with pytest.raises(ValueError, match="intercept term cannot interact"):
        model(f"y ~ {term} + (1 | a)", data)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("scale(w)", lambda w: (w - w.mean()) / w.std(ddof=0)),
        ("scale(w, T, F)", lambda w: w - w.mean()),
        ("scale(w, scale=2)", lambda w: (w - w.mean()) / 2),
        ("scale(w, center=FALSE)", lambda w: w / (w @ w / 299) ** 0.5),
        ("scale(w, F)", lambda w: w / (w @ w / 299) ** 0.5),
        ("scale(w, center=F, ddof=0)", lambda w: w / (w @ w / 300) ** 0.5),
        ("scale(w, center=1)", lambda w: (w - 1) / ((w - 1) @ (w - 1) / 299) ** 0.5),
        ("scale(w, center=FALSE, scale=FALSE)", lambda w: w),
        ("scale(w, FALSE, sd(w))", lambda w: w / w.std()),
        ("scale(w, 3, 1)", lambda w: w - 3),
        ("standardize(w, center=False)", lambda w: w / w.std(ddof=0)),
    ],
)
def test_scale_takes_rs_arguments(data, call, expected):
    assert_allclose(model(f"y ~ {call} + (1 | a)", data).exog[:, 1], expected(data["w"]))


@pytest.mark.parametrize(
    ("term", "ours"),
    [
        ("C(f, contr.sum)", "C(x, Sum)"),
        ("C(f, 'contr.sum')", "C(x, Sum)"),
        ("C(f, sum)", "C(x, Sum)"),
        ("C(f, contr.treatment(3, base=2))", "Treatment('level')"),
        ("C(f, contr=contr.poly)", "C(x, Poly)"),
        ("C(f, base=2)", "Treatment('level')"),
        ("as.numeric(f)", "astype(float)"),
        ("ordered(f)", "C(x, Poly)"),
        ("factor(f, ordered=TRUE)", "C(x, Poly)"),
        ("I(x - mean(x, na.rm=TRUE))", "Leave it out"),
        ("I(b %in% c(1, 2))", "isin"),
        ("pmax(x, 0)", "np.maximum"),
    ],
)
def test_rs_names_get_our_spelling(data, term, ours):
    with pytest.raises(ValueError, match=re.escape(ours)):
        model(f"y ~ {term} + (1 | a)", data)


def test_the_columns_inside_predictors_are_no_predictors(data):
    data = data.assign(k=data["y"] > 2, w=np.r_[1e12, data["w"][1:]])
    assert mlm.glmer("k ~ log(w) + (1 | a)", data, "binomial").nobs == 300
    small = mlm.lmer("y ~ scale(x) + (1 | a)", data, reml=False)
    large = mlm.lmer("y ~ scale(x) + z + (1 | a)", data.assign(x=2 * data["x"]), reml=False)
    assert mlm.compare(small, large)["df"].iloc[1] == 1
