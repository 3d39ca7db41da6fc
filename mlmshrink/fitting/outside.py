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


def fit_again(model: Any, like: Fitted, *, reml: bool) -> Fitted:
    """Fit the response and matrix of a least-squares or a generalized linear model."""
    columns = {f"_x{number}": column for number, column in enumerate(model.exog.T)}
    formula, table = f"_y ~ 0 + {' + '.join(columns)}", columns | {"_y": model.endog}
    if hasattr(model, "family"):
        offsets = (getattr(model, name, None) for name in ("offset", "exposure"))
        table["_offset"] = sum((o for o in offsets if o is not None), np.zeros(len(model.endog)))
        weights, family = model.iweights * model.n_trials, Family.of(model.family, None, 1)
        # patsy makes the first of two labels the success, which for these links changes nothing.
        ours = like.observed(like.rows)
        if family.link_name in ("logit", "probit") and np.array_equal(1 - model.endog, ours):
            table |= {"_y": ours, "_offset": -table["_offset"]}
        prepared = prepare(f"{formula} + offset(_offset)", table, weights, {}, family)
    else:
        prepared = prepare_linear(*learn(formula, table, model.weights, {}), reml, None)
    name = getattr(model, "formula", type(model).__name__)
    return solve(prepared.with_options(design=replace(prepared.design, formula=name)))
