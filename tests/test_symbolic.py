"""Expressions, their derivatives and their evaluation, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from mlmshrink.engine.symbolic import functions
from mlmshrink.engine.symbolic.expression import derivative, exp, log, split, symbol, where
from mlmshrink.engine.symbolic.program import Program

X, Y = symbol("x"), symbol("y")


def evaluated(expression, x, y=0.0):
    x = np.asarray(x, float)[None, None]
    return Program([["x"], ["y"]], [[expression]])(x, np.full(x.shape, float(y)))[0][0, 0]


def test_exp_and_log_have_their_digits_and_their_edges():
    x = np.linspace(-700, 700, 1001)
    assert_allclose(evaluated(exp(X), x), np.exp(x), rtol=2e-13)
    assert_allclose(evaluated(exp(X), x / 300), np.exp(x / 300), rtol=1e-15)
    assert_allclose(evaluated(log(X), np.exp(x)), x, rtol=1e-15, atol=1e-15)
    edges = [-np.inf, -800, 800, np.inf, np.nan]
    assert_array_equal(evaluated(exp(X), edges), [0, 0, np.inf, np.inf, np.nan])
    assert_array_equal(
        evaluated(log(X), [0, -1, np.inf, np.nan]), [-np.inf, np.nan, np.inf, np.nan]
    )


@pytest.mark.parametrize(
    ("name", "reference", "x"),
    [
        ("expit", special.expit, np.linspace(-40, 5, 90)),
        ("softplus", lambda x: np.logaddexp(0, x), np.linspace(-8, 800, 90)),
        ("log_ndtr", special.log_ndtr, np.linspace(-35, 3, 90)),
        ("lgamma", special.gammaln, np.geomspace(1e-6, 1e6, 90)),
        ("log1p", np.log1p, np.geomspace(1e-3, 1e3, 90)),
        ("log1mexp", lambda x: np.log(-np.expm1(x)), -np.geomspace(1e-9, 5, 90)),
    ],
)
def test_special_functions_and_three_derivatives(name, reference, x):
    function = getattr(functions, name)(X)
    assert_allclose(evaluated(function, x), reference(x), rtol=1e-11, atol=1e-13)
    step = 1e-4 * np.abs(x).clip(max=1e4 if name == "lgamma" else 1)
    for _ in range(3):
        slopes = (evaluated(function, x + step) - evaluated(function, x - step)) / (2 * step)
        function = derivative(function, "x")
        assert_allclose(evaluated(function, x), slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("count", [0, 1, 5, 300])
def test_the_rising_sum_holds_down_to_zero(count):
    a, j = np.r_[0, np.geomspace(1e-12, 1e8, 60)], np.arange(count)[:, None]
    function, scale = functions.log_rising(X, Y), a + 1 / (count + 1)
    slope = derivative(function, "x")
    assert_allclose(evaluated(function, a, count), np.log1p(j * a).sum(axis=0), atol=1e-10)
    terms = j / (1 + j * a) * scale
    assert_allclose(evaluated(slope, a, count) * scale, terms.sum(axis=0), atol=1e-9)
    bend = evaluated(derivative(slope, "x"), a, count) * scale**2
    assert_allclose(bend, -(terms**2).sum(axis=0), atol=1e-7)


def test_a_branch_that_is_not_taken_does_no_harm():
    slope = derivative(where(X > 0, X * log(X), 3 * X), "x")
    assert_allclose(evaluated(slope, [-1, 0, 1]), [3, 3, 1])


def test_a_sum_splits_through_factors_and_branches():
    total = Y * (where(Y > 1, X + log(Y), 2 - exp(X)) - Y)
    varying, constant = split(total, frozenset("x"))
    for y, of_x, rest in ((2, 2 * 0.5, 2 * np.log(2) - 4), (0.5, -0.5 * np.exp(0.5), 0.75)):
        assert_allclose([evaluated(e, [0.5], y)[0] for e in (varying, constant)], [of_x, rest])


def test_runs_of_members_share_what_does_not_vary():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 1, 300)), rng.normal(size=(2, 1, 300))
    both, shared = Program([["x"], ["y"]], [[X * exp(Y) + exp(Y) * Y, X], [exp(Y)]])(x, y)
    y = y.repeat(3, axis=0)
    assert_allclose(both, np.concatenate([(x + y) * np.exp(y), x], axis=1), atol=1e-13)
    assert_allclose(shared, np.exp(y))
