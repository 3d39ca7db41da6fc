"""Simulating other studies, and power, against exact results and loops over single fits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from drawing import canvas, drawn
from numpy.testing import assert_allclose
from scipy import special, stats

import mlmshrink as mlm
from mlmshrink.fitting import replicates
from mlmshrink.fitting.replicates import Batch
from mlmshrink.inference import anova, power

TRIAL = "y ~ arm + (1 | g)"
TRUTH = {"Intercept": 0, "arm": 0.8, "sd(Intercept|g)": 0.6, "sigma": 1}


@pytest.fixture
def trial():
    return pd.DataFrame({"g": np.repeat(range(16), 12), "arm": np.repeat([0, 1], 96), "n": 10})


def exact_power(groups):
    shift, cut = 0.8 / np.sqrt((0.36 + 1 / 12) * 4 / groups), stats.t.isf(0.025, groups - 2)
    return stats.nct.sf(cut, groups - 2, shift) + stats.nct.sf(cut, groups - 2, -shift)


def test_a_cluster_trial_has_the_power_of_its_t_test(trial):
    table = mlm.power(TRIAL, trial, TRUTH, n=3000, groups={"g": [10, 16, 30]}, seed=1)
    assert table.index.tolist() == [(10, "arm"), (16, "arm"), (30, "arm")]
    assert_allclose(table["power"], exact_power(np.array([10, 16, 30])), atol=0.025)
    assert_allclose(
        table["upper"] - table["lower"],
        3.92 * stats.bernoulli.std(table["power"]) / 3000**0.5,
        rtol=0.05,
    )
    assert not table["failed"].any()
    (axes,) = mlm.plot_power(table, fig=canvas()).axes
    assert_allclose(drawn(axes, "arm"), [[10, 16, 30], table["power"]])


def test_a_pilot_gives_the_rest_and_workers_change_nothing(trial):
    pilot = mlm.lmer(TRIAL, trial.assign(y=np.random.default_rng(0).normal(size=192) + trial["g"]))
    pilot = pickle.loads(pickle.dumps(pilot))
    larger = {"g": np.repeat(list("abcdefghijklmnopqrstuvwx"), 12), "arm": np.repeat([0, 1], 144)}
    table = mlm.power(pilot, larger, TRUTH, n=2000, seed=2)
    assert table.loc["arm", "power"] == pytest.approx(exact_power(24), abs=0.03)
    null = mlm.power(pilot, params={"arm": 0}, n=2000, seed=3)
    assert null.loc["arm", "power"] == pytest.approx(0.05, abs=0.015)
    assert null.equals(mlm.power(pilot, params={"arm": 0}, n=2000, seed=3, n_jobs=2))


@pytest.mark.parametrize("options", [{}, {"reml": False, "weights": "w"}, {"scale": 1.0}])
def test_tests_of_a_batch_are_those_of_single_fits(data, options):
    fit = mlm.lmer("y ~ f * x + (1 + x | a) + (1 | b)", data, **options)
    simulator, hypotheses = fit._fit.simulator(), list(anova.term_hypotheses(fit._fit, 3).values())
    tests = power._Tests(simulator, hypotheses, None, True, 0.05)
    found = tests(Batch(12, np.random.default_rng(0)))
    responses = simulator.responses(simulator.draw(Batch(12, np.random.default_rng(0))))
    singles = [fit.refit(y) for y in responses.T]
    assert_allclose(found.p, [one.anova()["p"] for one in singles], atol=2e-4)
    assert found.singular.tolist() == [one.singular for one in singles]


def test_sparing_the_df_changes_no_decision(data, monkeypatch):
    fit = mlm.lmer("y ~ f * z + (1 + z | b) + (1 | a)", data)
    monkeypatch.setattr(replicates, "_REPLICATES", 10)
    spared = mlm.power(fit, n=400, seed=0)
    monkeypatch.setattr(power, "_SCOUTS", 400)
    assert spared.equals(mlm.power(fit, n=400, seed=0))


@pytest.mark.parametrize(
    ("left", "options", "others"),
    [
        ("cbind(k, n - k)", {"family": "binomial"}, {}),
        ("share", {"family": "binomial", "weights": "n"}, {}),
        ("y", {"family": "negative_binomial"}, {"theta": 5}),
        ("y", {"correlation": mlm.AR1(time="t", within="g")}, {"sigma": 1, "rho": 0.5}),
        ("log(y)", {"variance_by": "arm"}, {"sigma": 1, "ratio(1|arm)": 3}),
        ("y", {"ddf": "kenward-roger"}, {"sigma": 1}),
    ],
)
def test_each_kind_of_model_finds_a_large_effect_and_not_a_null_one(trial, left, options, others):
    trial = trial.assign(t=np.tile(range(12), 16), x=np.tile([0, 1], 96))
    truth = {"Intercept": 0, "arm": 0, "x": 1, "sd(Intercept|g)": 0.5} | others
    formula = f"{left} ~ arm + x + (1 | g)"
    table = mlm.power(formula, trial, truth, n=40, groups={"g": 20}, seed=0, **options).loc[20]
    assert table.loc["arm", "power"] < 0.2
    assert table.loc["x", "power"] == 1
    assert not table["failed"].any()


def test_new_rows_have_the_stated_mean_and_covariance(data):
    data["t"] = data.groupby("a").cumcount()
    options = {"correlation": mlm.AR1(time="t", within="a"), "variance_by": "f", "weights": "w"}
    fit = mlm.lmer("y ~ scale(z) + x + offset(z) + (1 + x | a)", data, **options)
    fit.remove_data()
    new = pd.DataFrame({"a": list("pppq"), "t": [0, 1, 3.5, 0], "x": [0, 1, 2, 1], "z": 2.0})
    new = new.assign(f=["lo", "top", "lo", "lo"], w=[1, 1, 4, 1]).set_axis([7, 7, 3, 1])
    params = {"x": 3, "sd(Intercept | a)": 1, "sd(x|a)": 0.5, "cor(Intercept,x|a)": -0.6}
    params |= {"sigma": 2, "rho": 0.7, "ratio(top|f)": 4}
    draws = fit.simulate(40_000, new=new, params=params, weights="w", seed=0)
    assert draws.index.equals(new.index)
    mean = fit.predict(new, random=False) + (3 - fit.params["x"]) * new["x"]
    assert_allclose(draws.mean(axis=1), mean, atol=0.06)
    z, sds, t = np.c_[np.ones(4), new["x"]], np.array([2, 4, 1, 2]), new["t"].to_numpy()
    covariance = (
        z @ [[1, -0.3], [-0.3, 0.25]] @ z.T + 0.7 ** abs(t[:, None] - t) * sds * sds[:, None]
    )
    covariance[3, :3] = covariance[:3, 3] = 0
    assert_allclose(np.cov(draws), covariance, rtol=0.03, atol=0.1)


def test_new_binomial_rows_have_their_own_trials_and_group_means(data):
    data["k"] = (data["y"] > 2) + 1 * (data["y"] > 3)
    fit = mlm.glmer("cbind(k, n - k) ~ group_mean(x, a) + (1 | a)", data.assign(n=2), "binomial")
    new = {"a": [0, 0, 1, 1], "x": [0, 2, -1, np.nan], "n": [10, 100, 1000, 5]}
    params = {"Intercept": 0, "group_mean(x,a)": 1, "sd(Intercept|a)": 0}
    means = fit.simulate(4000, new=new, params=params, seed=0).mean(axis=1)
    assert_allclose(means, special.expit([1, 1, -1, np.nan]) * new["n"], rtol=0.02)


def test_added_groups_bring_what_is_nested_and_share_what_is_crossed():
    cells = pd.MultiIndex.from_product([range(6), range(2), range(5)], names=["a", "b", "item"])
    design = cells.to_frame(index=False).assign(arm=lambda d: d["a"] >= 4)
    fit = mlm.lmer("y ~ arm + (1 | a/b) + (1 | item)", design.assign(y=np.sin(np.arange(60) ** 2)))
    design, rows = power.resized(fit._fit.design, fit._fit.rows, "a", 9)
    assert {g.name: len(g.levels) for g in design.groups} == {"a": 9, "a:b": 18, "item": 5}
    assert rows.build(design.fixed, slice(0, 90))[1].mean() == pytest.approx(1 / 3)


def test_a_trial_without_random_effects_grows_by_its_series():
    visits = pd.MultiIndex.from_product([range(20), range(3)], names=["id", "visit"])
    design = visits.to_frame(index=False).eval("arm = id % 2")
    truth = {"Intercept": 0, "arm": 0.5, "sigma": 1, "rho": 0.4}
    within = mlm.CompoundSymmetry(within="id")
    table = mlm.power(
        "y ~ arm", design, truth, n=300, groups={"id": 60}, seed=0, correlation=within
    )
    shift = 0.5 / np.sqrt((0.4 + 0.6 / 3) * 4 / 60)
    assert table["power"].item() == pytest.approx(stats.nct.sf(2.0017, 58, shift), abs=0.07)


def test_known_blocks_are_repeated_with_their_studies():
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({"g": np.repeat(range(10), 3), "x": generator.normal(size=30)})
    sds = generator.uniform(0.5, 2, 30)
    known = np.kron(np.eye(10), 0.8 + 0.2 * np.eye(3)) * np.outer(sds, sds)
    order = generator.permutation(30)
    rows["y"] = generator.normal(size=30) + rows["g"]
    given = mlm.KnownCovariance(known[order][:, order])
    pilot = mlm.lmer("y ~ x + (1 | g)", rows.iloc[order], correlation=given)
    truth = {"x": 0.1, "sd(Intercept|g)": 1}
    table = mlm.power(pilot, params=truth, groups={"g": [5, 40]}, n=400, seed=0)
    covariance, matrix = known + np.kron(np.eye(10), np.ones((3, 3))), np.c_[[1] * 30, rows["x"]]
    for (count, _), found in table["power"].items():
        some = slice(3 * count)
        information = matrix[some].T @ np.linalg.solve(covariance[some, some], matrix[some])
        shift = 0.1 / np.sqrt(np.linalg.inv(information * max(count / 10, 1))[1, 1])
        assert found == pytest.approx(special.ndtr([shift - 1.96, -shift - 1.96]).sum(), abs=0.06)
    with pytest.raises(ValueError, match="matrix for the fitted rows only"):
        pilot.simulate(new=rows)


def test_bad_arguments_are_named(trial, data):
    fit = mlm.lmer("y ~ f + (1 + x + z | a)", data, weights="w")
    impossible = {"cor(Intercept,x|a)": 0.9, "cor(Intercept,z|a)": 0.9, "cor(x,z|a)": -0.9}
    for call, message in (
        (lambda: mlm.power(TRIAL, trial), r"no value for 'Intercept', 'arm', 'sd\(Intercept\|g\)'"),
        (lambda: mlm.power(TRIAL, trial, TRUTH | {"icc": 1}), "no parameter 'icc'.*'sigma'"),
        (lambda: mlm.power(TRIAL, trial, TRUTH | {"sigma": 0}), "sigma must be positive"),
        (lambda: mlm.power(TRIAL, trial, TRUTH, groups=[10]), "must name the factor"),
        (lambda: mlm.power(TRIAL, trial, TRUTH, groups={"g": 2}), "2 levels of 'g' cannot be"),
        (lambda: mlm.power(TRIAL, trial, TRUTH, groups={"g": 1}), "1 levels of 'g' cannot be"),
        (lambda: mlm.power("cbind(s, f) ~ (1 | g)", trial, family="binomial"), "Give the trials"),
        (lambda: mlm.power("rt ~ am + (1 | g)", trial), "\n +rt ~ am"),
        (lambda: mlm.power(fit, family="poisson"), "takes no family"),
        (lambda: fit.simulate(params=impossible), "No covariance matrix"),
        (lambda: fit.simulate(params={"sigma": "1"}), "finite number"),
        (lambda: fit.simulate(new=data), "weights="),
        (lambda: fit.simulate(new=data.drop(columns="a"), weights="w"), "no column 'a'"),
        (lambda: mlm.plot_power(mlm.power(TRIAL, trial, TRUTH, n=5)), "groups="),
    ):
        with pytest.raises(ValueError, match=message):
            call()
