"""Each Python package's fastest exact call, from a DataFrame to estimates with standard errors.

A fitter does any preparation that is not timed, and returns the call that is. That call returns
the criterion. Packages are imported here, so that each runs alone in its process.
"""

import re
from collections.abc import Callable
from itertools import combinations

import pandas as pd

Fit = Callable[[], float]

_RANDOM_TERM = re.compile(r"\s*\+\s*\(([^|]*)\|\s*(\w+)\)")


def has_one_factor(formula: str, family: str) -> bool:
    """Whether statsmodels' interface can express the model."""
    return family == "gaussian" and len(_RANDOM_TERM.findall(formula)) == 1


def _mlmshrink(formula: str, family: str, data: pd.DataFrame) -> Fit:
    import mlmshrink

    def fit() -> float:
        if family == "gaussian":
            result = mlmshrink.lmer(formula, data)
        else:
            result = mlmshrink.glmer(formula, data, family, nagq=1)
        _ = result.params, result.bse
        return -2 * result.llf

    return fit


def _glmm(formula: str, family: str, data: pd.DataFrame) -> Fit:
    import glmm

    # It takes no products left of a bar.
    if "a*b*c" in formula:
        products = [names for size in (1, 2, 3) for names in combinations("abc", size)]
        data = data.assign(**{"".join(names): data[list(names)].prod(axis=1) for names in products})
        formula = formula.replace("a*b*c", " + ".join(map("".join, products)))
    if family != "gaussian":
        return lambda: -2 * glmm.fit(data, formula, family, anova_test="Wald").loglik
    return lambda: -2 * glmm.fit(data, formula, satterthwaite=False).loglik


def _mixedlm(formula: str, family: str, data: pd.DataFrame) -> Fit:
    import mixedlm

    if family != "gaussian":
        chosen = getattr(mixedlm.families, family.capitalize())
        return lambda: -2 * mixedlm.glmer(formula, data, family=chosen()).logLik().value
    return lambda: -2 * mixedlm.lmer(formula, data).logLik().value


def _one_factor(make_model: Callable[..., object], formula: str, data: pd.DataFrame) -> Fit:
    (effects, group), fixed = _RANDOM_TERM.findall(formula)[0], _RANDOM_TERM.sub("", formula)
    return lambda: -2 * make_model(fixed, data, groups=group, re_formula=f"~{effects}").fit().llf


def _mixedlm_rs(formula: str, family: str, data: pd.DataFrame) -> Fit:
    import mixedlm_rs

    return _one_factor(mixedlm_rs.mixedlm, formula, data)


def _statsmodels(formula: str, family: str, data: pd.DataFrame) -> Fit:
    from statsmodels.formula.api import mixedlm

    return _one_factor(mixedlm, formula, data)


FITTERS = {
    "mlmshrink": _mlmshrink,
    "glmm": _glmm,
    "mixedlm": _mixedlm,
    "mixedlm_rs": _mixedlm_rs,
    "statsmodels": _statsmodels,
}
ONE_FACTOR_ONLY = {"mixedlm_rs", "statsmodels"}
