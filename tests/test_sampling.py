"""The posterior's draws against grids, the dense algebra and simulation-based calibration."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dense import Dense
from scipy import stats

import mlmshrink as mlm
from mlmshrink.bayes.marginal import Marginal
from mlmshrink.bayes.priors import priors
from mlmshrink.bayes.sampler import independent

# Rubin (1981).
SCHOOLS = pd.DataFrame(
    {"y": [28, 8, -3, 7, -1, 1, 18, 12], "se": [15, 10, 16, 11, 9, 11, 10, 18], "g": range(8)}
)


@pytest.fixture(params=["independent", "hamiltonian"])
def sampler(request, monkeypatch):
    if request.param == "hamiltonian":
        monkeypatch.setattr(independent, "_USELESS", 1.0)


def assert_matches_grid(draws, grid, log_density, tolerance=0.04):
    mass = np.exp(log_density - log_density.max())
    cdf = (np.cumsum(mass) - mass / 2) / mass.sum()
    assert stats.kstest(draws, lambda x: np.interp(x, grid, cdf)).statistic < tolerance


def test_eight_schools(sampler):
    fit = mlm.lmer("y ~ 1 + (1 | g)", SCHOOLS, weights=SCHOOLS["se"] ** -2.0, scale=1)
    dense = Dense(SCHOOLS.assign(w=SCHOOLS["se"] ** -2.0), "y ~ 1", {"g": "1"}, "w")
    grid = np.linspace(0.02, 60, 1500)
    density = [-dense.criterion({"g": [[tau**2]]}, 1) / 2 for tau in grid]
    density += stats.t(3, 0, SCHOOLS["y"].std()).logpdf(grid)
    posterior = fit.sample(seed=1)
    assert list(posterior.summary().index) == ["Intercept", "sd(Intercept|g)"]
    assert_matches_grid(posterior.draws["sd(Intercept|g)"], grid, density)


@pytest.mark.parametrize("name", ["far", "inside", "zero"])
def test_two_peaks(name, sampler):
    data = pd.read_csv(Path(__file__).parent / "data" / f"two_peaks_{name}_best.csv")
    dense, prior = Dense(data, "y ~ x", {"g": "1"}), stats.t(3, 0, data["y"].std())
    Z = np.eye(dense.codes["g"].max() + 1)[dense.codes["g"]]
    contrasts = np.linalg.svd(dense.X)[0][:, 2:]
    values, axes = np.linalg.eigh(contrasts.T @ Z @ Z.T @ contrasts)
    logs = np.log(data["y"].std()) + np.linspace(-8, 4, 300)
    tau, sigma = np.meshgrid(np.exp(logs), np.exp(logs), indexing="ij")
    variances = tau[..., None] ** 2 * values.clip(0) + sigma[..., None] ** 2
    density = -(np.log(variances) + (dense.y @ contrasts @ axes) ** 2 / variances).sum(axis=2) / 2
    density += prior.logpdf(tau) + prior.logpdf(sigma) + np.log(tau * sigma)
    draws = mlm.lmer("y ~ x + (1 | g)", data).sample(seed=2).draws["sd(Intercept|g)"]
    assert_matches_grid(np.log(draws), logs, np.logaddexp.reduce(density, axis=1), 0.06)


def test_a_prior_that_conflicts_with_the_data(sleep):
    """The subjects' mean of 250 is far out under the prior, so their variance takes it up."""
    fit = mlm.lmer("Reaction ~ 1 + (1 | Subject)", sleep, scale=2000)
    means, grid = sleep.groupby("Subject")["Reaction"].mean(), np.linspace(1, 900, 900)
    density = [
        stats.multivariate_normal(cov=(tau**2 + 200) * np.eye(18) + 33**2).logpdf(means)
        for tau in grid
    ] + stats.t(3, 0, sleep["Reaction"].std()).logpdf(grid)
    draws = fit.sample(prior={"Intercept": stats.norm(0, 33)}, seed=1).draws[
        "sd(Intercept|Subject)"
    ]
    assert 0.05 < (draws > 120).mean() < 0.95
    assert_matches_grid(draws, grid, density)


def test_gradient(data):
    fit = mlm.lmer("y ~ x + (x + z | a) + (1 | b)", data, weights="w")
    prior = {"x": stats.norm(2, 0.3), "cor": mlm.bayes.LKJ(2), "sd(x|a)": stats.uniform(0.1, 3)}
    marginal, generator = Marginal(fit._fit, priors(fit._fit, prior)), np.random.default_rng(0)
    centre, steps = generator.normal(size=8) / 2, 1e-5 * np.eye(8)
    found = marginal.at(centre + np.r_[steps, -steps, 0 * steps[:1]], generator, gradient=True)
    differences = (found.log_density[:8] - found.log_density[8:16]) / 2e-5
    np.testing.assert_allclose(found.gradient[-1], differences, atol=1e-5)


def test_data_without_information_returns_the_prior(data):
    fit = mlm.lmer("y ~ 1 + (x + z | a)", data, scale=1e12)
    given = {"sd(Intercept|a)": stats.gamma(3), "sd(x|a)": stats.uniform(1, 2)}
    given |= {"Intercept": stats.norm(5, 1e-6)}
    draws = fit.sample(prior=given | {"cor": mlm.bayes.LKJ(2)}, seed=1).draws
    given |= dict.fromkeys(draws.filter(like="cor"), stats.beta(2.5, 2.5, -1, 2))
    assert len(given) == 6
    for name, distribution in given.items():
        assert stats.kstest(draws[name], distribution.cdf).statistic < 0.04


def test_units_and_origins_do_not_matter(data):
    def draws(table):
        fit = mlm.lmer("y ~ x + (x | b)", table, weights="w")
        return fit.sample(3000, seed=1).draws.to_numpy().T

    _, slope, first, second, correlation, sigma = draws(data)
    moved = data.assign(y=1e4 * data["y"] + 1e6, x=(data["x"] + 3) / 100, w=data["w"] * 25)
    first = np.sqrt(first**2 + 9 * second**2 - 6 * correlation * first * second)
    expected = np.array([100 * slope, first, 100 * second, 5 * sigma]) * 1e4
    for ours, theirs in zip(draws(moved)[[1, 2, 3, 5]], expected, strict=True):
        assert stats.ks_2samp(ours, theirs).statistic < 0.03


def nested(rng, truth):
    a, b = np.repeat([[0, 0, 1, 1, 1, 2, 3, 3], range(8)], [1, 4, 2, 3, 3, 5, 2, 2], axis=1)
    effects = truth["sd(Intercept|a)"] * rng.normal(size=4)
    within = truth["sd(Intercept|b)"] * rng.normal(size=8)
    return "(1 | a) + (1 | b)", {"a": a, "b": b, "x": b % 3}, effects[a] + within[b], effects[0]


def sloped(rng, truth):
    a, x, r = np.repeat(range(6), 5), np.tile(np.arange(5.0), 6), truth["cor(Intercept,x|a)"]
    effects = rng.multivariate_normal([0, 0], [[1, r], [r, 1]], 6)
    effects *= [truth["sd(Intercept|a)"], truth["sd(x|a)"]]
    return "(x | a)", {"a": a, "x": x}, effects[a, 0] + effects[a, 1] * x, effects[0, 0]


@pytest.mark.parametrize(
    ("design", "own"),
    [(nested, ["sd(Intercept|b)"]), (sloped, ["sd(x|a)", "cor(Intercept,x|a)"])],
)
def test_simulation_based_calibration(design, own):
    """The truth's rank among the draws is uniform (Talts et al. 2018)."""
    rng, ranks = np.random.default_rng(0), []
    prior = {
        "Intercept": stats.norm(1, 2),
        "x": stats.norm(0, 0.5),
        "sigma": stats.gamma(4, 0, 0.2),
    }
    prior |= dict.fromkeys(["sd(Intercept|a)", own[0]], stats.halfnorm())
    sources = prior | dict.fromkeys(own[1:], stats.beta(2, 2, -1, 2))
    prior |= dict.fromkeys(own[1:], mlm.bayes.LKJ(2))
    for _ in range(200):
        truth = pd.Series({name: source.rvs(random_state=rng) for name, source in sources.items()})
        random, data, deviations, first = design(rng, truth)
        mean = truth["Intercept"] + truth["x"] * data["x"] + deviations
        data["y"] = rng.normal(mean, truth["sigma"])
        posterior = mlm.lmer(f"y ~ x + {random}", data).sample(300, 1, prior, seed=rng)
        effect = posterior.ranef_draws("a", [0]).iloc[:, 0]
        ranks.append([*(posterior.draws[truth.index] < truth).mean(), (effect < first).mean()])
    for column in np.transpose(ranks):
        assert stats.kstest(column, "uniform").pvalue > 0.005
        assert stats.kstest(np.abs(2 * column - 1), "uniform").pvalue > 0.005


def test_seeds_repeat(sleep):
    fit = mlm.lmer("Reaction ~ Days + (Days | Subject)", sleep)
    first, again, other = (fit.sample(50, 2, seed=seed) for seed in (1, 1, 2))
    assert first.draws.equals(again.draws)
    assert first.ranef_draws().equals(again.ranef_draws())
    assert not first.draws.equals(other.draws)
    with pytest.warns(UserWarning, match="not mixed for 'Intercept'"):
        first.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": {"days": stats.norm()}}, "'days'.*'Days'"),
        ({"prior": {"Days": stats.t(3)}}, "'Days' must be one normal"),
        ({"prior": {"Days": stats.norm(0, -1)}}, "'Days' must be one normal"),
        ({"prior": {"sigma": 3}}, "sigma must be a frozen"),
        ({"prior": {"sd": stats.uniform(-3, 1)}}, "allows positive values"),
        ({"prior": {"cor": stats.uniform()}}, "LKJ"),
        ({"prior": stats.norm()}, "must be a dict"),
        ({"draws": 0}, "draws must"),
        ({"draws": 10**12}, "memory"),
    ],
)
def test_refusals(sleep, options, message):
    with pytest.raises(ValueError, match=message):
        mlm.lmer("Reaction ~ Days + (Days | Subject)", sleep).sample(**options)


@pytest.mark.parametrize(
    ("effects", "origin", "prior"),
    [("t", 1e7, None), ("0 + f + t", 2000, None), ("t", 2000, {"cor": mlm.bayes.LKJ(2)})],
)
def test_a_far_origin_leaves_the_slope_alone(sleep, effects, origin, prior):
    sleep["f"] = np.where(sleep["Days"] % 2, "odd", "even")
    formula = f"Reaction ~ t + f + ({effects} | Subject)"
    fits = (mlm.lmer(formula, sleep.assign(t=sleep["Days"] + shift)) for shift in (0, origin))
    near, far = (fit.sample(prior=prior, seed=1).draws["sd(t|Subject)"] for fit in fits)
    assert far.mean() == pytest.approx(near.mean(), rel=0.03)
