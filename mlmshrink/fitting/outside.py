"""statsmodels' fits without random effects, as states of our own, so that the two compare."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.fitting.family import Family
from mlmshrink.fitting.generalized_rows import prepare
from mlmshrink.fitting.linear import prepare_linear
from mlmshrink.fitting.solve import solve
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.learn import learn

MODELS = (
    "WLS",
    "GLM",
    "OrderedModel",
    "BetaModel",
    "ZeroInflatedPoisson",
    "ZeroInflatedNegativeBinomialP",
)


def kind_of(model: Any) -> str | None:
    """Which of those a model is. They are known by name, since they are slow to import."""
    ours = [c.__name__ for c in type(model).__mro__ if c.__module__.startswith("statsmodels.")]
    return next((name for name in ours if name in MODELS), None)


def fit_again(model: Any, like: Fitted, *, reml: bool) -> Fitted:
    """Fit the response and matrices of one of the `MODELS`."""
    table: dict[str, Any] = {"_y": model.endog}
    if (kind := kind_of(model)) == "WLS":
        formula = f"_y ~ 0 + {_terms(table, '_x', model.exog)}"
        prepared = prepare_linear(*learn(formula, table, model.weights, {}), reml, None)
    else:
        family, weights, secondary = _generalized(kind, model, table)
        offsets = (getattr(model, name, None) for name in ("offset", "exposure"))
        table["_offset"] = sum((o for o in offsets if o is not None), np.zeros(len(model.endog)))
        # patsy makes the first of two labels the success, which for these links changes nothing.
        ours, symmetric = like.observed(like.rows), family.link_name in ("logit", "probit")
        if family.form == "successes" and symmetric and np.array_equal(1 - model.endog, ours):
            table |= {"_y": ours, "_offset": -table["_offset"]}
        right = f"{int(family.form == 'categories')} + {_terms(table, '_x', model.exog)}"
        formula = f"_y ~ {right.removesuffix(' + ')} + offset(_offset)"
        prepared = prepare(formula, table, weights, {}, family, secondary)
    name = getattr(model, "formula", type(model).__name__)
    return solve(prepared.with_options(design=replace(prepared.design, formula=name)))


def _terms(table: dict[str, Any], prefix: str, matrix: Any) -> str:
    """Put a matrix's columns in the table, and return their sum."""
    columns = {f"{prefix}{number}": column for number, column in enumerate(matrix.T)}
    table |= columns
    return " + ".join(columns)


def _generalized(
    kind: str | None, model: Any, table: dict[str, Any]
) -> tuple[Family, Any, dict[str, str]]:
    """The family, the weights and the secondary formulas, whose columns go in the table."""
    if kind == "GLM":
        return Family.of(model.family, None, 1), model.iweights * model.n_trials, {}
    if kind == "OrderedModel":
        link = {"logistic": "logit", "norm": "probit"}.get(model.distr.name, model.distr.name)
        return Family.of("ordinal", link, 1), None, {}
    if kind == "BetaModel":
        precision = f"~ 0 + {_terms(table, '_d', model.exog_precision)}"
        if type(model.link_precision).__name__.lower() != "log":
            raise ValueError("A BetaModel compares only with the log link for its precision.")
        return Family.of("beta", model.link, 1), None, {"dispersion": precision}
    power = getattr(model.model_main, "parameterization", 0)
    name = {0: "poisson", 1: "negative_binomial1", 2: "negative_binomial"}.get(power)
    if name is None or model.inflation != "logit":
        raise ValueError(
            "A zero-inflated model compares only with inflation='logit', and p=1 or 2."
        )
    return Family.of(name, None, 1), None, {"zero": f"~ 0 + {_terms(table, '_z', model.exog_infl)}"}
