"""Effect plots, forest plots and the table of models say what the fits say."""

import io
import pickle
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from drawing import canvas, drawn, svg, texts
from numpy.testing import assert_allclose

import mlmshrink as mlm

ODD = "β_1 $x$ & <b>|*Δ²*"


@pytest.fixture
def data(data):
    generator = np.random.default_rng(0)
    return data.assign(
        h=np.where(data["a"] % 3 == 0, "p", "q"),
        pos=np.exp(data["y"] / 3),
        hit=data["y"] + generator.normal(size=len(data)) > 2.5,
        count=generator.poisson(np.exp(data["y"] / 4) * data["w"]),
    )


@pytest.fixture
def odd_fits(data):
    data = data.rename(columns={"x": ODD})
    return {
        ODD: mlm.lmer(f"y ~ `{ODD}` * h + (1 + `{ODD}` | a)", data),
        "b": mlm.lmer("y ~ f + (1 | a)", data),
    }


def points(axes):
    (found,) = [artist for artist in axes.collections if artist.get_gid() == "data"]
    return np.asarray(found.get_offsets()).T


@pytest.mark.parametrize("options", [{}, {"variance_by": "h", "weights": "w"}])
def test_curves_are_predictions_over_the_data(data, options):
    fit = mlm.lmer("log(pos) ~ bs(x, df=4) * h + f + log(w) + (1 | a)", data, **options)
    figure = pickle.loads(pickle.dumps(fit)).plot_effects("x", ["h", "f"], fig=canvas())
    assert [axes.get_title("left") for axes in figure.axes] == ["f = lo", "f = mid", "f = top"]
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("x", "pos")
    x, y = drawn(axes := figure.axes[1], "q")
    assert (x.min(), x.max()) == (data["x"].min(), data["x"].max())
    new = pd.DataFrame({"x": x, "h": "q", "f": "mid", "w": data["w"].mean()})
    assert_allclose(y, np.exp(fit.predict(new, random=False)))
    band = axes.collections[-1].get_paths()[0].vertices[:, 1]
    ends = fit.marginal_means("x", at={"x": x, "h": "q", "f": "mid"}, which="mean")
    assert_allclose([band.min(), band.max()], [ends["lower"].min(), ends["upper"].max()])
    assert_allclose(np.sort(points(axes)), np.sort(data.loc[data["f"] == "mid", ["x", "pos"]].T))
    assert all(panel.get_ylim()[1] > data["pos"].max() for panel in figure.axes)


def test_cell_means_go_over_proportions_and_counts_at_one_exposure(data):
    fit = mlm.glmer("hit ~ C(f, Sum) + x + (1 | a)", data, "binomial")
    (axes,) = fit.plot_effects("f", "x", fig=canvas()).axes
    assert texts(axes.get_xticklabels()) == ["lo", "mid", "top"]
    middle = texts(axes.figure.legends[0].get_texts())[1]
    assert float(middle) == pytest.approx(data["x"].mean(), abs=0.05)
    means = fit.marginal_means("f", at={"x": float(middle)}, which="mean")
    assert_allclose(drawn(axes, middle), [range(3), means["estimate"]])
    assert ((points(axes)[1] > 0) & (points(axes)[1] < 1)).mean() > 0.5
    fit = mlm.glmer("count ~ x + offset(log(w)) + (1 | a)", data, "poisson")
    (axes,) = fit.plot_effects(at={"w": 10}, fig=canvas()).axes
    assert axes.get_ylabel() == "count at w = 10"
    assert_allclose(np.sort(points(axes)[1]), np.sort(10 * data["count"] / data["w"]))


def test_without_rows_a_curve_needs_its_ends(data):
    fit = mlm.lmer("y ~ x + (1 | a)", data)
    fit.remove_data()
    with pytest.raises(ValueError, match=r"Give some: at=\{'x'"):
        fit.plot_effects(fig=canvas())
    (line,) = fit.plot_effects(at={"x": [0, 2]}, fig=canvas()).axes[0].lines
    assert line.get_ydata()[-1] == pytest.approx(fit.params @ [1, 2])


def test_a_forest_plot_has_each_fits_ratios(data):
    fits = [mlm.glmer(f"hit ~ {t} + (1 | a)", data, "binomial") for t in ("x * C(h, Sum)", "x")]
    (axes,) = mlm.plot_coefficients(fits, ratios=True, fig=canvas()).axes
    assert texts(axes.get_yticklabels()) == ["h [p]", "x", "x × h [p]"]
    assert axes.get_xscale() == "log"
    assert_allclose(drawn(axes, "Model 1")[0], np.exp(fits[0].params.iloc[1:]))
    (segment,) = axes.collections[1].get_segments()
    assert_allclose(segment[:, 0], np.exp(fits[1].conf_int().loc["x"]))
    assert round(segment[0, 1]) == 1


def test_the_table_has_the_fits_numbers(data):
    first = mlm.lmer("y ~ x * f + (1 + x | a)", data)
    second = mlm.lmer("y ~ f * x + I(z / 1e4) + (1 | a) + (1 | b)", data, variance_by="h")
    second.remove_data()
    table = mlm.table([first, second], labels={"f [mid]": "Middle"}, alpha=0.1)
    frame = table.to_frame()
    columns = ["estimate", "lower", "upper", "p"]
    for model, fit, name in (("Model 1", first, "x:f[T.top]"), ("Model 2", second, "f[T.top]:x")):
        own = frame[model].droplevel("part")
        assert_allclose(own.loc["x × f [top]"], fit.coef_table(alpha=0.1).loc[name, columns])
        labels = ["Middle", "Var(Intercept | a)", "ICC (a)", "Marginal R²", "AIC", "Groups (a)"]
        expected = [fit.params["f[T.mid]"], fit.cov_re["a"].iloc[0, 0], fit.icc().loc["a", "icc"]]
        assert_allclose(own.loc[labels, "estimate"], [*expected, fit.r2()["marginal"], fit.aic, 25])
    assert "90% CI" in (text := table.as_text())
    assert f"{first.params['x']:.2f}" in text
    assert "under REML the same fixed effects" in text


def test_small_coefficients_keep_their_digits_and_two_codings_their_rows(data):
    fits = [mlm.lmer(f"y ~ I(1000 * x) + {h} + (1 | a)", data) for h in ("C(h, Sum)", "0 + h")]
    text = mlm.table(fits).as_text()
    assert f"{fits[0].params['I(1000 * x)']:.5f}" in text
    assert "C(h, Sum)[S.p]" in text
    assert "h[p]" in text


def test_separation_shows_in_the_table_and_the_figures(data):
    data.loc[data["f"] == "top", "hit"] = True
    with pytest.warns(UserWarning, match="Separation"):
        fit = mlm.glmer("hit ~ f + x + (1 | a)", data, "binomial")
    text = mlm.table(fit, ratios=True).as_text()
    assert re.search(r"f \[top\] +∞\n", text)
    assert "Odds ratio" in text
    assert "separated →" in svg(fit.plot_coefficients(fig=canvas()))
    assert_allclose(drawn(fit.plot_effects("x", "f", fig=canvas()).axes[0], "top")[1], 1)


def test_a_legend_has_labels_that_begin_with_an_underscore(data):
    data["_h"] = "_" + data["h"]
    fit = mlm.lmer("y ~ x * _h + (1 | a)", data)
    curve = mlm.power(fit, n=2, groups={"a": 20}, seed=0)
    for figure, labels in (
        (fit.plot_effects("x", "_h", fig=canvas()), ["_p", "_q"]),
        (mlm.plot_coefficients({"_1": fit, "2": fit}, fig=canvas()), ["_1", "2"]),
        (mlm.plot_power(curve, fig=canvas()), list(fit.anova().index)),
    ):
        assert [text.get_text() for text in figure.legends[0].get_texts()] == labels


def test_the_table_notes_another_reference_level(data):
    def text(other):
        return mlm.table([mlm.lmer("y ~ f + (1 | a)", rows) for rows in (data, other)]).as_text()

    assert "reference level of f." in text(data.assign(f=data["f"].replace("lo", "zero")))
    assert "reference" not in text(data[data["f"] != "top"])


def test_the_table_has_no_residual_variance_if_the_rows_have_their_own(data):
    known = mlm.KnownCovariance(np.diag(data["w"]))
    assert "Residual" not in mlm.table(mlm.lmer("y ~ (1 | a)", data, correlation=known)).as_text()
    assert "Residual" in mlm.table(mlm.lmer("y ~ (1 | a)", data)).as_text()


def test_users_names_stay_text(odd_fits):
    table = mlm.table(odd_fits)
    cells = [cell.text for cell in ElementTree.fromstring(table.as_html()).iter()]
    assert {ODD, f"{ODD} × h [q]"} <= set(cells)
    assert table.as_html().isascii()
    assert table.as_latex().isascii()
    assert odd_fits[ODD].summary().as_latex().isascii()
    lines = [line for line in table.as_markdown().splitlines() if line.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in lines} == {8}
    for figure in (
        odd_fits[ODD].plot_effects("h", ODD, fig=canvas()),
        mlm.plot_coefficients(odd_fits, fig=canvas()),
    ):
        assert ODD in "".join(ElementTree.parse(io.StringIO(svg(figure))).getroot().itertext())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX")
def test_the_latex_compiles(odd_fits, tmp_path):
    parts = mlm.table(odd_fits), mlm.table(odd_fits["b"]), odd_fits[ODD].summary(0.05)
    body = "\n".join(part.as_latex() for part in parts)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    )
    run = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stdout


def test_bad_arguments_are_named(data):
    fit = mlm.lmer("y ~ x + f + (1 | a)", data)
    for call, message in (
        (lambda: mlm.table([fit, "y ~ x"]), "Give a fit"),
        (lambda: mlm.table(fit, ratios=True), "needs a log"),
        (lambda: mlm.table(fit, labels={"w": "W"}), "no coefficient 'w'"),
        (lambda: mlm.table(fit, digits=-1), "digits must"),
        (lambda: fit.plot_effects("z"), "not among the fixed"),
        (lambda: fit.plot_effects(["x", "f"]), "Name one column"),
        (lambda: fit.plot_effects("x", at={"x": 1}), "held at one value"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
