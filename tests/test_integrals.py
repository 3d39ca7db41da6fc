"""The default likelihood of nested, crossed and slope designs, against brute force."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from dense_glmm import derivatives
from numpy.testing import assert_allclose
from scipy import special, stats

import mlmshrink as mlm

AXIS = np.linspace(-5.4, 5.4, 25)
LOG_WEIGHTS = stats.norm.logpdf(AXIS) + np.log(AXIS[1] - AXIS[0])


def binary(seed, count, **factors):
    """Each factor is its codes and its sd."""
    rng = np.random.default_rng(seed)
    eta = 0.8 * (x := rng.normal(size=count)) - 0.6
    for codes, sd in factors.values():
        eta += rng.normal(0, sd, count)[codes]
    codes = {name: codes for name, (codes, _) in factors.items()}
    return pd.DataFrame({"y": 1 * (rng.logistic(size=count) < eta), "x": x, "n": 1, **codes})


def by_pairs(data, point, rest):
    """The log-likelihood of each pair of rows, with its own effect integrated out."""
    signs, x = 2 * data["y"].to_numpy() - 1, data["x"].to_numpy()
    eta = point[0] + point[1] * x + rest + point[2] * AXIS[:, None, None]
    logs = special.log_expit(signs * eta).reshape(len(AXIS), len(rest), -1, 2).sum(axis=3)
    return special.logsumexp(logs + LOG_WEIGHTS[:, None, None], axis=0)


def assert_is_exact(fit, rough, deviance, pack):
    """To the tolerances that the manual states, which Laplace's approximation misses."""
    gradient, hessian = derivatives(deviance, point := pack(fit), 0.01)
    exact, cov = point - np.linalg.solve(hessian, gradient), 2 * np.linalg.inv(hessian)
    assert -2 * fit.llf == pytest.approx(deviance(exact), abs=0.25)
    assert_allclose(point[:2], exact[:2], atol=0.05 * fit.bse.min())
    assert_allclose(point[2:], exact[2:], rtol=0.02, atol=0.005)
    assert_allclose(fit.bse, np.sqrt(cov.diagonal()[:2]), rtol=0.02)
    assert abs(-2 * rough.llf - deviance(exact)) > 1


def sds(fit):
    return np.r_[fit.params, [fit.cov_re[name].iloc[0, 0] ** 0.5 for name in "ab"]]


@pytest.mark.parametrize(("pairs", "outer_sd"), [(6, 1.0), (2, 2.5)])
def test_nested(pairs, outer_sd):
    row = np.arange(360)
    data = binary(1, 360, a=(row // 2, 2), b=(row // (2 * pairs), outer_sd))
    fit, rough = (
        mlm.glmer("y ~ x + (1 | a) + (1 | b)", data, "binomial", nagq=n) for n in ("auto", 1)
    )

    def deviance(point):
        logs = by_pairs(data, point, point[3] * AXIS[:, None]).reshape(len(AXIS), -1, pairs)
        return -2 * special.logsumexp(logs.sum(axis=2) + LOG_WEIGHTS[:, None], axis=0).sum()

    assert_is_exact(fit, rough, deviance, sds)
    assert "expectation propagation" in str(fit.summary())


def test_crossed():
    """Ten sets of people each answer their own two items, so the exact integral is small."""
    row = np.arange(300)
    data = binary(2, 300, a=(row // 2, 2), b=(row // 20 * 2 + row % 2, 1.3))
    fit, rough = (
        mlm.glmer("y ~ x + (1 | a) + (1 | b)", data, "binomial", nagq=n) for n in ("auto", 1)
    )
    nodes, weights = special.roots_hermitenorm(15)
    items = np.array(list(product(nodes, repeat=2)))[:, row % 2]
    logs = np.log(np.outer(weights, weights).reshape(-1, 1) / weights.sum() ** 2)

    def deviance(point):
        sets = by_pairs(data, point, point[3] * items).reshape(len(items), -1, 10).sum(axis=2)
        return -2 * special.logsumexp(sets + logs, axis=0).sum()

    assert_is_exact(fit, rough, deviance, sds)


def sloped():
    data, rng = binary(3, 240, a=(np.arange(240) // 4, 0)), np.random.default_rng(3)
    effects = rng.normal(size=(2, 60))[:, data["a"]]
    eta = 2 * effects[0] + (0.5 + effects[0] + 1.5 * effects[1]) * data["x"]
    return data.assign(y=1 * (rng.logistic(size=240) < eta))


def test_a_slope():
    data = sloped()
    fit, rough = (mlm.glmer("y ~ x + (x | a)", data, "binomial", nagq=n) for n in ("auto", 1))
    signs, x = 2 * data["y"].to_numpy() - 1, data["x"].to_numpy()
    u, v = (grid.reshape(-1, 1) for grid in np.meshgrid(AXIS, AXIS))
    weights = np.add.outer(LOG_WEIGHTS, LOG_WEIGHTS).reshape(-1, 1)

    def deviance(p):
        logs = special.log_expit(signs * (p[0] + p[2] * u + (p[1] + p[3] * u + p[4] * v) * x))
        return -2 * special.logsumexp(logs.reshape(-1, 60, 4).sum(axis=2) + weights, axis=0).sum()

    def pack(fit):
        return np.r_[fit.params, np.linalg.cholesky(fit.cov_re["a"])[np.tril_indices(2)]]

    assert_is_exact(fit, rough, deviance, pack)


def test_units_origins_labels_and_order_do_not_matter():
    data = sloped().assign(b=np.arange(240) % 7)
    moved = data.assign(x=1e3 * data["x"] + 1e5, a=-data["a"]).sample(frac=1, random_state=0)
    fit, other = (mlm.glmer("y ~ x + (x | a) + (1 | b)", d, "binomial") for d in (data, moved))
    assert fit.nagq == other.nagq > 1
    assert other.llf == pytest.approx(fit.llf, abs=1e-3)
    assert other.tvalues["x"] == pytest.approx(fit.tvalues["x"], rel=2e-3)


def test_a_variance_with_next_to_no_slope_converges():
    data = binary(4, 3000, a=(np.arange(3000) // 10, 0.8))
    wide, plain = (mlm.glmer(f"y ~ x + ({t} | a)", data, "binomial") for t in ("x", "1"))
    assert wide.converged
    assert wide.llf > plain.llf - 0.05


def test_profiles_and_the_bootstrap_use_the_same_likelihood():
    row = np.arange(360)
    data = binary(1, 360, a=(row // 2, 2), b=(row // 12, 1))
    fit = mlm.glmer("y ~ x + (1 | a) + (1 | b)", data, "binomial")
    upper = fit.profile("x").conf_int().iloc[0, 1]
    held = mlm.glmer("y ~ offset(o) + (1 | a) + (1 | b)", data.eval(f"o = {upper} * x"), "binomial")
    assert 2 * (fit.llf - held.llf) == pytest.approx(3.84, abs=0.15)
    draws = fit.bootstrap(3, seed=1).draws
    for number, y in fit.simulate(3, seed=1).items():
        assert_allclose(draws.loc[number], sds(fit.refit(y)), rtol=0.02, atol=0.01)


def test_separated_rows_drop_out():
    row = np.arange(360)
    data = binary(1, 360, a=(row // 2, 2), b=(row // 12, 1)).assign(never=row % 9 == 0)
    data.loc[data["never"], "y"] = 0
    with pytest.warns(UserWarning, match="no finite estimates"):
        fit = mlm.glmer("y ~ x + never + (1 | a) + (1 | b)", data, "binomial")
    rest = mlm.glmer("y ~ x + (1 | a) + (1 | b)", data[~data["never"]], "binomial")
    assert fit.llf == pytest.approx(rest.llf, abs=0.1)
    assert_allclose(fit.params[rest.params.index], rest.params, atol=0.05 * rest.bse.min())


def test_the_deviance_of_many_small_crossed_levels():
    """Each two people answer their own two items, so both factors have two rows a level."""
    row = np.arange(2400)
    data = binary(5, 2400, a=(row // 2, 1.5), b=(row // 4 * 2 + row % 2, 1.5))
    fit = mlm.glmer("y ~ x + (1 | a) + (1 | b)", data, "binomial")
    nodes, weights = special.roots_hermitenorm(15)
    point, items = sds(fit), np.array(list(product(nodes, repeat=2)))[:, row % 2]
    logs = np.log(np.outer(weights, weights).reshape(-1, 1) / weights.sum() ** 2)
    sets = by_pairs(data, point, point[3] * items).reshape(len(items), -1, 2).sum(axis=2)
    assert -2 * fit.llf == pytest.approx(-2 * special.logsumexp(sets + logs, axis=0).sum(), abs=0.5)
