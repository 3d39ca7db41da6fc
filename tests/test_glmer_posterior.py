"""The posterior of generalized models, against grids, finite differences and SciPy's densities."""

import pickle

import numpy as np
import pandas as pd
import pytest
from drawing import canvas
from numpy.testing import assert_allclose
from scipy import special, stats

import mlmshrink as mlm
from mlmshrink.bayes.generalized import walk
from mlmshrink.bayes.generalized.approximation import Approximation
from mlmshrink.bayes.generalized.coordinates import Coordinates
from mlmshrink.bayes.generalized.priors import generalized_priors
from mlmshrink.engine.families import FAMILIES
from mlmshrink.fitting.generalized_rows import model_of

short = pytest.mark.filterwarnings("ignore:The chains have not mixed", "ignore:.*diverged")


def study(family="poisson", zeros=False):
    rng, row = np.random.default_rng(3), np.arange(150)
    g, h, x = row // 10, row % 6, rng.normal(size=150)
    eta = 0.5 + 0.4 * x + rng.normal(0, 0.6, 15)[g] + rng.normal(0, 0.3, 6)[h]
    noisy = eta + rng.normal(0, 0.5, 150)
    share, count = special.expit(noisy), rng.poisson(np.exp(noisy))
    y = {
        "gamma": np.exp(noisy),
        "tweedie": count * rng.gamma(5, 0.2, 150),
        "beta": share,
        "ordered_beta": np.clip(1.6 * share - 0.45, 0, 1),
        "ordinal": np.digitize(eta + rng.logistic(size=150), [-1, 0.5, 2]),
        "gaussian": noisy,
        "student_t": eta + 0.4 * rng.standard_t(4, 150),
    }.get(family, count + family.startswith("truncated"))
    y = rng.binomial(8, share) if family in ("binomial", "beta_binomial") else y
    return pd.DataFrame({"y": y * ((rng.random(150) > 0.25) | (not zeros)), "x": x, "g": g, "h": h})


@pytest.fixture(scope="module")
def grid():
    """Three binary rows a group, where Laplace's approximation is far off."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(40), 3)
    y = rng.binomial(1, special.expit(rng.normal(0.5, 2, 40)[g]))
    k, u = np.bincount(g, y).astype(int), np.linspace(-6, 6, 121)
    mu, sd = np.meshgrid(np.linspace(-3, 5, 61), (np.arange(80) + 0.5) / 10)
    p = special.expit(mu[..., None] + sd[..., None] * u)
    each = np.array([p**j * (1 - p) ** (3 - j) * stats.norm.pdf(u) for j in range(4)])
    prior = {"Intercept": stats.norm(0, 2), "sd": stats.halfnorm(scale=2)}
    density = np.tensordot(np.bincount(k), np.log(each.sum(axis=3)), 1)
    weight = special.softmax(density + prior["Intercept"].logpdf(mu) + prior["sd"].logpdf(sd))
    rates = (weight * (each * p).sum(axis=3) / each.sum(axis=3)).sum(axis=(1, 2))[k]
    new = p @ stats.norm.pdf(u) * 0.1, p**2 @ stats.norm.pdf(u) * 0.1
    fit = mlm.glmer("y ~ 1 + (1 | g)", {"y": y, "g": g}, "binomial")
    return fit.sample(4000, prior=prior, seed=1), weight, (mu, sd), rates, new


def test_the_posterior_is_that_of_a_grid(grid):
    posterior, weight, parameters, rates, _ = grid
    for (_, row), value in zip(posterior.summary().iterrows(), parameters, strict=True):
        mean = (weight * value).sum()
        sd = (weight * (value - mean) ** 2).sum() ** 0.5
        assert_allclose(row[["mean", "sd"]], [mean, sd], atol=0.05 * sd)
    assert_allclose(posterior.shrinkage("g", which="mean")["shrunk"], rates, atol=0.012)
    icc = (weight * parameters[1] ** 2 / (parameters[1] ** 2 + np.pi**2 / 3)).sum()
    assert posterior.icc().loc["g", "icc"] == pytest.approx(icc, abs=0.01)


def test_the_cells_of_an_unseen_level_share_a_new_effect(grid):
    posterior, weight, _, rates, new = grid
    cells = pd.DataFrame({"g": [0, 1, 99, 99], "n": [1, 3, 5, 5], "part": list("aabb")})
    table, (mean, square) = posterior.poststratify(cells, "n", "part"), (new * weight).sum((1, 2))
    assert_allclose(table["mean"], [rates[:2] @ [0.25, 0.75], mean], atol=0.01)
    assert table.loc["b", "sd"] == pytest.approx((square - mean**2) ** 0.5, rel=0.03)
    assert posterior.poststratify(cells.assign(g=[0, 1, 98, 99]), "n", "part").loc["b", "sd"] < 0.25
    for bad, message in [({"n": np.nan}, "lack a weight"), ({"part": None}, "'part' is missing")]:
        with pytest.raises(ValueError, match=message):
            posterior.poststratify(cells.assign(**bad), "n", "part")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ordinal", {}),
        ("tweedie", {}),
        ("negative_binomial", {"zero": "~ x + (1 | h)"}),
        ("student_t", {"dispersion": "~ x + (1 | g)"}),
    ],
)
def test_the_gradient_is_that_of_the_density(family, options):
    data = study(family, "zero" in options).assign(z=lambda d: np.cos(d.index))
    fit = mlm.glmer("y ~ x + (x + z | g) + (1 | h)", data, family, nagq=1, **options)._fit
    model, rng = model_of(fit), np.random.default_rng(0)
    coordinates = Coordinates(model, generalized_priors(fit, model, None))
    point = (
        rng.normal(0, 0.4, (2, coordinates.size)),
        rng.normal(0, 0.3, (2, model.layout.n_effects)),
    )
    joint = Approximation(model, coordinates, [point]).joint
    start = joint.start(*point)
    assert_allclose(start.carried, point[1], atol=1e-10)
    steps = 1e-5 * np.eye(start.position.shape[1])
    ahead, behind = (joint.at(start.position[0] + s).log_density for s in (steps, -steps))
    assert_allclose(start.gradient[0], (ahead - behind) / 2e-5, rtol=1e-5, atol=1e-5)


@short
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("poisson", {"zero": "~ x + (1 | h)"}),
        ("gamma", {"zero": "~ 1", "dispersion": "~ x + (1 | g)"}),
    ],
)
def test_every_family_has_a_whole_posterior(family, options):
    data, trials = study(family, "zero" in options), family in ("binomial", "beta_binomial")
    left = "cbind(y, 8 - y)" if trials else "y"
    fit = mlm.glmer(f"{left} ~ x + (1 | g)", data, family, nagq=1, **options)
    posterior = pickle.loads(pickle.dumps(fit.sample(100, 2, seed=1)))
    table = posterior.summary().loc[fit.params.index]
    assert ((table["mean"] - fit.params).abs() < 0.8 * table["sd"]).all()
    assert 0.7 < table.loc["x", "sd"] / fit.bse["x"] < 1.4
    assert posterior.icc().loc["g", "lower"] < fit.icc().loc["g", "icc"]
    for factor, which in [(f, w) for f in fit.ranef() for w in ("linear", "mean")]:
        ours, theirs = (each.shrinkage(factor, which=which) for each in (posterior, fit))
        assert ((ours["shrunk"] - theirs["shrunk"]).abs() < ours["se"]).all()
    assert posterior.ranks().index[0] in fit.ranef()["g"]["Intercept"].nlargest(2).index

    simulated = posterior.simulate(200, seed=1).mean()
    assert abs(simulated.mean() - data["y"].mean()) < simulated.std()
    observed = [data["y"].mean() / (8 if trials else 1)]
    observed = np.bincount(data["y"]) / 150 if family == "ordinal" else observed
    whole = posterior.poststratify(data)
    assert ((whole["mean"] - observed).abs() < whole["sd"]).all()
    assert posterior.simulate(3, data.assign(g=99)).notna().all(axis=None)
    assert np.isfinite(posterior.to_datatree(log_likelihood=True)["log_likelihood"][left]).all()
    assert len(posterior.plot_trace("x", canvas()).axes) == 2


@short
def test_the_log_likelihood_is_each_rows_own():
    data = study("ordinal")
    for family in ("negative_binomial", "ordinal"):
        posterior = mlm.glmer("y ~ x + (1 | g)", data, family, nagq=1).sample(5, 1, seed=1)
        draws, y = posterior.draws, data["y"].to_numpy()
        eta = posterior.ranef_draws().to_numpy()[:, data["g"]] + np.outer(draws["x"], data["x"])
        if family == "ordinal":
            cuts = np.c_[[-np.inf] * 5, draws.filter(like="cut"), [np.inf] * 5]
            want = np.log(special.expit(cuts[:, y + 1] - eta) - special.expit(cuts[:, y] - eta))
        else:
            intercept, theta = draws[["Intercept", "theta"]].to_numpy().T[:, :, None]
            want = stats.nbinom.logpmf(y, theta, theta / (theta + np.exp(eta + intercept)))
        tree = posterior.to_datatree(log_likelihood=True)
        assert_allclose(tree["log_likelihood"]["y"][0], want, rtol=1e-7)


def test_a_shapes_prior_counts_as_in_a_linear_model():
    data = study("gaussian")[:60]
    prior = {"fixed": stats.norm(1, 0.3), "sd": stats.expon(), "sigma": stats.uniform(0.5, 0.2)}
    prior["cor"], formula = mlm.bayes.LKJ(3), "y ~ x + (x | g)"
    ours, linear = (
        fit.sample(3000, prior=prior, seed=1).summary()
        for fit in (mlm.glmer(formula, data, "gaussian"), mlm.lmer(formula, data))
    )
    assert ((ours - linear)[["mean", "sd"]].div(linear["sd"], axis=0).abs() < 0.08).all(axis=None)


def test_second_tries_keep_the_posterior_in_a_funnel(monkeypatch):
    """Steps that are far too long leave most of the moves to them."""
    monkeypatch.setattr(walk, "_ACCEPTANCE", 0.3)
    monkeypatch.setattr(walk, "_FAILED", 0.5)
    monkeypatch.setattr(walk, "_LONGEST_STRIDE", 1)
    data, formula = study("gaussian")[:40], "y ~ 1 + (1 | g)"
    prior = {"fixed": stats.norm(0, 5), "sd": stats.expon(scale=2), "sigma": stats.expon()}
    ours, linear = (
        fit.sample(5000, prior=prior, seed=1).draws
        for fit in (mlm.glmer(formula, data, "gaussian"), mlm.lmer(formula, data))
    )
    for share in (0.05, 0.5, 0.95):
        assert_allclose(
            (ours < linear.quantile(share)).mean(),
            share,
            atol=0.06 * share**0.5 * (1 - share) ** 0.5,
        )


@pytest.mark.filterwarnings("ignore:Separation")
def test_default_priors_are_proper_under_separation_and_ignore_units():
    data = study().assign(y=lambda d: d["x"] > 0)
    plain, moved = (
        mlm.glmer("y ~ x + (1 | g)", d, "binomial").sample(seed=1)
        for d in (data, data.assign(x=2000 + data["x"] * 1000))
    )
    slope = plain.summary().loc["x"]
    assert 3 < slope["lower"] < slope["upper"] < 15
    assert 1000 * moved.draws["x"].mean() == pytest.approx(slope["mean"], abs=0.15 * slope["sd"])
    assert np.isfinite(plain.shrinkage(which="mean")).all(axis=None)


def test_what_is_refused():
    fit = mlm.glmer("y ~ x + (1 | g)", study("tweedie"), "tweedie", nagq=1)
    with pytest.raises(ValueError, match="between 1 and 2"):
        fit.sample(prior={"power": stats.uniform(3, 1)})
    with pytest.raises(ValueError, match="'sigma', which is not a parameter"):
        fit.sample(prior={"sigma": stats.expon()})
    with pytest.raises(ValueError, match="Take fewer"):
        fit.sample(10**11)


def test_divergences_are_reported():
    draws = pd.DataFrame({"a": np.random.default_rng(0).normal(size=4000)})
    posterior = mlm.bayes.Draws(draws, 4, np.arange(4000) < 50)
    with pytest.warns(UserWarning, match="50 of 4,000 trajectories diverged"):
        assert posterior.summary().columns.name == "50 divergent"
    assert posterior.to_datatree()["sample_stats"]["diverging"].sum() == 50
