"""What is made of a generalized fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from dense_glmm import DenseGlmm
from designs import counted
from matplotlib.figure import Figure
from scipy import integrate, optimize, special, stats

import mlmshrink as mlm


@pytest.fixture(scope="module")
def binomial():
    formula = "cbind(y, n - y) ~ f + x + (x | a) + (1 | b)"
    return mlm.glmer(formula, counted("binomial"), "binomial", nagq=1)


@pytest.fixture(scope="module")
def dispersed():
    return mlm.glmer("y ~ x + (1 | a)", counted("negative_binomial"), "negative_binomial", nagq=1)


def test_wald_tests(binomial):
    beta, cov = binomial.params.to_numpy(), binomial.cov_params().to_numpy()
    chi2 = beta[1:3] @ np.linalg.solve(cov[1:3, 1:3], beta[1:3])
    want = [chi2, stats.chi2.sf(chi2, 2)]
    np.testing.assert_allclose(binomial.anova(ddf="asymptotic").loc["f", ["chi2", "p"]], want)
    test = binomial.wald_test(np.eye(len(beta))[1:3], cov_p=cov, use_f=False)
    np.testing.assert_allclose([test.statistic, test.pvalue], want)
    z = binomial.coef_table("asymptotic")
    np.testing.assert_allclose(z["p"], 2 * stats.norm.sf(np.abs(binomial.tvalues)))
    with pytest.raises(ValueError, match="'satterthwaite' or 'asymptotic'"):
        binomial.coef_table("kenward-roger")


def test_means_on_both_scales(binomial):
    beta, x = binomial.params, counted("binomial")["x"].mean()
    linear = beta["Intercept"] + beta["x"] * x + np.r_[0, beta.iloc[1:3]]
    np.testing.assert_allclose(binomial.marginal_means("f")["estimate"], linear)
    means = binomial.marginal_means("f", which="mean")
    np.testing.assert_allclose(means["estimate"], special.expit(linear))
    ratio = binomial.pairwise("f", adjust="none", which="mean").loc["lo / mid"]
    np.testing.assert_allclose(ratio[["upper", "lower"]], np.exp(-binomial.conf_int().iloc[1]))


def test_predictions(binomial):
    new = pd.DataFrame({"f": "lo", "x": [3.0, 3.0], "a": [2, 99], "b": 1})
    fixed, effects = binomial.params["Intercept"] + 3 * binomial.params["x"], binomial.ranef()
    eta = fixed + effects["b"].iloc[1, 0] + np.array([effects["a"].loc[2] @ [1, 3], 0])
    np.testing.assert_allclose(binomial.predict(new, which="linear"), eta)
    np.testing.assert_allclose(binomial.predict(new), special.expit(eta))

    def averaged(centre, variance):
        density = stats.norm(centre, variance**0.5)
        return integrate.quad(lambda v: special.expit(v) * density.pdf(v), -40, 40)[0]

    of_a = np.array([1, 3]) @ binomial.cov_re["a"] @ [1, 3]
    expected = [special.expit(eta[0]), averaged(eta[1], of_a)]
    np.testing.assert_allclose(binomial.predict(new, average=True), expected)
    whole = averaged(fixed, of_a + binomial.cov_re["b"].iloc[0, 0])
    np.testing.assert_allclose(binomial.predict(new, False, average=True), whole)
    ends = binomial.get_prediction(new, random=False).conf_int().iloc[0]
    np.testing.assert_allclose(ends, special.expit(binomial.t_test([1, 0, 0, 3]).conf_int()[0]))


@pytest.mark.parametrize(("family", "link"), [("binomial", "cloglog"), ("poisson", "log")])
def test_shrinkage_starts_from_the_raw_rates(family, link):
    data = counted(family)
    data.loc[data["a"] == 3, "y"] = 0
    formula = "cbind(y, n - y) ~" if family == "binomial" else "y ~ offset(log(n)) +"
    fit, sums = mlm.glmer(f"{formula} (1 | a)", data, family, link=link), data.groupby("a")
    table, linear = fit.shrinkage("a", which="mean"), fit.shrinkage("a")
    np.testing.assert_allclose(table["unpooled"], sums["y"].sum() / sums["n"].sum(), atol=1e-9)
    levels = pd.DataFrame({"a": table.index, "n": 1})
    np.testing.assert_allclose(table["shrunk"], fit.predict(levels))
    np.testing.assert_allclose(table[["lower", "upper"]], fit.get_prediction(levels).conf_int())
    pull = linear["reliability"] * (linear["unpooled"] - linear["pooled"])
    np.testing.assert_allclose(pull, fit.ranef()["a"]["Intercept"])


def test_latent_icc_and_r2(dispersed):
    data, tau2 = counted("negative_binomial"), dispersed.cov_re["a"].iloc[0, 0]
    residual = np.log1p(1 / data["y"].mean() + 1 / dispersed.residual_params["theta"])
    assert dispersed.icc().loc["a", "icc"] == pytest.approx(tau2 / (tau2 + residual))
    fixed = (dispersed.params["x"] * data["x"]).var()
    np.testing.assert_allclose(
        dispersed.r2(), np.array([fixed, fixed + tau2]) / (fixed + tau2 + residual)
    )

    fit = mlm.glmer("cbind(y, n - y) ~ x + (1 | a)", counted("binomial"), "binomial")
    variances = np.r_[
        fit.cov_re["a"].iloc[0], fit.profile("sd(Intercept|a)").conf_int().iloc[0] ** 2
    ]
    icc = fit.icc(0.05).loc["a", ["icc", "lower", "upper"]]
    np.testing.assert_allclose(icc, variances / (variances + np.pi**2 / 3), atol=1e-3)


def test_profile(dispersed):
    dense = DenseGlmm(counted("negative_binomial"), "x", {"a": "1"}, "negative_binomial", "log")
    ends, start = dispersed.profile().conf_int(), dense.pack(dispersed)
    assert list(ends.index) == ["Intercept", "x", "sd(Intercept|a)", "theta"]
    ends.loc["theta"] = np.log(ends.loc["theta"])
    for number, end in enumerate(np.where([1, 0, 1, 0], ends["lower"], ends["upper"])):
        best = optimize.minimize(
            lambda rest, at=number, end=end: dense.laplace(np.insert(rest, at, end)),
            np.delete(start, number), jac="3-point", tol=1e-3,
        )  # fmt: skip
        assert best.fun + 2 * dispersed.llf == pytest.approx(3.841, abs=0.01)


def test_simulation_has_the_models_moments(dispersed):
    drawn, data = dispersed.simulate(4000, seed=1).to_numpy(), counted("negative_binomial")
    mean = dispersed.predict(random=False, average=True).to_numpy()
    tau2, theta = dispersed.cov_re["a"].iloc[0, 0], dispersed.residual_params["theta"]
    assert (drawn.mean(axis=1) / mean).mean() == pytest.approx(1, abs=0.02)
    variance = mean + mean**2 * ((1 + 1 / theta) * np.exp(tau2) - 1)
    assert (drawn.var(axis=1) / variance).mean() == pytest.approx(1, abs=0.06)
    again = mlm.glmer("y ~ x + (1 | a)", data.assign(y=drawn[:, 0]), "negative_binomial", nagq=1)
    assert dispersed.refit(drawn[:, 0]).llf == pytest.approx(again.llf)


@pytest.mark.parametrize("name", ["binomial", "dispersed"])
def test_bootstrap_fits_each_simulated_response(name, request):
    fit = request.getfixturevalue(name)
    draws = fit.bootstrap(6, seed=1).draws
    whole = fit.bootstrap(6, lambda refit: refit.bse, seed=1).draws
    for number, y in fit.simulate(6, seed=1).items():
        refit = fit.refit(y)
        np.testing.assert_allclose(draws.loc[number, refit.params.index], refit.params, atol=1e-3)
        np.testing.assert_allclose(whole.loc[number], refit.bse, rtol=1e-2)


def test_a_separated_replicate_is_infinite():
    data = counted("binomial", trials=1)
    data["rare"] = data.index.isin(data.groupby("y").head(2).index)
    result = mlm.glmer("y ~ rare + (1 | a)", data, "binomial").bootstrap(100, seed=1)
    draws = result.draws["rare[T.True]"]
    assert np.isinf(draws).any()
    assert (~np.isfinite(draws) | (draws.abs() < 6)).all()
    assert result.conf_int(0.02).loc["rare[T.True]"].tolist() == [-np.inf, np.inf]


def test_compare_puts_fits_on_one_footing():
    data = counted("negative_binomial")
    small, large = (mlm.glmer(f"y ~ x + (1 | a){b}", data, "poisson") for b in ("", "+ (1 | b)"))
    table = mlm.compare(large, small)
    assert table["aic"].tolist() == [small.aic, large.aic]
    laplace, nine = (mlm.glmer("y ~ x + (1 | a)", data, "poisson", nagq=n) for n in (1, 9))
    rough = mlm.glmer("y ~ x + (1 | a) + (1 | b)", data, "poisson", nagq=1)
    with pytest.warns(UserWarning, match="nagq=1"):
        table = mlm.compare(rough, nine)
    assert table["chi2"].iloc[1] == pytest.approx(2 * (rough.llf - laplace.llf))

    plain = sm.formula.glm("y ~ x", data, family=sm.families.Poisson()).fit()
    wider = mlm.glmer("y ~ x + (1 | a)", data, "negative_binomial")
    with pytest.warns(UserWarning, match="nagq='auto'"):
        table = mlm.compare(plain, laplace, wider)
    np.testing.assert_allclose(table["llf"], [plain.llf, small.llf, wider.llf], atol=0.01)
    assert table["test"].tolist() == ["", "mixture", "mixture"]
    assert mlm.compare(plain, small, bootstrap=19, seed=1)["p"].iloc[1] == 0.05
    with pytest.raises(ValueError, match="one has a density"):
        mlm.compare(small, mlm.lmer("y ~ x + (1 | a)", data))


def test_residuals_are_those_of_a_glm_given_the_effects(binomial, dispersed):
    data = counted("binomial")
    family = sm.families.NegativeBinomial(alpha=1 / dispersed.residual_params["theta"])
    for fit, kind, n in ((binomial, sm.families.Binomial(), data["n"]), (dispersed, family, 1)):
        y, mean = fit.model.endog, fit.fittedvalues.to_numpy()
        np.testing.assert_allclose(fit.resid_deviance, kind.resid_dev(y, mean, n), atol=1e-6)
        np.testing.assert_allclose(fit.resid_pearson, (y - mean) * np.sqrt(n / kind.variance(mean)))


def test_checks_tell_a_wrong_family_from_the_right_one():
    data = counted("negative_binomial", n=1500, levels=(150, 6))
    formula = "y ~ x + (x | a) + (1 | b)"
    right, wrong = (mlm.glmer(formula, data, name) for name in ("negative_binomial", "poisson"))
    assert stats.kstest(right.quantile_residuals(seed=1), "uniform").pvalue > 0.05
    tails = [(abs(fit.quantile_residuals(seed=1) - 0.5) > 0.475).mean() for fit in (right, wrong)]
    assert tails[0] < 0.065 < 0.08 < tails[1]
    assert right.overdispersion(19, seed=1)["p"] > 0.05
    assert wrong.overdispersion(19, seed=1)["p"] == 0.05


def test_weighted_counts_cannot_be_simulated():
    fit = mlm.glmer("y ~ x + (1 | a)", counted("poisson"), "poisson", weights="w")
    with pytest.raises(ValueError, match="whole numbers of binomial trials"):
        fit.simulate()


def test_lines_are_each_groups_own_glm():
    data = counted("poisson")
    fit, own = mlm.glmer("y ~ x + (x | a)", data, "poisson"), data[data["a"] == 0]
    lines = fit.plot_lines(levels=[0], fig=Figure()).axes[0].lines
    x, y = next(line for line in lines if "no pooling" in line.get_label()).get_data()
    plain = sm.formula.glm("y ~ x", own, family=sm.families.Poisson()).fit()
    np.testing.assert_allclose(y, plain.predict(pd.DataFrame({"x": x})), rtol=1e-6)


def test_the_other_plots_have_their_panels(binomial):
    plots = binomial.plot_shrinkage, binomial.plot_ranef, binomial.plot_diagnostics
    assert [len(plot(fig=Figure()).axes) for plot in plots] == [2, 3, 5]


def test_saving(dispersed):
    loaded, new = pickle.loads(pickle.dumps(dispersed)), counted("poisson", seed=1)
    assert str(loaded.summary()) == str(dispersed.summary())
    assert loaded.bootstrap(3, seed=1).draws.equals(dispersed.bootstrap(3, seed=1).draws)
    loaded.remove_data()
    loaded = pickle.loads(pickle.dumps(loaded))
    assert loaded.shrinkage("a").equals(dispersed.shrinkage("a"))
    assert loaded.predict(new, average=True).equals(dispersed.predict(new, average=True))


def test_quantile_residuals_are_uniform_in_tiny_groups():
    rng, g = np.random.default_rng(0), np.repeat(range(5000), 3)
    y = rng.poisson(np.exp(rng.normal(-1, 1.5, 5000)[g]))
    fit = mlm.glmer("y ~ 1 + (1 | g)", {"y": y, "g": g}, "poisson")
    assert stats.kstest(fit.quantile_residuals(seed=1), "uniform").pvalue > 0.01


def test_profile_without_fixed_effects():
    data = counted("poisson")
    fit = mlm.glmer("y ~ 0 + (1 | a)", data, "poisson", nagq=1)
    dense = DenseGlmm(data, "0", {"a": "1"}, "poisson", "log")
    for end in fit.profile().conf_int().iloc[0]:
        assert dense.laplace([end]) + 2 * fit.llf == pytest.approx(3.841, abs=0.01)


def test_compare_takes_a_glm_of_labels():
    data = counted("binomial", trials=1).astype({"y": bool})
    plain = sm.formula.glm("y ~ x", data, family=sm.families.Binomial()).fit()
    table = mlm.compare(plain, mlm.glmer("y ~ x + (1 | a)", data, "binomial"))
    assert table["llf"].iloc[0] == pytest.approx(plain.llf)


def test_predict_names_a_wrong_random():
    fit = mlm.glmer("y ~ x + (1 | a)", counted("poisson"), "poisson")
    with pytest.raises(ValueError, match="random must be True, False or a list"):
        fit.predict(random=0)
    with pytest.raises(ValueError, match="no random term"):
        mlm.glmer("y ~ x", counted("poisson"), "poisson", nagq=5)
