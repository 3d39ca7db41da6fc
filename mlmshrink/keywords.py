"""Answering a keyword of R's or statsmodels' with our own spelling."""

import inspect
from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import wraps
from numbers import Integral
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# Our keyword, and theirs for the same thing, in lower case and with underscores for dots.
_SYNONYMS = {
    "new": "newdata data",
    "n": "nsim nsims b size",
    "draws": "nsim iter n",
    "seed": "random_state rng random_seed",
    "n_jobs": "ncpus cores parallel",
    "statistic": "fun",
    "y": "newresp endog",
    "parameters": "parm which",
    "factors": "specs",
    "factor": "specs group groups",
    "ddf": "lmer_df df",
    "weights": "freq_weights var_weights",
    "fname": "file path",
    "zero": "ziformula zi zi_formula hu exog_infl",
    "dispersion": "dispformula disp_formula exog_precision",
    "link": "distr",
}

_OPTIMISER = "control optimizer maxiter start verbose disp tol gtol full_output"
_NO_SETTINGS = "Leave it out: the optimiser has no settings."

# For the functions that have a certain name or parameter: their keywords, and what to do instead.
# The first that applies is given.
_REMEDIES = {
    "family": {
        "reml method": "Leave it out: glmer always fits by maximum likelihood.",
        "threshold": "Leave it out: the cut points are always free.",
        "nominal": "Every effect is common to all cut points. fit.proportional_odds() tests that.",
        "hess": "Leave it out: the standard errors are always computed.",
    },
    "reml": {
        "method": "For maximum likelihood, write reml=False. The optimiser has no settings.",
        "family link nagq": "For a response that is not normal, use glmer(formula, data, family).",
        "zero ziformula": "For extra zeros, use glmer(formula, data, family, zero='~ 1').",
        "dispersion dispformula": "Use variance_by=, or glmer(family='gaussian', dispersion=).",
    },
    "formula": {
        "offset": "Put it in the formula: y ~ x + offset(z).",
        "exposure": "Put it in the formula: y ~ x + offset(log(exposure)).",
        "contrasts": "Put them in the formula: C(f, Sum), or C(f, Treatment('level')).",
        "groups random re_formula exog_re": "Put it in the formula: y ~ x + (1 + x | group).",
        "vc_formula exog_vc": "Put each in the formula: y ~ x + (1 | a) + (1 | a:b).",
        "fixed model": "Write formula=.",
        "subset": "Pass those rows as the data, or use the model class's from_formula(subset=).",
        "na_action missing": "Leave it out: rows with a missing value are always dropped.",
        _OPTIMISER: _NO_SETTINGS,
    },
    "fit": {f"method {_OPTIMISER}": _NO_SETTINGS, "reml": "Leave it out: this fit is by ML."},
    "average": {"type": 'Write which="linear", "mean", "conditional", "zero" or "dispersion".'},
    "which": {"type linear": 'Write which="mean" for the response\'s scale, or which="linear".'},
    "new": {
        "level": "Use random= for the factors, or get_prediction(new).summary_frame(alpha).",
        "re_form": "Write random=False for no random effects, or random=[factors] for some.",
        "allow_new_levels": "Leave it out: a new level always gets the population value.",
        "type which linear": "Leave it out: a linear model predicts on the response's scale.",
        "se_fit interval alpha": "Use get_prediction(new).summary_frame(alpha).",
        "offset exposure": "Put the columns of the formula's offset() in the new table.",
        "na_action": "Leave it out: a row with a missing predictor gives NaN.",
        "transform": "Leave it out: the formula is always applied to the new table.",
    },
    "alpha": {"level conf_level prob": "Write alpha=, one minus the level: alpha=0.05 for 95%."},
    "conf_int": {
        "method": "Use fit.conf_int(), fit.profile().conf_int() or fit.bootstrap().conf_int().",
        "parm cols": "Select rows of the result with .loc.",
    },
    "summary": {"ddf": 'Use fit.coef_table(ddf="kenward-roger").'},
    "simulate": {"re_form use_u": "Leave it out to draw new random effects."},
    "bootstrap": {"type use_u re_form": "Leave it out: it is parametric, with new random effects."},
    "ranef": {"condvar postvar": "Use fit.ranef_cov()."},
    "within": {"form": "Name the columns: time='t', within='g'."},
}


def explained(function: Function, name: str | None = None) -> Function:
    """Make a call with the wrong arguments say what to write, under the name that users know."""
    has_scope = "eval_env" in (function.__kwdefaults__ or ())

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        # This frame stands between the function and the caller whose variables a formula sees.
        if has_scope and isinstance(depth := keywords.get("eval_env", 0), Integral):
            keywords["eval_env"] = depth + 1
        try:
            return function(*args, **keywords)
        except TypeError:
            if mistake := _mistake(function, name or function.__name__, args, keywords):
                raise TypeError(mistake) from None
            raise

    return cast(Function, call)


def explain_methods(*classes: type) -> None:
    """Apply `explained` to the constructors and public methods, also those of our base classes."""
    for owner in {base for cls in classes for base in cls.__mro__}:
        if owner.__module__.startswith("mlmshrink."):
            for name, member in list(vars(owner).items()):
                shown = owner.__name__ if name == "__init__" else name
                if inspect.isfunction(member) and not shown.startswith("_"):
                    setattr(owner, name, explained(member, shown))


def _mistake(function: Callable[..., Any], name: str, args: Any, keywords: Any) -> str | None:
    """What is wrong with a call's arguments, unless they fit and the error came from within."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        parameters = signature.parameters.values()
        ours = [p.name for p in parameters if p.name not in ("self", "cls")]
        listed = f"It takes {', '.join(ours) or 'no arguments'}."
        unknown = [keyword for keyword in keywords if keyword not in ours]
        if not unknown or any(p.kind is p.VAR_KEYWORD for p in parameters):
            return f"{name}(): {error}. {listed}"
        return (
            f"{name}() has no argument {unknown[0]!r}. {_remedy(unknown[0], name, ours) or listed}"
        )
    return None


def _remedy(keyword: str, name: str, ours: Collection[str]) -> str | None:
    theirs = keyword.lower().replace(".", "_")
    for parameter in ours:
        if theirs in (parameter, *_SYNONYMS.get(parameter, "").split()):
            return f"Write {parameter}=."
    for context, remedies in _REMEDIES.items():
        for spellings, remedy in remedies.items():
            if context in (name, *ours) and theirs in spellings.split():
                return remedy
    nearest = get_close_matches(theirs, ours, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}=?" if nearest else None
