"""A generalized model's rows: read, checked, and handed to the engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.linear.identify import require_identified_design
from mlmshrink.engine.rows.problem import reduce_rows
from mlmshrink.engine.rows.refill import Refill
from mlmshrink.fitting import working
from mlmshrink.fitting.family import Family, refusal_of_nodes
from mlmshrink.fitting.reduce import row_source
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.fitting.state import Prepared
from mlmshrink.formula import response
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped
from mlmshrink.formula.learn import learn
from mlmshrink.limits import MAX_OUTLIER, require_memory
from mlmshrink.notices import warn

# Exposures then differ by a factor of 10¹³.
_HUGE_OFFSET_RANGE = 30


def prepare(
    formula: str, data: Any, weights: Any, caller: Mapping[str, Any], family: Family
) -> Prepared:
    """Read the table."""
    reader = response.successes if family.kind.bounded else response.numbers
    design, rows, dropped = learn(formula, data, weights, caller, reader)
    if len(values := rows.values[design.response]) == 2 and not values.any(axis=0).all():
        # A row without trials is dropped as one with a weight of zero is.
        every = np.zeros(len(rows) + len(dropped.positions))
        every[dropped.others(len(every))] = rows.precisions * values.any(axis=0)
        every[dropped.missing] = np.nan
        design, rows, dropped = learn(formula, data, every, caller, reader)
    prepared = prepare_rows(design, rows, dropped, family)
    if not family.kind.bounded:
        _question_offsets(design, rows)
    return prepared


def _question_offsets(design: Design, rows: Rows) -> None:
    """Only a row without a count can have next to no exposure."""
    for code in design.offsets:
        offset = rows.values[code][0]
        lowest = offset[rows.values[design.response][0] > 0].min()
        if offset.max() - lowest > _HUGE_OFFSET_RANGE:
            warn(
                f"The offset {design.variables[code].expression.name!r} runs from {lowest:.4g} to "
                f"{offset.max():.4g}, and is added to the logarithm of the mean. If it is an "
                "exposure, write offset(log(exposure))."
            )


def prepare_rows(design: Design, rows: Rows, dropped: Dropped, family: Family) -> Prepared:
    """Find the basis, the aliased columns and the pattern, which need no response."""
    _require_estimable(design, rows, family)
    _require_no_wild_values(design, rows)
    if design.groups and (reason := refusal_of_nodes(design, family.nagq or 1)):
        raise ValueError(reason)

    source = row_source(design, replace(rows, weights=None), response=False)
    with named_refusals(design, rows):
        problem = reduce_rows(replace(source, robust=True))
        require_identified_design(problem, scale=1.0)
    return Prepared(design, problem, dropped, rows, False, 1.0, family)


def model_of(prepared: Prepared, nodes: int) -> Model:
    """The rows in the working basis, all in memory."""
    assert isinstance(prepared.family, Family)
    design, rows, layout = prepared.design, prepared.rows, prepared.problem.layout
    require_memory(
        8 * len(rows) * (30 + 3 * (layout.n_columns + len(prepared.names))),
        f"A generalized model of {len(rows):,} rows",
        "Add up the rows that share all predictors, or fit a subset.",
    )
    whole, codes = slice(0, len(rows)), [rows.codes[group.name] for group in design.groups]
    return Model(
        plan=prepared.problem.plan,
        refill=Refill(layout, layout.factors, codes, len(rows)),
        random=[working.random_columns(prepared, rows, whole, f) for f in layout.factors],
        fixed=working.fixed_columns(prepared, rows, whole),
        offset=rows.offset(design),
        outcome=prepared.family.outcome(design, rows),
        nodes=nodes,
    )


def _require_estimable(design: Design, rows: Rows, family: Family) -> None:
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


def _require_no_wild_values(design: Design, rows: Rows) -> None:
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
