"""t and F tests of linear hypotheses about the fixed effects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import linalg, special

from mlmshrink.arrays import Floats, Ints
from mlmshrink.confidence import require_alpha
from mlmshrink.engine.dense import triangular_root
from mlmshrink.engine.linear.solution import Coefficients, Solution
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Design
from mlmshrink.formula.spelling import respelt
from mlmshrink.inference.denominator import Denominator
from mlmshrink.notices import examples

# SciPy's F distribution loses digits near infinite df, which a known scale can lead to.
HUGE_DF = 1e12


def f_tail(chi2: Any, count: Any, df: Any) -> Any:
    """The p-value of F = chi2 / count, whose denominator's df may be infinite."""
    finite = special.fdtrc(count, np.minimum(df, HUGE_DF), chi2 / count)
    return np.where(df >= HUGE_DF, special.chdtrc(count, chi2), finite)


def t_table(estimate: Floats, se: Floats, df: Floats, alpha: float, index: Any) -> pd.DataFrame:
    """The test against zero and the confidence interval of each estimate."""
    require_alpha(alpha)
    t, reach = estimate / se, special.stdtrit(df, 1 - alpha / 2) * se
    p = 2 * special.stdtr(df, -np.abs(t))
    columns = ["estimate", "se", "df", "t", "p", "lower", "upper"]
    values = np.column_stack([estimate, se, df, t, p, estimate - reach, estimate + reach])
    return pd.DataFrame(values, index, columns)


def estimates_of(
    found: Solution | Coefficients, contrasts: Floats, root: Floats
) -> tuple[Floats, Floats]:
    """Some contrasts and their standard errors. One that is not finite has none."""
    estimate, se = found.estimate(contrasts), np.linalg.norm(contrasts @ root.T, axis=1)
    return estimate, np.where(np.isfinite(estimate), se, np.nan)


@np.errstate(divide="ignore", invalid="ignore")
def spread_of(gradients: Floats, denominator: Denominator) -> tuple[Floats, Floats]:
    """F with some estimates' covariance FF', and their degrees of freedom.

    A gradient is in all the reported coefficients, and then in any unit errors that are known.
    """
    tests = denominator.listed
    rows, others = np.split(gradients, [tests.cov_root.shape[1]], axis=1)
    return tests.spread(rows, others)


def hypothesis(design: Design, names: Sequence[str], stated: Any) -> tuple[Floats, Floats]:
    """R and q of Rβ = q, from any form that statsmodels takes, in any spelling of the names."""

    def spelt(part: Any) -> Any:
        return respelt(design, names, part) if isinstance(part, str) else part

    if isinstance(stated, Mapping):
        stated = {spelt(name): value for name, value in stated.items()}
    stated = list(map(spelt, stated)) if isinstance(stated, list) else spelt(stated)
    try:
        parsed = patsy.DesignInfo(names).linear_constraint(stated)
    except (patsy.PatsyError, ValueError) as error:
        raise ValueError(
            f"The hypothesis is not understood: {error}\n"
            f"The coefficients are {examples(names, 12)}."
        ) from None
    return parsed.coefs, parsed.constants[:, 0]


def independent_rows(spread: Floats) -> list[int]:
    """A largest independent set of the rows of R F', in their order, whatever their units."""
    if not spread.size:
        return []
    sizes = np.linalg.norm(spread, axis=1, keepdims=True)
    triangle, order = linalg.qr((spread / np.where(sizes, sizes, 1)).T, mode="r", pivoting=True)
    return sorted(order[: np.count_nonzero(np.abs(triangle.diagonal()) > 1e-11)])


def chi_square(effect: Floats, spread: Floats) -> float:
    """Wald's statistic for effects whose covariance is ``spread @ spread.T``."""
    triangle = triangular_root(spread.T)
    return float((linalg.solve_triangular(triangle, effect, trans="T") ** 2).sum())


def prefixes(fit: Fitted) -> dict[str, str]:
    """By role, what the names of each formula's terms begin with."""
    return {"mean": ""} | {role: f"{role}~" for role in fit.design.secondary}


def term_positions(fit: Fitted, role: str) -> dict[str, Ints]:
    """For each fixed term of one formula, the positions of its estimated coefficients."""
    kept, places = fit.basis(role).kept, fit.design.of_role(role).fixed.term_columns
    return {
        t: np.flatnonzero((kept >= span.start) & (kept < span.stop)) for t, span in places.items()
    }


def term_contrasts(fit: Fitted) -> dict[str, Floats]:
    """For each fixed term, the rows that pick its coefficients among all the reported ones."""
    found: dict[str, Floats] = {}
    for role, prefix in prefixes(fit).items():
        picks = fit.listed(np.eye(len(fit.basis(role).kept)), role)
        found |= {prefix + name: picks[own] for name, own in term_positions(fit, role).items()}
    return {name: rows[rows.any(axis=1)] for name, rows in found.items()}


def level_differences(fit: Fitted, term: str) -> tuple[pd.Index, Floats, Floats]:
    """A factor's levels, its coding, and each later level's coefficient less each earlier one's."""
    variables, terms = fit.design.variables, term_contrasts(fit)
    factors = {
        prefix + variables[code].expression.name: (variables[code].levels, contrast.T)
        for role, prefix in prefixes(fit).items()
        for ingredients in fit.design.of_role(role).fixed.products
        for code, contrast in ingredients
        if len(ingredients) == 1 and contrast is not None
    }
    if term not in factors or term not in terms:
        raise ValueError(f"{term!r} is not a factor's main effect. Choose from {list(factors)}.")
    (levels, coding), picks = factors[term], terms[term]
    if len(picks) < coding.shape[1]:
        raise ValueError(f"{term!r} has aliased columns. Use pairwise(), which allows for them.")
    first, second = np.triu_indices(len(coding), 1)
    return levels, coding, (coding[second] - coding[first]) @ picks
