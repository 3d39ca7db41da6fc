"""Planning a study: the power of its tests."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import probe_generator
from mlmshrink.confidence import require_alpha
from mlmshrink.fitting.family import Family
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.frame import precision_weights
from mlmshrink.formula.scope import environment
from mlmshrink.formula.table import Table
from mlmshrink.inference.assumptions import on_table, truth_of
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.power import power_table
from mlmshrink.inference.satterthwaite import Satterthwaite
from mlmshrink.keywords import explained
from mlmshrink.models.base import PreparedModel
from mlmshrink.models.generalized import GeneralizedMixedModel
from mlmshrink.models.linear import LinearMixedModel
from mlmshrink.models.results import MixedResults, results_of
from mlmshrink.notices import quietly
from mlmshrink.plots import power as curves


@explained
def power(
    formula: str | MixedResults,
    design: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    n: int = 1000,
    family: Any = None,
    alpha: float = 0.05,
    groups: Mapping[str, int | Sequence[int]] | None = None,
    ddf: str | None = None,
    weights: Any = None,
    seed: Any = None,
    n_jobs: int = 1,
    eval_env: Any = 0,
    **options: Any,
) -> pd.DataFrame:
    """The power of each fixed term's test in ``anova()``, by simulation.

    Parameters
    ----------
    formula : str or a fit
        The model. A fit serves as the pilot: its rows and estimates are the defaults for
        ``design`` and ``params``.
    design : table
        A row for each planned observation, with the predictors and the grouping factors. It needs
        no response, but ``cbind(k, n - k)`` needs the trials ``n``.
    params : dict
        The true values, named as in ``profile()``: ``{"Intercept": 0, "x": 0.3,
        "sd(Intercept|g)": 0.5, "sigma": 1}``. An error lists the names.
    n : int
        The number of simulated studies.
    family, weights, eval_env, **options
        As in `glmer`, or without a family as in `lmer`. A pilot takes only the new ``weights``.
    alpha : float
        The level of the tests.
    groups : dict, optional
        Numbers of levels by grouping factor, such as ``{"subject": [20, 40, 80]}``, for a curve.
        The design's own levels are repeated, with their arms in proportion.
    ddf : str, optional
        As in ``coef_table``.
    seed, n_jobs
        As in ``fit.bootstrap``.

    Returns
    -------
    DataFrame
        A row for each term, within each number of groups: ``power``, its 95% Monte Carlo interval
        ``lower, upper``, and the shares of the fits that were ``singular`` and that ``failed``.
        A failed fit, or a separated term, counts as no rejection.

    Examples
    --------
    >>> import mlmshrink as mlm, numpy as np
    >>> design = {"school": np.repeat(range(16), 12), "arm": np.repeat([0, 1], 96)}
    >>> truth = {"Intercept": 0, "arm": 0.8, "sd(Intercept|school)": 0.6, "sigma": 1}
    >>> table = mlm.power("y ~ arm + (1 | school)", design, truth, seed=1)
    >>> print(round(table.loc["arm", "power"], 1))
    0.6
    """
    require_alpha(alpha)
    options |= {} if family is None else {"family": family}
    if isinstance(formula, MixedResults):
        if options or (design is None and weights is not None):
            raise ValueError(
                f"A pilot has its own model, and takes no {next(iter(options), 'weights')}=."
            )
        formula._fit.require_nonrobust("A simulation of power")
        pilot, truth = formula, truth_of(study := formula._fit, params)
        if design is not None:
            study, _ = on_table(study, Table(design), weights, truth)
    else:
        pilot = _fitted_to_noise(
            formula, design, params, weights, environment(eval_env).namespace, options
        )
        truth = truth_of(study := pilot._fit, params, complete=True)
    denominator = partial(_denominator, type(pilot), type(pilot.model), ddf)
    batched = type(pilot._denominator(ddf)) is Satterthwaite
    return power_table(
        study, truth, groups, n, alpha, seed, n_jobs, denominator, satterthwaite=batched
    )


def _denominator(
    results: type[MixedResults], model: type[PreparedModel], ddf: str | None, fit: Fitted
) -> Denominator:
    return results_of(results, model, fit)._denominator(ddf)


def _fitted_to_noise(
    formula: Any,
    design: Any,
    params: Any,
    weights: Any,
    caller: Mapping[str, Any],
    options: dict[str, Any],
) -> MixedResults:
    """The model with a stand-in for its response, to name the parameters and check the rest."""
    if not isinstance(formula, str) or "~" not in formula or design is None:
        raise ValueError(
            "power takes a formula, a design and parameters, or else the fit of a pilot study."
        )
    table, (left, right) = Table(design), formula.split("~", 1)
    name = left.strip() if left.strip().isidentifier() else "response"
    while name in table or re.search(rf"\b{name}\b", right if name == left.strip() else formula):
        name += "_"
    noise = _stand_in(table, weights, params, options)
    if not re.search(r"cbind\(", left):
        left = name
    elif absent := [
        word for word in re.findall(r"[^\W\d][\w.]*(?![\w.(])", left) if word not in table
    ]:
        if absent != absent[:1] * 2:
            raise ValueError("Give the trials in the design, and write cbind(k, trials - k).")
        left = re.sub(rf"(?<![\w.]){re.escape(absent[0])}(?![\w.])", name, left)
    kind: Any = GeneralizedMixedModel if "family" in options else LinearMixedModel
    scope = ChainMap({name: noise}, caller)  # type: ignore[arg-type]
    model = kind(f"{left} ~{right}", table, weights=weights, eval_env=scope, **options)
    with quietly():
        return model.fit()


def _stand_in(table: Table, weights: Any, params: Any, options: dict[str, Any]) -> Any:
    """A response that the family can give. Ordered categories are named by the cut points."""
    uniform = probe_generator().uniform(0.05, 0.95, len(table))
    if "family" not in options:
        return uniform
    kind = (family := Family.of(options["family"], options.get("link"), 1)).kind
    if kind.form == "successes":
        # No success or one, of however many trials.
        trials = 1 if weights is None else np.fmax(precision_weights(table, weights), 1)
        return (uniform > 0.5) / trials
    if kind.form == "categories":
        cuts = [
            re.fullmatch(r"cut\((.+)\|(.+)\)", str(name))
            for name in dict({} if params is None else params)
        ]
        levels = list(dict.fromkeys(level for cut in cuts if cut for level in cut.groups()))
        if not levels:
            raise ValueError("params needs the cut points in order: 'cut(1|2)', 'cut(2|3)', ...")
        return pd.Categorical.from_codes(np.argsort(uniform) % len(levels), levels, ordered=True)
    has_zeros = kind.has_zeros or options.get("zero") is not None
    values = np.ceil(6 * uniform) if kind.form == "counts" else uniform
    ones = np.ones_like(uniform)
    values[(family.model.distribution.bounds(ones, ones) > 0) & (uniform > 0.8)] = 1
    return values * (uniform > 0.25 * has_zeros)


@explained
def plot_power(
    table: pd.DataFrame, target: float | None = 0.8, *, ax: Any = None, fig: Any = None
) -> Any:
    """Draw the curves of `power` over the number of groups, with their Monte Carlo intervals.

    Parameters
    ----------
    table : DataFrame
        What ``power(groups=)`` gave, or some of its rows. With several factors the first is on the
        axis, and each term gets a panel.
    target : float, optional
        A power to mark.
    ax : Axes or list of Axes, optional
    fig : Figure or SubFigure, optional
        Where to draw. By default pyplot makes a figure.

    Returns
    -------
    Figure
    """
    is_table = isinstance(table, pd.DataFrame) and {"power", "lower", "upper"} <= set(table)
    if not is_table or table.index.names[0] == "term" or not len(table):
        raise ValueError("plot_power takes the table of power(..., groups={'factor': [20, 40]}).")
    return curves.plot_power(table, target, ax, fig)
