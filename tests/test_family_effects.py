"""Means, contrasts and power where the mean has zeros, truncation or cut points in it."""

import numpy as np
import pandas as pd
import pytest
from drawing import canvas, drawn, texts
from numpy.testing import assert_allclose
from scipy import special

import mlmshrink as mlm


@pytest.fixture
def data(data):
    generator = np.random.default_rng(0)
    kept = generator.random(len(data)) > special.expit(data["z"] - 1.5)
    return data.assign(
        count=generator.poisson(np.exp(data["y"] / 4 + 0.5)) * kept,
        grade=pd.cut(data["y"], [-np.inf, 1.5, 3, 4.5, np.inf], labels=list("dcba")),
    )


def delta(fit, function):
    """A function of the coefficients, and its standard errors."""
    beta = fit.params
    steps = np.array([function(beta + d) - function(beta - d) for d in 1e-6 * np.eye(len(beta))])
    errors = fit.t_test(steps.reshape(len(beta), -1).T / 2e-6).sd
    return np.c_[function(beta), errors]


@pytest.mark.parametrize("family", ["poisson", "truncated_poisson"])
def test_means_with_extra_zeros_follow_the_delta_method(data, family):
    fit = mlm.glmer("count ~ f + x + (1 | a)", data, family, zero="~ f + z", nagq=1)

    def means(b, z=data["z"].mean()):  # noqa: B008
        def part(prefix, slope):
            levels = np.r_[0, b[[f"{prefix}f[T.mid]", f"{prefix}f[T.top]"]]]
            return b[f"{prefix}Intercept"] + levels + slope

        mu = np.exp(part("", b["x"] * data["x"].mean()))
        mu = mu if family == "poisson" else mu / -np.expm1(-mu)
        return mu * special.expit(-part("zero~", b["zero~z"] * z))

    two = ["estimate", "se"]
    assert_allclose(fit.marginal_means("f", which="mean")[two], delta(fit, means), rtol=1e-5)
    ratios = fit.contrast("f", "control", which="mean")[two]
    assert_allclose(ratios, delta(fit, lambda b: means(b)[1:] / means(b)[0]), rtol=1e-5)
    slopes = fit.slopes("z", "f", at={"z": 1}, which="mean")[two]
    expected = delta(fit, lambda b: (means(b, 1.001) - means(b, 0.999)) / 0.002)
    assert_allclose(slopes, expected, rtol=1e-4)
    assert fit.wald_test_terms().table.loc["x", "pvalue"] == pytest.approx(fit.pvalues["x"])
    assert "zero: f [top]" in mlm.table(fit).as_text()
    assert fit.t_test("zero~f [top] = f [top]").effect == pytest.approx(
        fit.params["zero~f[T.top]"] - fit.params["f[T.top]"]
    )


def test_an_ordinal_response_has_a_probability_for_each_category(data):
    fit = mlm.glmer("grade ~ f + x + (1 | a)", data, "ordinal", nagq=1)

    def chances(b):
        eta = np.r_[0, b.iloc[:2]] + b["x"] * data["x"].mean()
        below = special.expit(b.iloc[3:].to_numpy()[:, None] - eta)
        return np.diff(below, axis=0, prepend=0, append=1)

    table = fit.marginal_means("f", which="mean")
    assert table.index.names == ["grade", "f"]
    assert_allclose(table[["estimate", "se"]], delta(fit, lambda b: chances(b).ravel()), rtol=1e-5)
    steps = fit.contrast("f", "consecutive", which="mean")[["estimate", "se"]]
    assert_allclose(steps, delta(fit, lambda b: np.diff(chances(b)).ravel()), rtol=1e-5)
    assert fit.slopes("x", which="mean")["estimate"].sum() == pytest.approx(0, abs=1e-8)
    figure = fit.plot_effects("x", "f", fig=canvas())
    assert texts(figure.legends[0].get_texts()) == list("dcba")
    assert_allclose(sum(drawn(figure.axes[2], grade)[1] for grade in "abcd"), 1)


@pytest.mark.parametrize(
    ("options", "others"),
    [
        ({"family": "ordinal"}, {"cut(1|2)": -1, "cut(2|3)": 1}),
        ({"family": "poisson", "zero": "~ 1"}, {"Intercept": 1, "zero~Intercept": -1}),
        ({"family": "beta", "dispersion": "~ 1"}, {"Intercept": 0, "dispersion~Intercept": 2}),
    ],
)
def test_power_needs_no_response_in_any_family(options, others):
    design = {"g": np.repeat(range(16), 20), "arm": np.repeat([0, 1], 160), "x": [0, 1] * 160}
    truth = {"arm": 0, "x": 1.2, "sd(Intercept|g)": 0.5} | others
    table = mlm.power("y ~ arm + x + (1 | g)", design, truth, n=20, seed=0, nagq=1, **options)
    assert table["power"].tolist() == pytest.approx([0, 1], abs=0.2)
