"""Simulation, refitting and the parametric bootstrap."""

import numpy as np
import pandas as pd
import pytest
from designs import crossed
from numpy.testing import assert_allclose

import mlmshrink as mlm
from mlmshrink.engine.optimiser import minimise
from mlmshrink.fitting import replicates

FORMULA = "y ~ x + offset(z) + (1 + x | a) + (1 | b)"


@pytest.fixture
def fit():
    data = crossed(2, n=60, levels=(8, 4))
    return mlm.lmer(FORMULA, data.assign(x=data["x"] + 3), weights="w")


def test_simulations_have_the_models_mean_and_covariance(fit):
    root = np.linalg.cholesky(fit.marginal_cov(slice(None)))
    white = np.linalg.solve(
        root, fit.simulate(20_000, seed=0).sub(fit.predict(random=False), axis=0)
    )
    assert np.abs(white.mean(axis=1)).max() < 4.5 / 20_000**0.5
    assert np.abs(np.cov(white) - np.eye(60)).max() < 0.04


def test_refit_is_a_fit_to_the_new_response(data):
    data.loc[[4, 9], "x"] = np.nan
    fit, expected = mlm.lmer(FORMULA, data), mlm.lmer(FORMULA, data.assign(y=data["w"]))
    for y in (data["w"], data["w"].drop([4, 9]).to_numpy(), data[["w"]]):
        pd.testing.assert_frame_equal(fit.refit(y).coef_table(), expected.coef_table())
    with pytest.raises(ValueError, match="finite number in each fitted row"):
        fit.refit(data["w"].where(data.index > 0))
    with pytest.raises(ValueError, match="298 rows"):
        fit.refit([1, 2])


def test_replicates_are_fits_to_the_simulated_responses(fit):
    result, responses = fit.bootstrap(12, seed=5), fit.simulate(12, seed=5)
    custom = fit.bootstrap(
        12, lambda again: {"llf": again.llf, "resid": again.resid.iloc[0]}, seed=5
    )
    refits = [fit.refit(responses[number]) for number in range(12)]
    assert_allclose(result.draws[["Intercept", "x"]], [again.params for again in refits], atol=1e-3)
    assert_allclose(result.draws["sigma"], [again.scale**0.5 for again in refits], rtol=1e-3)
    assert_allclose(
        result.draws["sd(x|a)"], [r.cov_re["a"].loc["x", "x"] ** 0.5 for r in refits], atol=1e-3
    )
    assert_allclose(custom.draws["llf"], [again.llf for again in refits], atol=1e-6)
    assert_allclose(custom.draws["resid"], [again.resid.iloc[0] for again in refits], atol=1e-3)
    iccs = [again.icc().loc["a", "icc"] for again in refits]
    assert_allclose(
        result.icc(0.2).loc["a", ["lower", "upper"]], np.quantile(iccs, [0.1, 0.9]), atol=1e-3
    )


def test_draws_spread_as_the_standard_errors_say(sleep):
    fit = mlm.lmer("Reaction ~ Days + (Days | Subject)", sleep)
    summary = fit.bootstrap(3000, seed=1).summary()
    assert_allclose(summary["sd"][:2], fit.bse, rtol=0.05)
    assert summary["estimate"].between(summary["lower"], summary["upper"]).all()


def test_draws_do_not_depend_on_the_workers(fit, monkeypatch):
    monkeypatch.setattr(replicates, "_REPLICATES", 5)
    one, two = (fit.bootstrap(12, lambda again: again.params, seed=3, n_jobs=n) for n in (1, 2))
    pd.testing.assert_frame_equal(one.draws, two.draws, check_exact=True)
    assert not one.draws.duplicated().any()


def test_failures_are_counted_openly(fit, monkeypatch):
    def fragile(again):
        return 1 / int(again.params["x"] <= fit.params["x"])

    with pytest.warns(UserWarning, match="of 20 replicates failed.*ZeroDivisionError"):
        result = fit.bootstrap(20, fragile, seed=0)
    expected = fit.bootstrap(20, seed=0).draws["x"] > fit.params["x"]
    assert result.failures.index.tolist() == expected.index[expected].tolist()
    assert len(result.draws) + result.failed == 20
    assert f"{result.failed} failed" in repr(result)

    monkeypatch.setattr(minimise, "MAX_ITERATIONS", 1)
    with pytest.warns(UserWarning, match="20 of 20 .* no convergence"):
        assert fit.bootstrap(20).conf_int().isna().all(axis=None)


def test_bad_requests_are_refused(fit):
    with pytest.raises(ValueError, match="positive integer"):
        fit.bootstrap(0)
    with pytest.raises(ValueError, match="must return numbers"):
        fit.bootstrap(5, lambda again: "text")
    with pytest.raises(ValueError, match="GB of memory"):
        fit.simulate(10**12)


@pytest.mark.filterwarnings("ignore:.*draws new groups")
def test_a_statistic_is_matched_by_its_labels(fit):
    def effects(again):
        return again.ranef()["a"]["x"]

    plain = fit.bootstrap(10, effects, seed=np.random.RandomState(0)).draws
    ranked = fit.bootstrap(
        10, lambda r: effects(r).sort_values(), seed=np.random.RandomState(0)
    ).draws
    pd.testing.assert_frame_equal(ranked[plain.columns], plain)
    with pytest.warns(UserWarning, match="labels differ"):
        fit.bootstrap(10, lambda r: effects(r).nlargest(1), seed=0)


def test_a_statistic_of_a_known_group_is_sent_to_the_posterior(sleep, recwarn):
    fit, new = mlm.lmer("Reaction ~ Days + (1 | Subject)", sleep), sleep[:1]
    for statistic in (
        lambda f: f.ranef()["Subject"].iloc[3, 0],
        lambda f: f.predict(new),
        lambda f: f.shrinkage("Subject")["shrunk"],
    ):
        with pytest.warns(UserWarning, match=r"draws new groups.*sample\(\)"):
            fit.bootstrap(2, statistic, seed=1)
    for statistic in (
        lambda f: f.predict(new, random=False),
        lambda f: f.predict(new.assign(Subject=0)),
        lambda f: f.ranef()["Subject"].std(),
        lambda f: f.resid.abs().max(),
    ):
        fit.bootstrap(2, statistic, seed=1)
    assert not recwarn
