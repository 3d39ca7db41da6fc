"""Everything that a generalized fit offers, with every family, and at the families' edges."""

import io

import numpy as np
import pandas as pd
import pytest
from drawing import canvas, drawn
from numpy.testing import assert_allclose
from responses import SHAPES, draw
from scipy import stats

import mlmshrink as mlm

GRADES = ["bad", "poor", "unused", "fair", "good"]
RANDOM = "~ z + (1 | g)"
CASES = [
    ("binomial", {"zero": "~ 1"}),
    ("beta_binomial", {"dispersion": "~ z"}),
    ("poisson", {"zero": RANDOM}),
    ("negative_binomial", {"zero": "~ z", "dispersion": "~ f"}),
    ("negative_binomial1", {}),
    ("truncated_poisson", {"zero": "~ f"}),
    ("truncated_negative_binomial", {}),
    ("gamma", {"zero": RANDOM}),
    ("tweedie", {}),
    ("beta", {}),
    ("ordered_beta", {}),
    ("gaussian", {"dispersion": RANDOM}),
    ("student_t", {}),
    ("ordinal", {}),
]
# The family, its options, and the simpler one that made the data.
EDGES = [
    ("poisson", {"zero": "~ z"}, "poisson"),
    ("negative_binomial", {"zero": "~ 1"}, "binomial"),
    ("negative_binomial1", {"dispersion": "~ 1"}, "binomial"),
    ("ordered_beta", {}, "beta"),
    ("student_t", {}, "beta"),
]


def study(family, options, seed=0, groups=14, size=14):
    rng, n = np.random.default_rng(seed), groups * size
    g, (x, z), f = np.arange(n) // size, rng.normal(size=(2, n)), rng.integers(3, size=n)
    effects, shapes = rng.normal(size=(3, groups))[:, g], dict(SHAPES[family])
    if "dispersion" in options:
        random = 0.5 * effects[1] * ("|" in options["dispersion"])
        shapes[next(iter(shapes))] *= np.exp(0.3 * z + random)
    y = draw(family, 0.5 + 0.4 * x + 0.3 * (f == 1) + 0.6 * effects[0], np.full(n, 6), shapes, rng)
    if "zero" in options:
        y = y * (rng.logistic(size=n) > 0.6 * z - 1 + effects[2] * ("|" in options["zero"]))
    if family == "ordinal":
        y = pd.Categorical.from_codes(y + (y > 1), GRADES, ordered=True)
    data = pd.DataFrame({"y": y, "x": x, "z": z, "f": np.array(list("abc"))[f], "g": g})
    return data.set_axis(np.arange(n)[::-1] // 2)


def fitted(data, family, options, right="x + f + (1 | g)"):
    left = "cbind(y, 6 - y)" if family in ("binomial", "beta_binomial") else "y"
    return mlm.glmer(f"{left} ~ {right}", data, family, **{"nagq": 1} | options)


def as_numbers(fit, responses):
    """On the scale of the fitted values."""
    if fit.family == "ordinal":
        return np.column_stack([column.cat.codes for _, column in responses.items()])
    return responses.to_numpy() / (6 if "cbind" in fit.model.formula else 1)


def mean_of(fit, predicted):
    return np.asarray(predicted @ np.arange(5) if fit.family == "ordinal" else predicted)


def predicts(fit, data):
    assert_allclose(fit.fittedvalues, mean_of(fit, fit.predict(data)))
    assert_allclose(fit.fittedvalues + fit.resid, fit.model.endog, atol=1e-7)
    assert np.isfinite([fit.resid_pearson, fit.resid_deviance]).all()
    # Every row is a group of its own, so that the draws are independent.
    rows = data.iloc[np.arange(40_000) % 4].assign(g=np.arange(40_000) + 100)
    draws = as_numbers(fit, fit.simulate(new=rows, seed=0)).reshape(-1, 4)
    averaged = mean_of(fit, fit.predict(rows[:4], average=True))
    assert (np.abs(draws.mean(axis=0) - averaged) < 4 * stats.sem(draws)).all()
    for new, random in ((data, True), (rows[:4], True), (data, False)):
        table = fit.get_prediction(new, random).summary_frame()
        assert_allclose(table["mean"], fit.predict(new, random))
        assert np.all(table["mean_ci_lower"] <= table["mean"])
        assert np.all(table["mean"] <= table["mean_ci_upper"])


def has_effects(fit, data):
    at = {"x": 0.5} | ({"z": 1} if "z" in "".join(fit.params.index).replace("zero", "") else {})
    cells, means = (
        pd.DataFrame({"f": list("abc")} | at),
        fit.marginal_means("f", at=at, which="mean"),
    )
    table = fit.get_prediction(cells, random=False).summary_frame()
    if fit.family == "ordinal":
        table = table.drop(columns="unused", level=1)
    for ours, theirs in (("estimate", "mean"), ("se", "mean_se"), ("lower", "mean_ci_lower")):
        if fit.family != "ordinal" or ours != "lower":
            assert_allclose(means[ours], np.ravel(table[theirs], "F"), 1e-4)
    low, high = (fit.predict(cells.assign(x=x), random=False) for x in (0.4999, 0.5001))
    slopes = np.ravel(pd.DataFrame(high - low).drop(columns="unused", errors="ignore"), "F") / 2e-4
    assert_allclose(fit.slopes("x", "f", at=at, which="mean")["estimate"], slopes, 1e-4, 1e-7)
    assert fit.pairwise("f", which="mean")["p"].between(0, 1).all()
    terms, tests = fit.wald_test_terms().table["pvalue"], fit.anova()["p"]
    assert_allclose(tests, terms[tests.index])
    assert_allclose(tests, fit.anova(2)["p"])
    assert tests["x"] == pytest.approx(fit.pvalues["x"])
    assert fit.t_test_pairwise("f").result_frame["coef"].iloc[0] == fit.params["f[T.b]"]
    assert all(name in fit.summary().as_text() for name in fit.params.index)
    assert mlm.table(fit).to_frame().loc["Fixed effects"].shape[0] == len(fit.params)
    for plot in (fit.plot_effects, fit.plot_coefficients):
        assert plot(fig=canvas()).axes


def shrinks(fit, data):
    for factor, coefficients in fit.coef().items():
        table = fit.shrinkage(factor)
        assert_allclose(table["shrunk"], coefficients["Intercept"])
        assert fit.shrinkage(factor, which="mean")["shrunk"].notna().all()
    table = fit.shrinkage("g", which="mean")
    for name, values in (("unpooled", fit.model.endog), ("shrunk", fit.fittedvalues.to_numpy())):
        assert_allclose(table[name], pd.Series(values).groupby(data["g"].values).mean(), atol=1e-7)
    assert table["shrunk"].between(table["lower"], table["upper"]).all()
    for plot in (fit.plot_shrinkage, fit.plot_ranef, fit.plot_diagnostics):
        assert plot(fig=canvas()).axes
    (axes,) = fit.plot_lines(x="x", levels=[3], fig=canvas()).axes
    x, curve = drawn(axes, "partial pooling")
    assert 0 < np.interp(0, x, curve) / table.loc[3, "shrunk"] < 3


def splits_its_variance(fit, data):
    (icc,), r2 = fit.icc(0.05).itertuples(), fit.r2()
    assert icc.lower <= icc.icc < icc.upper < 1
    assert icc.variance == pytest.approx(fit.cov_re["g"].iloc[0, 0])
    assert r2["conditional"] == pytest.approx(1 - (1 - r2["marginal"]) * (1 - icc.icc))


def is_simulated_and_profiled(fit, data):
    response = fit.simulate(seed=0)[0]
    options = {role: part.text for role, part in fit._fit.design.secondary.items()}
    again = fitted(data.assign(y=response.array), fit.family, options)
    assert fit.refit(response).llf == pytest.approx(again.llf, abs=1e-3)
    replicates = fit.bootstrap(3, seed=0)
    names = replicates.estimate.index
    assert replicates.icc().index.tolist() == ["g"]
    assert (
        fit.simulate(
            params=replicates.draws.iloc[0].replace([np.inf, -np.inf], np.nan).dropna(), seed=0
        )
        .notna()
        .all(axis=None)
    )
    chosen = [name for name in names if not name.endswith(("x", "]"))]
    profile = fit.profile(chosen)
    ends, known = profile.conf_int(), profile.estimate.notna()
    assert profile.estimate.between(ends["lower"], ends["upper"])[known].all()
    power = mlm.power(fit, params={"x": 1.0}, n=3, seed=0)
    assert power.loc["x", "power"] == 1
    smaller = fitted(data, fit.family, options, "f + (1 | g)")
    assert mlm.compare(fit, smaller).iloc[1][["df", "test"]].tolist() == [1, "chi2"]


def is_saved(fit, data):
    for remove_data in (False, True):
        fit.save(file := io.BytesIO(), remove_data)
        loaded = mlm.load(io.BytesIO(file.getvalue()))
        for table in (
            lambda fit: fit.get_prediction(data).summary_frame(),
            lambda fit: fit.shrinkage("g"),
            lambda fit: fit.anova(),
            lambda fit: fit.icc(),
            lambda fit: fit.simulate(new=data, seed=0),
        ):
            pd.testing.assert_frame_equal(table(loaded), table(fit))


CHECKS = [predicts, has_effects, shrinks, splits_its_variance, is_simulated_and_profiled, is_saved]


@pytest.mark.parametrize(("family", "options", "truth"), [(*case, None) for case in CASES] + EDGES)
def test_everything_works(family, options, truth):
    data = study(truth or family, {} if truth else options)
    fit = fitted(data, family, options)
    assert fit.converged
    for check in CHECKS:
        check(fit, data)
    if truth is None:
        assert stats.kstest(fit.quantile_residuals(seed=0), "uniform").pvalue > 0.05
        assert 0.6 < fit.overdispersion(5, seed=0)["ratio"] < 1.6
    else:
        assert fit.separated or np.isinf(fit.residual_params).any()
