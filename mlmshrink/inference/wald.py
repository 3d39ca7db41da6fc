"""t and F tests of linear hypotheses about the fixed effects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import linalg, special

from mlmshrink.arrays import Floats, consecutive
from mlmshrink.fitted import Fitted
from mlmshrink.notices import examples


def require_alpha(alpha: float) -> None:
    """Refuse a significance level that is not one."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}.")


def t_table(estimate: Floats, se: Floats, df: Floats, alpha: float, index: Any) -> pd.DataFrame:
    """The test against zero and the confidence interval of each estimate."""
    require_alpha(alpha)
    t, reach = estimate / se, special.stdtrit(df, 1 - alpha / 2) * se
    p = 2 * special.stdtr(df, -np.abs(t))
    columns = ["estimate", "se", "df", "t", "p", "lower", "upper"]
    values = np.column_stack([estimate, se, df, t, p, estimate - reach, estimate + reach])
    return pd.DataFrame(values, index, columns)


def hypothesis(names: Sequence[str], stated: Any) -> tuple[Floats, Floats]:
    """R and q of Rβ = q, from any form that statsmodels takes."""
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
    sizes = np.linalg.norm(spread, axis=1, keepdims=True)
    triangle, order = linalg.qr((spread / np.where(sizes, sizes, 1)).T, mode="r", pivoting=True)
    return sorted(order[: np.count_nonzero(np.abs(triangle.diagonal()) > 1e-11)])


def chi_square(effect: Floats, spread: Floats) -> float:
    """Wald's statistic for effects whose covariance is ``spread @ spread.T``."""
    triangle = np.linalg.qr(spread.T, mode="r")
    return float((linalg.solve_triangular(triangle, effect, trans="T") ** 2).sum())


def term_contrasts(fit: Fitted) -> dict[str, Floats]:
    """For each fixed term, the rows of the identity that pick its estimated coefficients."""
    kept, terms = fit.problem.kept, fit.design.fixed.terms
    places = consecutive(width for _, width in terms.values())
    identity = np.eye(len(kept))
    picks = (identity[(kept >= place.start) & (kept < place.stop)] for place in places)
    return {name: rows for name, rows in zip(terms, picks, strict=True) if len(rows)}
