"""Nothing that a user assigns, or changes in a returned object, half changes a fit."""

import copy
import inspect
import io
import pickle

import numpy as np
import pandas as pd
import pytest
from designs import counted, crossed, visits

import mlmshrink as mlm

FITS = {
    "linear": lambda: mlm.lmer("y ~ x + f + (x | a) + (1 | b)", crossed(0), weights="w"),
    "serial": lambda: mlm.lmer(
        "y ~ x + (1 | b)", visits(), correlation=mlm.AR1(time="t", within="s")
    ),
    "generalized": lambda: mlm.glmer(
        "y ~ x + (1 | b)", counted("negative_binomial"), "negative_binomial"
    ),
}
CALLS = "cov_params conf_int coef_table variance_components icc r2 ranef coef ranef_cov anova"


@pytest.fixture(params=FITS)
def fit(request):
    return FITS[request.param]()


def attributes(owner):
    members = inspect.getmembers(type(owner), inspect.isdatadescriptor)
    return [name for name, _ in members if not name.startswith("_")]


def returned(fit):
    """Every attribute and table of a fit, by name."""
    values = {name: getattr(fit, name) for name in attributes(fit) if name != "model"}
    values |= {
        name: getattr(fit.model, name) for name in ("endog", "exog", "exog_names", "weights")
    }
    values |= {name: getattr(fit, name)() for name in CALLS.split()}
    values |= {"simulate": fit.simulate(seed=1), "shrinkage": fit.shrinkage("b")}
    test = vars(fit.t_test("x = 0, Intercept = 0"))
    values["t_test"] = [value for value in test.values() if isinstance(value, np.ndarray)]
    prediction = fit.get_prediction()
    values |= {"mean": prediction.predicted_mean, "frame": prediction.summary_frame()}
    values["bootstrap"] = fit.bootstrap(2, seed=1).estimate
    if isinstance(fit, mlm.GeneralizedMixedResults):
        values["quantile_residuals"] = fit.quantile_residuals(seed=1)
    elif fit.residual_params.empty:
        values |= {"leverage": fit.leverage(), "influence": fit.influence("b")}
        values["marginal_cov"] = fit.marginal_cov(slice(None))
    return values | {"tables": fit.summary().tables[1]}


def scribble(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            scribble(item)
        value.clear()
    elif isinstance(value, pd.Series | pd.DataFrame):
        if isinstance(value, pd.Series):
            value.iloc[:] = 7.0
        else:
            value.iloc[:, (value.dtypes == "float64").to_numpy()] = 7.0
        for axis in value.axes:
            axis.names = axis.nlevels * ["scribble"]
    elif isinstance(value, np.ndarray):
        value[...] = 7


def test_changing_what_is_returned_leaves_the_fit(fit):
    before = {name: repr(value) for name, value in returned(fit).items()}
    scribble(returned(fit))
    assert {name: repr(value) for name, value in returned(fit).items()} == before


def test_estimates_cannot_be_assigned_or_deleted(fit):
    names = attributes(fit)
    assert {"params", "bse", "scale", "cov_re", "pvalues", "normalized_cov_params"} < set(names)
    for name in [*names, "cov_params", "cov_params_default", "fe_params"]:
        with pytest.raises(AttributeError, match=f"{name} cannot be changed.*refit"):
            setattr(fit, name, 0)
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            delattr(fit, name)


def test_a_models_options_cannot_be_assigned(fit):
    for name in [*inspect.signature(type(fit.model)).parameters, "endog", "exog", "exog_names"]:
        with pytest.raises(AttributeError, match="make another"):
            setattr(fit.model, name, 0)
    for name in ("xnames", "ynames", "param_names"):
        with pytest.raises(AttributeError, match="Rename"):
            setattr(fit.model.data, name, ["a", "b"])


def test_users_may_attach_their_own_attributes(fit):
    for owner in (fit, fit.model):
        owner.label = "first"
        owner.label = "second"
        assert owner.label == "second"
        del owner.label
        assert not hasattr(owner, "label")


def test_every_way_to_a_fit_gives_the_documented_class(fit):
    kind = mlm.GeneralizedMixedResults if hasattr(fit, "family") else mlm.LinearMixedResults
    file = io.BytesIO()
    fit.save(file)
    others = [mlm.load(io.BytesIO(file.getvalue())), fit.refit(fit.model.endog), copy.deepcopy(fit)]
    for other in (fit, *others, pickle.loads(pickle.dumps(fit.model)).fit()):
        assert type(other) is kind
        assert isinstance(other, mlm.MixedResults)
        pd.testing.assert_series_equal(other.params, fit.params, rtol=1e-4)
    draws = fit.bootstrap(2, lambda again: float(isinstance(again, kind)), seed=1).draws
    assert draws.to_numpy().tolist() == [[1], [1]]
