"""What the summary and the diagnostic plots say of a generalized model's assumptions."""

import warnings

import numpy as np
import pytest
from drawing import canvas, dots
from scipy import special, stats

import mlmshrink as mlm

G = np.repeat(np.arange(40), 10)


def said(y, family, g=G, **options):
    left = "cbind(y, 12 - y)" if family == "binomial" else "y"
    fit = mlm.glmer(f"{left} ~ 1 + (1 | g)", {"y": y, "g": g}, family, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = str(fit.summary())
    assert all(str(warning.message) in text for warning in caught)
    return " ".join(str(warning.message) for warning in caught)


def _mixed(rng, mean):
    return rng.poisson(mean * rng.gamma(4, 1 / 4, len(G)))


@pytest.mark.parametrize(
    ("family", "draw", "remedy"),
    [
        ("poisson", _mixed, "family='negative_binomial'"),
        ("binomial", lambda r, m: r.binomial(12, r.beta(m, 5)), "family='beta_binomial'"),
        ("poisson", lambda r, m: r.binomial(8, m / (m + 2)), "Underdispersion"),
        ("negative_binomial", lambda r, m: _mixed(r, m) * (r.random(400) > 0.3), "Add zero="),
        ("negative_binomial", lambda r, m: 1 + _mixed(r, m / 3) ** 2, "'truncated_negative_bin"),
    ],
)
def test_a_wrong_family_gets_its_remedy(family, draw, remedy):
    rng = np.random.default_rng(0)
    assert remedy in said(draw(rng, 6 * np.exp(rng.normal(0, 0.3, 40))[G]), family)


def test_the_remedy_ends_the_warning():
    rng = np.random.default_rng(1)
    y = rng.poisson(5 * np.exp(rng.normal(0, 0.3, 40))[G]) * (rng.random(400) > 0.3)
    assert f"Too many zeros: 'y' has {(y == 0).sum()}," in said(y, "poisson")
    assert not said(y, "poisson", zero="~ 1")


@pytest.mark.parametrize(("rows", "mean", "sd"), [(1, 2, 1), (2, 0.5, 2), (10, 0.1, 0.5)])
def test_the_right_family_passes(rows, mean, sd):
    rng, g = np.random.default_rng(rows), np.arange(400) // rows
    draws = (rng.poisson(mean * np.exp(rng.normal(0, sd, 400))[g]) for _ in range(15))
    assert not any(said(y, "poisson", g) for y in draws)


def test_the_effects_of_binary_data_are_plotted_as_normal():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(1000), 3)
    y = rng.binomial(1, special.expit(rng.normal(-1, 2.5, 1000)[g]))
    fit = mlm.glmer("y ~ 1 + (1 | g)", {"y": y, "g": g}, "binomial")
    normal, drawn = dots(fit.plot_diagnostics(fig=canvas()).axes[2])
    # Kolmogorov's 1% limit. The BLUPs take only four values.
    assert np.abs(stats.norm.cdf(normal) - stats.norm.cdf(drawn)).max() < 1.63 / 1000**0.5
