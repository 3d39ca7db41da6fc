"""Unfit data and models get an error that names the cause."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

import mlmshrink as mlm

ROWS = np.arange(300)


@pytest.mark.parametrize(
    ("formula", "columns", "message"),
    [
        ("y ~ x", {}, "no random term"),
        ("y ~ x + (1|a)", {"x": np.where(ROWS, 1, np.inf)}, "x is infinite in 1 of"),
        ("log(c) ~ x + (1|a)", {"c": ROWS}, r"log\(c\) is infinite in 1 .*'c'"),
        ("y ~ sqrt(x) + (1|a)", {}, r"sqrt\(x\) is undefined"),
        ("y ~ x + (1|a)", {"x": np.nan}, "Every value of 'x' is missing"),
        ("y ~ x + (1|a)", {"a": None}, "Every value of 'a' is missing"),
        (
            "y ~ x + z + (1|a)",
            {"x": np.where(ROWS % 2, 1, np.nan), "z": np.where(ROWS % 2, np.nan, 1)},
            "None of the 300 rows",
        ),
        ("y ~ x + (1|a)", {"y": 0.1}, "'y' is constant"),
        ("y ~ 0 + x + (1|a)", {"y": 0.1}, "'y' is constant"),
        ("y ~ x + (1|a)", {"y": lambda d: 3 + 0.1 * d["x"]}, "perfectly by the fixed effects"),
        (
            "y ~ x + (1|a)",
            {"y": lambda d: np.sin(d["a"]) + d["x"]},
            "perfectly by the fixed and random",
        ),
        ("y ~ y + (1|a)", {}, "also a predictor"),
        ("f ~ x + (1|a)", {}, "response 'f' must be numeric"),
        ("cbind(y, z) ~ x + (1|a)", {}, "must be one column"),
        ("y ~ f + (1|a)", {"f": "same"}, r"'f' has only one level \('same'\)"),
        ("y ~ x + (1|a)", {"a": 7}, "'a' has only one level"),
        ("y ~ d + (1|a)", {"d": pd.to_datetime(ROWS, unit="D")}, "'d' holds dates"),
        ("y ~ (d|a)", {"d": pd.to_timedelta(ROWS, unit="D")}, "'d' holds dates"),
        ("y ~ t + (1|a)", {"t": [f"{i},5" for i in ROWS]}, "'t' is text, but 300 of its 300"),
        ("y ~ t + (1|a)", {"t": ["n/a", *map(str, ROWS[1:] % 20)]}, "'t' is text.*'n/a'"),
        ("y ~ I(x > 0 & x < 1) + (1|a)", {"x": ROWS}, "each in parentheses"),
        ("y ~ log(f) + (1|a)", {}, "Column 'f' is text"),
        ("y ~ x + (1|a)", {"x": ROWS * 1j}, "'x' must hold numbers or labels"),
        ("y ~ x + (1|a)", {"x": lambda d: d["x"] * 1e200}, "too large or too small"),
        ("y ~ x + (1|row)", {"row": ROWS}, r"\(Intercept \| row\).* residual"),
        ("y ~ x + (x|pair)", {"pair": ROWS // 2}, r"\(x \| pair\).* residual"),
        ("y ~ t + (0 + t||pair)", {"pair": ROWS // 2, "t": ["u", "v"] * 150}, "pair.* residual"),
        ("y ~ C(b) + (1|b) + (1|a)", {}, r"effects \(Intercept \| b\): the fixed effects"),
        ("y ~ x + (1|a) + (1|twin)", {"twin": lambda d: -d["a"]}, r"\| a\), \(Intercept \| twin\)"),
        ("y ~ x + (1|a) + (x|a)", {}, "fit equally well"),
        ("y ~ x + (odd|a)", {"odd": lambda d: d["a"] % 2}, "does not vary within"),
        (
            "y ~ x + (x + u|a)",
            {"u": lambda d: 1 - d["x"]},
            r"\(u \| a\): each is zero .* combination",
        ),
        ("y ~ x + (u||a)", {"u": 0}, r"\(u \| a\): each is zero"),
        ("y ~ C(i):C(j) + (1|a)", {"i": ROWS, "j": ROWS}, "90,000 levels or columns"),
        ("y ~ x + (C(i)|a)", {"i": ROWS % 70}, "the limit is 60"),
    ],
)
@pytest.mark.parametrize("reml", [True, False])
def test_refusals(data, formula, columns, message, reml):
    with pytest.raises(ValueError, match=message):
        mlm.lmer(formula, data.assign(**columns), reml=reml)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "x"}, "negative values in the weights column 'x'"),
        ({"weights": "W"}, "Did you mean 'w'"),
        ({"weights": "f"}, "Numbers are needed"),
        ({"weights": [1, 2]}, "300 rows"),
        ({"weights": np.zeros(300)}, "weights is zero in 300"),
        ({"weights": pd.Series(1.0, ROWS[::-1])}, "another order"),
        ({"scale": 0}, "one positive number"),
        ({"scale": np.ones(300)}, "weights=1/variance"),
        ({"reml": "no"}, "True or False"),
    ],
)
def test_bad_options(data, options, message):
    with pytest.raises(ValueError, match=message):
        mlm.lmer("y ~ x + (1 | a)", data, **options)


def test_bad_tables(data):
    with pytest.raises(ValueError, match="more than one column named 'x'"):
        mlm.lmer("y ~ x + (1 | a)", data.rename(columns={"z": "x"}))
    with pytest.raises(ValueError, match=r"Column 'x': its index .* another order"):
        mlm.lmer("y ~ x + (1 | a)", dict(data) | {"x": data["x"][::-1]})
    with pytest.raises(ValueError, match="no rows"):
        mlm.lmer("y ~ x + (1 | a)", data[:0])
    with pytest.raises(TypeError, match="not str"):
        mlm.lmer("y ~ x + (1 | a)", "data.csv")


def test_identified_models_that_look_degenerate_are_fitted(data):
    equal_means = {"y": [1.0, 2, 3, 3, 2, 1, 2, 1, 3], "g": np.repeat([1, 2, 3], 3)}
    assert mlm.lmer("y ~ 1 + (1 | g)", equal_means).singular
    assert mlm.lmer("y ~ x + (x || pair)", data.assign(pair=ROWS // 2)).converged
    assert mlm.lmer("y ~ x + (x + z | two)", data.assign(two=ROWS % 2)).converged


@pytest.mark.parametrize("rows_per_level", [4, 15, 40])
def test_a_factor_too_large_for_memory_is_refused_with_its_size(monkeypatch, rows_per_level):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e8))
    rng, n = np.random.default_rng(0), 20_000 * rows_per_level
    data = {
        "y": rng.normal(size=n),
        "a": rng.integers(20_000, size=n),
        "b": rng.integers(20_000, size=n),
    }
    with pytest.raises(ValueError, match=r"needs at least \d+\.\d GB of memory, and 0.1 GB"):
        mlm.lmer("y ~ 1 + (1 | a) + (1 | b)", data, solver="direct")


def test_cross_products_too_large_for_memory_are_refused(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e8))
    rows = np.arange(100_000)
    data = {"y": np.sin(rows), "f": rows % 999, "g": rows // 2}
    with pytest.raises(
        ValueError, match=r"50,000 random effects and 999 fixed ones needs .* 1.2 GB"
    ):
        mlm.lmer("y ~ C(f) + (1 | g)", data)
