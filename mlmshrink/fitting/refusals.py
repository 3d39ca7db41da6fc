"""Why a model has no answer, in the user's own names and with a remedy."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager

import numpy as np

from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.formula.design import Design, Rows

_UNIDENTIFIED = {
    "collinear": (
        "each is zero in every row or a combination of the other columns of its term. "
        "Remove it from the random term."
    ),
    "residual": (
        "they cannot be told from the residual, because no group has more rows than random "
        "effects ({levels}). Remove a slope or the term, or give a known "
        "residual variance with scale=."
    ),
    "fixed": (
        "the fixed effects already fit each of the groups. "
        "Remove the factor either from the fixed or from the random terms."
    ),
    "each other": (
        "different values of their variances and covariances fit equally well. Remove a term that "
        "repeats another, a factor that groups the rows as another does, or the slope of a "
        "variable that does not vary within the groups."
    ),
}


def require_random_term(formula: str, terms: Sized, instead: str) -> None:
    """Refuse a formula that statsmodels' function of this name is for."""
    if not terms:
        raise ValueError(
            f"The formula {formula!r} has no random term. Add one, such as '+ (1 | group)', "
            f"or fit it with statsmodels' {instead}."
        )


@contextmanager
def named_refusals(design: Design, rows: Rows | None) -> Iterator[None]:
    """Turn the engine's faults into a ``ValueError``."""
    try:
        yield
    except Unidentified as fault:
        raise ValueError(_unidentified(design, fault)) from None
    except PerfectFit as fault:
        raise ValueError(_perfect_fit(design, rows, fault)) from None


def _unidentified(design: Design, fault: Unidentified) -> str:
    columns = [(group, name) for group in design.groups for name in group.columns]
    involved = [columns[column] for column in fault.columns]
    effects = ", ".join(f"({name} | {group.name})" for group, name in involved)
    levels = {f"{len(group.levels):,} levels of {group.name!r}": None for group, _ in involved}
    cause = _UNIDENTIFIED[fault.cause].format(levels=", ".join(levels))
    return f"The data cannot identify the random effects {effects}: {cause}"


def _perfect_fit(design: Design, rows: Rows | None, fault: PerfectFit) -> str:
    name = design.response_name
    if rows is not None and np.ptp(rows.values[design.response]) == 0:
        return f"The response {name!r} is constant, so there is nothing to model. Check the column."
    if fault.cause == "random":
        return (
            f"The response {name!r} is fitted perfectly by the fixed and random effects, so it has "
            "no residual variance. If it is measured once for each group, keep one row a group."
        )
    if rows is not None and len(rows) <= len(design.fixed.names):
        return (
            f"The response {name!r} is fitted perfectly: there are {len(design.fixed.names):,} "
            f"fixed effects for {len(rows):,} rows. Remove some terms."
        )
    return (
        f"The response {name!r} is fitted perfectly by the fixed effects. "
        "Remove the predictor that was computed from it, or check that it is not constant."
    )
