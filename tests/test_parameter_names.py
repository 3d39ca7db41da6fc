"""Predictors that are named like a model's other parameters."""

import pytest
from designs import counted, visits
from numpy.testing import assert_allclose
from scipy import stats

import mlmshrink as mlm


@pytest.mark.parametrize(
    ("name", "fit"),
    [
        ("sigma", lambda f, d: mlm.lmer(f"y ~ {f} + (1 | s)", d(visits()))),
        ("sd(Intercept|s)", lambda f, d: mlm.lmer(f"y ~ {f} + (1 | s)", d(visits()))),
        (
            "rho",
            lambda f, d: mlm.lmer(
                f"y ~ {f} + (1 | s)", d(visits()), correlation=mlm.AR1(time="t", within="s")
            ),
        ),
        (
            "theta",
            lambda f, d: mlm.glmer(
                f"y ~ {f} + (1 | a)", d(counted("negative_binomial")), "negative_binomial"
            ),
        ),
    ],
)
def test_the_other_parameter_gets_an_underscore(name, fit):
    named = fit(f"`{name}`", lambda data: data.rename(columns={"x": name}))
    plain, names = fit("x", lambda data: data), {"x": name, name: f"{name}_"}
    expected = plain.bootstrap(4, seed=1).draws.rename(columns=names)
    assert named.bootstrap(4, seed=1).draws.equals(expected)
    assert named.profile().estimate.equals(plain.profile().estimate.rename(names))


@pytest.mark.parametrize("name", ["sigma", "sd", "fixed"])
def test_priors_tell_them_apart(data, name):
    prior = {"x": stats.norm(0, 0.1), "fixed": stats.norm(0, 5)}
    prior |= {"sigma": stats.halfnorm(scale=0.2), "sd": stats.halfnorm(scale=0.1)}
    names = {"x": name, name: f"{name}_"}
    expected = mlm.lmer("y ~ x + (1 | a)", data).sample(draws=50, seed=1, prior=prior)
    fit = mlm.lmer(f"y ~ {name} + (1 | a)", data.rename(columns={"x": name}))
    posterior = fit.sample(draws=50, seed=1, prior={names.get(k, k): v for k, v in prior.items()})
    assert posterior.draws.equals(expected.draws.rename(columns=names))


def test_a_prior_for_the_wrong_sigma_names_the_right_one(data):
    fit = mlm.lmer("y ~ sigma + (1 | a)", data.rename(columns={"x": "sigma"}))
    with pytest.raises(ValueError, match="'sigma_'"):
        fit.sample(prior={"sigma": stats.halfnorm()})


def test_a_regression_on_sigma(data):
    data["sigma"] = data["x"]
    named, plain = (mlm.bayes.regression(f"y ~ {x}", data, 10, seed=1) for x in ("sigma", "x"))
    assert list(named.draws) == ["Intercept", "sigma", "sigma_"]
    assert_allclose(named.draws, plain.draws)
