"""Lines follow their predictor through every term that it is part of."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from drawing import canvas, dots, drawn
from numpy.testing import assert_allclose

import mlmshrink as mlm
from mlmshrink.effects import lines

CENTRED = "group_center(x, g)"


@pytest.fixture
def data():
    """The levels have different means of x, and the first has one row."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(12), [1, *[10] * 11])
    w, a, b = rng.normal(size=(3, 12))[:, g]
    x, z, noise = rng.normal(size=(3, len(g)))
    table = pd.DataFrame({"x": x + g / 2 + 5, "z": z, "w": w, "h": np.arange(len(g)) % 4})
    table["y"] = a + (1 + b) * x + x**2 + table["h"] + noise
    return table.assign(g=[f"s{level}" for level in g], f=np.where(z > 0, "up", "down"))


def partial_line(fit, x, level):
    (axes,) = fit.plot_lines("g", x, level, fig=canvas()).axes
    return axes, *drawn(axes, "partial pooling")


@pytest.mark.parametrize("level", ["s0", "s7"])
@pytest.mark.parametrize(
    ("terms", "x"),
    [
        (f"{CENTRED} + I({CENTRED}**2) + (1 | g)", None),
        (f"{CENTRED} + I({CENTRED}**2) + (1 | g)", "x"),
        (f"{CENTRED} + ({CENTRED} | g)", "x"),
        (f"{CENTRED} + group_mean(x, g) + (x | g)", CENTRED),
        (f"poly({CENTRED}, 2) + (1 | g)", "x"),
        (f"I({CENTRED} > 0) + x + (1 | g)", "x"),
        ("x + group_mean(x, g) + (1 | g)", "x"),
        ("group_center(x, h) + (1 | g) + (1 | h)", "x"),
        ("group_center(x, g, f) + f + (1 | g:f) + (1 | g)", "x"),
        ("x + I(x * z) + offset(x * z / 9) + (1 | g)", "x"),
        ("x + f + I(x * (f == 'up')) + (1 | g)", "x"),
    ],
)
def test_lines_are_the_mean_predictions_for_a_levels_rows(data, terms, x, level):
    fit, own = mlm.lmer(f"y ~ {terms}", data), data[data["g"] == level]
    axes, steps, line = partial_line(fit, x, level)
    shift = 0 if x == "x" else own["x"].mean()
    random = ["g", "h"] if "| h" in terms else "g"
    assert len(steps) > 5
    assert_allclose(dots(axes)[0], own["x"] - shift, atol=1e-12)
    assert_allclose(line, [fit.predict(own.assign(x=v + shift), random).mean() for v in steps])


@pytest.mark.parametrize(
    ("terms", "x"),
    [
        (f"bs({CENTRED}, df=4)", "x"),
        ("group_center(log(x), g) + I(group_center(log(x), g)**2)", None),
    ],
)
def test_lines_that_cannot_leave_a_levels_range_run_through_its_fitted_values(data, terms, x):
    fit = mlm.lmer(f"y ~ {terms} + (1 | g)", data)
    axes, other = fit.plot_lines(x=x, levels=["s1", "s11"], fig=canvas()).axes
    assert axes.get_xlim() == other.get_xlim()
    fitted = fit.fittedvalues[data["g"] == "s1"]
    assert_allclose(np.interp(dots(axes)[0], *drawn(axes, "partial pooling")), fitted, atol=0.05)


def test_a_grouping_column_may_be_wrapped(data):
    plain, wrapped = (
        mlm.lmer(f"y ~ poly({CENTRED}, 2) + (1 | {g})", data).plot_lines(levels="s3", fig=canvas())
        for g in ("g", "factor(g)")
    )
    assert_allclose(*(drawn(own.axes[0], "partial pooling") for own in (plain, wrapped)))


def test_lines_warn_of_a_term_that_cannot_follow_x(data):
    fit = mlm.lmer("y ~ x + I(x * z) + I(x * (f == 'up')) + (1 | g)", data)
    with pytest.warns(UserWarning, match=r"hold .I\(x \* \(f.*interaction"):
        fit.plot_lines(x="x", levels="s1", fig=canvas())


@pytest.mark.parametrize(("other", "x"), [("", None), ("+ z", "day")])
def test_a_curve_of_dates_asks_for_numbers(data, other, x):
    data["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(data.index % 10, "D")
    fit = mlm.lmer(f"y ~ poly((day - day.min()).dt.days, 2) {other} + (1 | g)", data)
    with pytest.raises(ValueError, match=r"none for 'day'\. Compute the numbers as a column"):
        fit.plot_lines(x=x)


@pytest.mark.parametrize("x", [None, "x"])
def test_a_fit_without_the_column_inside_its_curve_asks_to_be_fitted_again(data, x):
    fit = mlm.lmer("y ~ poly(x, 2) + (1 | g)", data)._fit
    terms = [fit.design.response, *fit.design.predictors]
    rows = replace(fit.rows, values={code: fit.rows.values[code] for code in terms})
    with pytest.raises(ValueError, match=r"'x'.*0\.2\.0.*Fit the model again"):
        lines.predictor(replace(fit, kept_rows=rows), 0, x)


def test_a_group_mean_alone_gives_no_line(data):
    with pytest.raises(ValueError, match="varies within 'g', and the model has none"):
        mlm.lmer("y ~ group_mean(x, g) + (1 | g)", data).plot_lines()


def test_a_group_level_axis_chooses_the_factors_that_it_is_constant_within(data):
    fit = mlm.lmer("y ~ x + poly(w, 2) + (1 | h) + (1 | g)", data)
    (axes,) = fit.plot_shrinkage(x="w", fig=canvas()).axes
    expected = [data.groupby("g")["w"].first(), fit.shrinkage("g")["shrunk"]]
    assert_allclose(drawn(axes, "shrunk (partial pooling)"), expected)
    with pytest.raises(ValueError, match="constant within each 'h'"):
        fit.plot_shrinkage("h", x="w")
