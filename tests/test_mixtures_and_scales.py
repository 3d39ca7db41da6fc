"""Errors and intervals where the rows curve the wrong way, or the response has odd units."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tools.numdiff import approx_hess3

import mlmshrink as mlm
from mlmshrink.engine.generalized import accuracy


def study(seed, groups=24, size=5):
    rng, g = np.random.default_rng(seed), np.arange(groups * size) // size
    mean, other = rng.normal(size=(2, groups))[:, g]
    kept = rng.random(len(g)) > special.expit(other - 1)
    return pd.DataFrame(
        {
            "g": g,
            "y": 0.6 * mean + np.exp(0.4 * other) * rng.normal(size=len(g)),
            "count": rng.poisson(np.exp(0.3 + mean)) * kept,
            "amount": np.exp(mean) * rng.gamma(2, size=len(g)),
        }
    )


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_errors_under_inflation_are_those_of_the_likelihood(seed):
    data = study(seed, groups=40)
    fit = mlm.glmer("count ~ 1 + (1 | g)", data, "poisson", zero="~ (1 | g)")
    y, fine = data["count"].to_numpy(), np.linspace(-5, 5, 161)
    coarse, weights = special.roots_hermitenorm(11)
    prior = (np.log(weights) - fine[:, None] ** 2 / 2)[:, :, None]

    def loglik(p):
        own = stats.poisson.logpmf(y, np.exp(p[0] + p[2] * fine[:, None, None]))
        logit = p[1] + p[3] * coarse[:, None]
        rows = np.where(y, own, np.logaddexp(own, logit)) - np.logaddexp(0, logit)
        return special.logsumexp(rows.reshape(161, 11, 40, 5).sum(3) + prior, (0, 1)).sum()

    at = np.r_[fit.params, fit.variance_components()["sd"]]
    errors = np.linalg.inv(-approx_hess3(at, loglik, 1e-3)).diagonal()[:2] ** 0.5
    assert_allclose(fit.bse, errors, rtol=0.05)


def test_a_mean_that_trades_with_its_dispersion_has_sound_intervals():
    for seed in range(25):
        fit = mlm.glmer("y ~ 1 + (1 | g)", study(seed, size=3), "gaussian", dispersion="~ (1 | g)")
        # The groups' own means have an error of about 0.7.
        assert (fit.shrinkage("g")["se"] < 1).all()


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize(
    ("family", "options"), [("student_t", {}), ("gaussian", {"dispersion": "~ (1 | g)"})]
)
def test_intervals_do_not_depend_on_the_units(family, options, unit):
    def numbers(size):
        data = study(0).assign(y=lambda d: size * d["y"])
        fit = mlm.glmer("y ~ 1 + (1 | g)", data, family, **options)
        spreads = fit.get_prediction(data.head(1), which="dispersion").conf_int()
        return np.r_[fit.conf_int()[:1], fit.shrinkage("g")[["lower", "upper"]], spreads] / size

    assert_allclose(numbers(unit), numbers(1), atol=2e-3)


@pytest.mark.parametrize(
    ("family", "response"),
    [
        ("gaussian", "y"),
        ("gamma", "amount"),
        ("tweedie", "amount * (count > 0)"),
        ("beta", "amount / (1 + amount)"),
        ("negative_binomial", "count"),
        ("negative_binomial1", "count"),
    ],
)
def test_the_predicted_dispersion_is_the_first_shape(family, response):
    data, formula = study(0), f"I({response}) ~ 1 + (1 | g)"
    plain, modelled = (mlm.glmer(formula, data, family, dispersion=d) for d in (None, "~ 1"))
    assert_allclose(plain.predict(which="dispersion"), plain.residual_params.iloc[0])
    options = {"random": False, "which": "dispersion"}
    means = [
        fit.get_prediction(data.head(1), **options).predicted_mean for fit in (plain, modelled)
    ]
    assert_allclose(*means, rtol=5e-3)


@pytest.mark.parametrize("role", ["zero", "dispersion"])
def test_a_formula_without_terms_is_refused(role):
    with pytest.raises(ValueError, match=f"Leave {role}= out"):
        mlm.glmer("count ~ 1 + (1 | g)", study(0), "negative_binomial", **{role: "~ 0"})


def test_a_false_peak_is_known_by_its_deviance_alone(monkeypatch):
    rng, g, time = np.random.default_rng(3), np.arange(600) // 6, np.arange(600) % 6
    level, slope = rng.normal(size=(2, 100))[:, g]
    y = 3 + 6 * level + (0.7 + 0.8 * slope) * time > rng.logistic(size=600)
    arguments = "y ~ time + (time | g)", pd.DataFrame({"y": y, "time": time, "g": g}), "binomial"
    by_size = mlm.glmer(*arguments)
    monkeypatch.setattr(accuracy, "_WILD", np.inf)
    assert_allclose(mlm.glmer(*arguments).params, by_size.params, rtol=1e-9)
