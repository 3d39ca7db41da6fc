"""Fits of one formula share its parsing and its coding, and nothing that came from their data."""

import numpy as np
import pandas as pd
import patsy
import pytest

from mlmshrink.formula.learn import learn


def table(seed, labels, dtype=object):
    rng = np.random.default_rng(seed)
    numbers = pd.DataFrame(rng.normal(size=(60, 3)), columns=["y", "x", "z"])
    return numbers.assign(
        f=pd.Series(rng.choice(labels, 60), dtype=dtype),
        h=rng.choice([seed, 7, 9], 60),
        g=np.arange(60) % 6,
    )


@pytest.mark.parametrize(
    "terms",
    [
        "x * f",
        "0 + f:C(h)",
        "f:C(h) + x:f + z",
        "C(h) / f + x:z:f",
        "bs(x, df=4) * f",
        "C(f, Sum) * C(h, Helmert)",
        "0 + C(h, Poly) + C(f, Diff):x",
        "C(f, Treatment('b')) * x",
        "C(h, [[1, 0], [2, 1], [0, 5]]) * f",
        "C(h, ContrastMatrix([[1], [2], [4]], ['.dose'])) + f",
    ],
)
def test_columns_are_patsys_for_each_table(terms):
    for seed, labels in enumerate([["b", "a"], ["d", "c", "b"], ["b", "{0}", "%s:"]]):
        data = table(seed, labels)
        design, rows, _ = learn(f"y ~ {terms} + (1 | g)", data, None, {})
        expected = patsy.dmatrix(terms, data)
        assert design.fixed.names == expected.design_info.column_names
        assert design.fixed.term_columns == expected.design_info.term_name_slices
        np.testing.assert_allclose(rows.build(design.fixed, slice(0, 60)).T, expected)


def test_a_column_may_change_its_kind_and_a_name_its_meaning():
    data, formula = table(0, ["a", "b"]), "y ~ x + I(z * k) + (1 | g)"
    for changes, caller, names, factor in [
        ({}, {"k": 2}, ["x"], 2),
        ({"x": data["f"]}, {"k": 3}, ["x[T.b]"], 3),
        ({"k": 4.0}, {"k": 3}, ["x"], 4),
    ]:
        design, rows, _ = learn(formula, data.assign(**changes), None, caller)
        assert design.fixed.names == ["Intercept", *names, "I(z * k)"]
        np.testing.assert_allclose(rows.build(design.fixed, slice(0, 60))[-1], factor * data["z"])


def test_every_fit_is_warned_of_an_idle_power():
    for seed in range(2):
        with pytest.warns(UserWarning, match=r"write I\(x\^2\)"):
            learn("y ~ x^2 + (1 | g)", table(seed, ["a", "b"]), None, {})


@pytest.mark.parametrize("dtype", [object, "string[python]", "string[pyarrow]"])
def test_text_with_gaps_is_coded_in_sorted_order(dtype):
    data = table(0, ["é", "b", "Z", "aa", None], dtype)
    design, rows, dropped = learn("y ~ (1 | f)", data, None, {})
    assert design.groups[0].levels.tolist() == ["Z", "aa", "b", "é"]
    assert design.groups[0].levels[rows.codes["f"]].tolist() == data["f"].dropna().tolist()
    assert dropped.missing.tolist() == np.flatnonzero(data["f"].isna()).tolist()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("f + `f[T.b]`", r"T.b\]' occurs twice.*rename a column"),
        ("Intercept", "'Intercept' occurs twice.*rename a column"),
        ("C(h, [[1], [2]])", "3 levels and 2 rows of contrasts.*Check the contrasts"),
    ],
)
def test_columns_that_cannot_be_coded_are_refused(terms, message):
    data = table(0, ["a", "b"]).assign(**{"f[T.b]": np.arange(60), "Intercept": ["u", "v"] * 30})
    with pytest.raises(ValueError, match=message):
        learn(f"y ~ {terms} + (1 | g)", data, None, {})
