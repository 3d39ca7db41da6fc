"""R's and statsmodels' keywords, answered with ours."""

import inspect
import pickle
import re

import pytest
from designs import counted, crossed

import mlmshrink as mlm

FORMULA = "y ~ x + (1 | a)"


@pytest.fixture(scope="module")
def calls():
    data, counts = crossed(0), counted("poisson")
    fit, glmm = mlm.lmer(FORMULA, data), mlm.glmer(FORMULA, counts, "poisson")
    return {
        "lmer": lambda **k: mlm.lmer(FORMULA, data, **k),
        "glmer": lambda **k: mlm.glmer(FORMULA, counts, "poisson", **k),
        "lmer_many": lambda **k: mlm.lmer_many("~ x + (1 | a)", data, ["y"], **k),
        "LinearMixedModel": lambda **k: mlm.LinearMixedModel.from_formula(FORMULA, data, **k),
        "compare": mlm.compare,
        "AR1": mlm.AR1,
        "fit": fit.model.fit,
        "predict": fit.predict,
        "glmer's predict": glmm.predict,
        "summary_frame": fit.get_prediction().summary_frame,
        "Profile's conf_int": fit.profile().conf_int,
        "Posterior's summary": fit.sample(seed=1).summary,
    } | {
        name: getattr(fit, name)
        for name in ("simulate", "bootstrap", "conf_int", "ranef", "plot_ranef", "f_test")
    }


@pytest.mark.parametrize(
    ("call", "keyword", "remedy"),
    [
        ("lmer", "REML", "Write reml=."),
        ("lmer", "offset", "offset(z)"),
        ("lmer", "contrasts", "C(f, Sum)"),
        ("lmer", "family", "use glmer("),
        ("lmer", "na.action", "always dropped"),
        ("lmer", "control", "no settings"),
        ("lmer", "method", "reml=False"),
        ("lmer", "subset", "from_formula(subset=)"),
        ("lmer", "weight", "Did you mean weights=?"),
        ("lmer_many", "REML", "Write reml=."),
        ("glmer", "nAGQ", "Write nagq=."),
        ("glmer", "REML", "always fits by maximum likelihood"),
        ("glmer", "exposure", "offset(log(exposure))"),
        ("LinearMixedModel", "groups", "| group)"),
        ("LinearMixedModel", "re_formula", "| group)"),
        ("compare", "nsim", "It takes fits, bootstrap, seed, n_jobs."),
        ("AR1", "form", "time="),
        ("fit", "method", "no settings"),
        ("predict", "newdata", "Write new=."),
        ("predict", "re.form", "random=False"),
        ("predict", "allow_new_levels", "population value"),
        ("predict", "type", "response's scale"),
        ("glmer's predict", "type", 'which="linear"'),
        ("simulate", "nsim", "Write n=."),
        ("bootstrap", "FUN", "Write statistic=."),
        ("conf_int", "level", "alpha=0.05"),
        ("conf_int", "method", "profile()"),
        ("ranef", "condVar", "ranef_cov()"),
        ("plot_ranef", "whatever", "It takes"),
        ("f_test", "whatever", "It takes r_matrix"),
        ("summary_frame", "level", "alpha=0.05"),
        ("Profile's conf_int", "level", "alpha=0.05"),
        ("Posterior's summary", "prob", "alpha=0.05"),
    ],
)
def test_an_unknown_keyword_gets_our_spelling(calls, call, keyword, remedy):
    start = re.escape(f"{call.split()[-1]}() has no argument {keyword!r}.")
    with pytest.raises(TypeError, match=f"^{start}.*{re.escape(remedy)}"):
        calls[call](**{keyword: 1})


def test_other_mistakes_name_no_internal_class(data):
    fit = mlm.lmer(FORMULA, data)
    with pytest.raises(TypeError, match=r"^marginal_means\(\): missing .*'factors'"):
        fit.marginal_means()
    with pytest.raises(TypeError, match=r"^from_formula\(\): missing .*'data'"):
        mlm.LinearMixedModel.from_formula(FORMULA, reml=False)
    with pytest.raises(TypeError, match=r"^data must be a pandas"):
        fit.predict("data.csv")


def test_functions_keep_their_signatures_and_pickle():
    assert list(inspect.signature(mlm.lmer).parameters)[:3] == ["formula", "data", "reml"]
    assert "self" in inspect.signature(mlm.MixedResults.anova).parameters
    assert mlm.lmer.__doc__.startswith("Fit a linear mixed model.")
    assert pickle.loads(pickle.dumps(mlm.lmer)) is mlm.lmer


@pytest.mark.parametrize("depth", [0, 1])
def test_formulas_see_the_scope_that_eval_env_names(data, depth):
    def slopes(**scope):
        k, formula = 2, "y ~ I(k * x) + (1 | a)"  # noqa: F841
        fits = (
            mlm.lmer(formula, data, **scope),
            mlm.LinearMixedModel(formula, data, **scope).fit(),
            mlm.LinearMixedModel.from_formula(formula, data, **scope).fit(),
        )
        many = mlm.lmer_many(formula[1:], data, ["y"], **scope).coef_table()["estimate"]
        return [many.iloc[1], *(fit.params.iloc[1] for fit in fits)]

    k = 4
    expected = mlm.lmer(FORMULA, data).params["x"] / (k if depth else 2)
    assert slopes(**({"eval_env": 1} if depth else {})) == pytest.approx(4 * [expected], rel=1e-4)
