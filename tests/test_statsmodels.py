"""statsmodels' own tools, given our classes."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from designs import counted
from numpy.testing import assert_allclose
from statsmodels.imputation import mice
from statsmodels.iolib.summary2 import summary_col

import mlmshrink as mlm


def test_summary_col(data):
    fits = [mlm.lmer(f"y ~ {fixed} + (1 | a)", data) for fixed in ("1", "x + f")]
    fits[0].remove_data()
    text = str(summary_col(fits, stars=True, info_dict={"N": lambda fit: fit.nobs}))
    assert f"{fits[1].params['x']:.4f}***" in text
    assert f"({fits[0].bse['Intercept']:.4f})" in text


@pytest.mark.parametrize("term", ["f", "C(f, Sum)"])
def test_t_test_pairwise(data, term):
    fit = mlm.lmer(f"y ~ x + {term} + (1 | a)", data)
    frame, expected = (
        fit.t_test_pairwise(term, "holm").result_frame,
        fit.pairwise("f", adjust="holm"),
    )
    assert frame.index.tolist() == ["mid-lo", "top-lo", "top-mid"]
    assert_allclose(frame["coef"], -expected["estimate"])
    assert_allclose(frame["pvalue-holm"], expected["p"])
    with pytest.raises(ValueError, match="not a factor's main effect"):
        fit.t_test_pairwise("x")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mice(data):
    complete = mlm.lmer("y ~ x + z + (1 | a)", data)
    data = data.drop(columns="f").assign(z=data["z"].where(data.index % 10 > 0))
    pooled = mice.MICE("y ~ x + z + (1 | a)", mlm.LinearMixedModel, mice.MICEData(data)).fit(1, 5)
    assert (np.abs(pooled.params - complete.params) < 2 * complete.bse).all()
    assert_allclose(pooled.bse, complete.bse, rtol=0.5)
    assert pooled.cov_params(column=1) == pytest.approx(pooled.bse[1] ** 2)
    assert "LinearMixedModel" in str(pooled.summary())


@pytest.mark.parametrize("family", [None, "poisson"])
def test_exog_is_the_new_table(family):
    data, formula = counted("poisson"), "y ~ x + (1 | a)"
    fit = mlm.lmer(formula, data) if family is None else mlm.glmer(formula, data, family)
    assert_allclose(fit.predict(exog=data[:5]), fit.fittedvalues[:5])
    assert_allclose(fit.get_prediction(exog=data[:5]).predicted_mean, fit.fittedvalues[:5])
    with pytest.raises(TypeError, match="Give one of them"):
        fit.predict(data, exog=data)


def test_cov_params_takes_statsmodels_arguments(pair):
    fit, _ = pair
    whole, rows = fit.cov_params(), np.array([[1.0, -1, 0, 0], [0, 0, 1, 1]])
    assert whole.index.tolist() == whole.columns.tolist() == fit.params.index.tolist()
    assert_allclose(np.sqrt(np.diag(whole)), fit.bse)
    assert_allclose(fit.normalized_cov_params * fit.scale, whole)
    assert_allclose(fit.cov_params(rows), rows @ whole.to_numpy() @ rows.T)
    assert fit.cov_params(column=1) == whole.iloc[1, 1]


@pytest.mark.parametrize("kind", ["mask", "shuffled mask", "array", "labels", "function"])
def test_subset_chooses_statsmodels_rows(data, kind):
    data = data.set_axis(data.index[::-1] + 1000)
    mask = data["x"] > data["x"].median()
    subset = {
        "mask": mask,
        "shuffled mask": mask.sort_index(),
        "array": mask.to_numpy(),
        "labels": data.index[mask][::-1],
        "function": lambda table: table["z"] > table["z"].median(),
    }[kind]
    rows = smf.ols("y ~ x", data, subset=subset).data.row_labels
    expected = mlm.lmer("y ~ x + (1 | a)", data.loc[rows], weights="w")
    for weights in ("w", data["w"], data["w"].to_numpy(), data.loc[rows, "w"].to_numpy()):
        model = mlm.LinearMixedModel.from_formula("y ~ x + (1 | a)", data, subset, weights=weights)
        pd.testing.assert_series_equal(model.fit().resid, expected.resid)


@pytest.mark.parametrize("library", ["dict", "polars", "pyarrow", "dask.dataframe"])
def test_subset_of_other_tables(data, library):
    mask, formula = data["x"] > data["x"].median(), "y ~ x + f + (1 | a)"
    if library == "dict":
        table, subset = data.to_dict("list"), mask.tolist()
    elif library == "pyarrow":
        arrow = pytest.importorskip(library)
        table, subset = arrow.table(data), arrow.array(mask)
    else:
        table = pytest.importorskip(library).from_pandas(data)
        subset = table["x"] > data["x"].median()
    fit = mlm.LinearMixedModel.from_formula(formula, table, subset=subset, weights="w").fit()
    assert fit.llf == pytest.approx(mlm.lmer(formula, data[mask], weights="w").llf)


def test_subset_of_a_generalized_model():
    data, formula = counted("poisson"), "y ~ x + (1 | a)"
    model = mlm.GeneralizedMixedModel.from_formula(formula, data, data.index[9:], family="poisson")
    assert model.fit().llf == pytest.approx(mlm.glmer(formula, data[9:], "poisson").llf)


def test_a_subset_that_is_unclear_is_refused(data):
    make = partial(mlm.LinearMixedModel.from_formula, "y ~ x + (1 | a)", data)
    for subset in ("x > 0", [True, False], [-5], (data["x"] > 0)[:9]):
        with pytest.raises(ValueError, match=r"subset.*Give a boolean for each row"):
            make(subset=subset)
    with pytest.raises(ValueError, match="the weights could be for either"):
        make(subset=data.index[::-1], weights=data["w"].to_numpy())
