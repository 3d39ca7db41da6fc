"""Refusing the rows from which a generalized model can estimate nothing."""

import numpy as np

from mlmshrink.fitting.family import Family
from mlmshrink.formula.design import Design, Rows
from mlmshrink.limits import MAX_OUTLIER


def require_estimable(design: Design, rows: Rows, family: Family) -> None:
    """Refuse a response outside the family's range, or one that leaves nothing to estimate."""
    family.require_range(design, rows)
    outcome, name = family.outcome(design, rows), design.response_name
    some, short = outcome.counts[0] > 0, outcome.counts[0] < outcome.trials
    if not some.any() or (outcome.bounded and not short.any()):
        raise ValueError(
            f"The response {name!r} has {'no failures' if some.any() else 'only zeros'}, "
            "so there is nothing to model. Check the column."
        )
    for group in design.groups if outcome.bounded else ():
        codes, succeeded = rows.codes[group.name], np.zeros(len(group.levels), bool)
        succeeded[codes[some]] = True
        if "Intercept" in group.columns and not (succeeded.take(codes) & short).any():
            raise ValueError(
                f"No level of {group.name!r} has both a success and a failure in {name!r}, so the "
                "data cannot bound its variance. Remove the term, and if the response is measured "
                "once for each level, keep one row a level."
            )


def require_no_wild_values(design: Design, rows: Rows) -> None:
    """Beside such a value, the other rows' differences are lost to rounding."""
    for code in design.predictors:
        if design.variables[code].levels is not None:
            continue
        values = rows.values[code]
        some = values[:, :: len(rows) // 200 + 1]
        centres = np.median(some, axis=1, keepdims=True)
        usual = np.sort(np.abs(some - centres))[:, some.shape[1] * 9 // 10]
        if ((usual > 0) & (np.abs(values - centres).max(axis=1) > MAX_OUTLIER * usual)).any():
            raise ValueError(
                f"{design.variables[code].expression.name!r} has values over {MAX_OUTLIER:.0e} "
                "times as far out as most. If they are codes for missing, make them NaN. "
                "Otherwise take logarithms."
            )
