"""Why a model has no answer, in the user's own names and with a remedy."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager

import numpy as np

from mlmshrink.arrays import Flags
from mlmshrink.engine.faults import Confounded, PerfectFit, Unidentified
from mlmshrink.engine.residuals.structure import Structure
from mlmshrink.formula.design import Design, Group, Rows
from mlmshrink.formula.residuals import Residuals
from mlmshrink.notices import examples

_UNIDENTIFIED = {
    "collinear": (
        "each is zero in every row or a combination of the other columns of its term. "
        "Remove it from the random term."
    ),
    "residual": (
        "they cannot be told from the residual, because no group has more rows than random "
        "effects ({levels}). Remove a slope or the term, or give a known "
        "residual variance with scale=. For a residual variance that differs between the levels of "
        "a column, pass variance_by=, and for one that differs between visits that are correlated, "
        "correlation=mlm.Unstructured(time=, within=)."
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


def _effects(design: Design, chosen: list[int]) -> tuple[str, list[Group]]:
    """Some of the K random columns as a formula has them, and their factors."""
    columns = [(group, name) for group in design.groups for name in group.columns]
    involved = [columns[column] for column in chosen]
    return ", ".join(f"({name} | {g.name})" for g, name in involved), [g for g, _ in involved]


def confounded(design: Design, structure: Structure, fault: Confounded) -> ValueError:
    """The error for a residual structure that the other parts of the model can mimic."""
    learnt, first = design.residuals, structure.main.start
    of_structure = (
        structure.main.stop
        if len(learnt.factors) > bool(learnt.variance_by) and learnt.strata is not None
        else first
    )
    parts = [f"correlation={learnt.kind}"] * bool(fault.entries[:of_structure].any())
    parts += [f"variance_by={learnt.variance_by!r}"] * bool(
        learnt.variance_by and fault.entries[of_structure:].any()
    )
    start = "The data cannot tell the residual structure from the other effects:"
    if fault.columns:
        return ValueError(
            f"{start} {' with '.join(parts)} can give the covariance that the random effects "
            f"{_effects(design, fault.columns)[0]} give. Drop that random term, or "
            f"{' or '.join(parts)}."
        )
    if len(parts) > 1:
        return ValueError(f"{start} {' and '.join(parts)} can stand in for each other. Drop one.")
    names = [
        name
        for name, used in zip(learnt.names, np.delete(fault.entries, first), strict=True)
        if used
    ]
    return ValueError(
        f"{start} nothing is left to estimate {examples(names or learnt.names)} of {parts[0]} "
        "from, as where the fixed effects fit exactly the rows of a visit or a level. Merge that "
        f"with another, or drop a fixed term or {parts[0]}."
    )


def without_maximum(learnt: Residuals, structure: Structure, past: Flags) -> ValueError:
    """The error for a criterion that still falls at the bounds of some entries of ψ."""
    if learnt.strata is None or not past[structure.main.start :].any():
        return ValueError(
            f"The likelihood has no maximum: correlation={learnt.kind} tends to a singular matrix "
            "that fits some rows exactly. There are too few series for so many visits, or one "
            "visit is computed from others. Drop or merge the visits with the fewest rows, or "
            "choose a structure with fewer parameters."
        )
    levels = learnt.strata[structure.log_sds @ past > 0]
    return ValueError(
        f"The residual variance of {examples(levels)} in {':'.join(levels.names)!r} differs from "
        "another level's by a factor of more than 1e9. If the levels have different units, rescale "
        "the response. If a level's rows are fitted exactly, merge or drop it."
    )


def _unidentified(design: Design, fault: Unidentified) -> str:
    effects, groups = _effects(design, fault.columns)
    levels = {f"{len(group.levels):,} levels of {group.name!r}": None for group in groups}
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
