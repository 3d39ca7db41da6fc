"""A generalized model's rows: read, checked, and handed to the engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.engine.generalized.model import Columns, Model
from mlmshrink.engine.generalized.parameters import Parameters
from mlmshrink.engine.linear.identify import require_identified_design
from mlmshrink.engine.rows.problem import Problem, reduce_rows
from mlmshrink.engine.rows.refill import Refill
from mlmshrink.fitting import working
from mlmshrink.fitting.family import Family, refusal_of_nodes
from mlmshrink.fitting.prepared import Basis, Prepared
from mlmshrink.fitting.ranges import require_estimable, require_formulas, require_range
from mlmshrink.fitting.reduce import row_source
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.formula import response
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped
from mlmshrink.formula.learn import learn
from mlmshrink.limits import MAX_OUTLIER, require_memory
from mlmshrink.notices import warn

# Exposures then differ by a factor of 10¹³.
_HUGE_OFFSET_RANGE = 30
_READERS: dict[str, response.Reader] = {
    "successes": response.successes,
    "categories": response.categories,
}


def prepare(
    formula: str, data: Any, weights: Any, caller: Mapping[str, Any], family: Family,
    secondary: Mapping[str, str] | None = None, solver: str = "auto", level_cov: Any = None,
) -> Prepared:  # fmt: skip
    """Read the table. ``secondary`` has the formulas of "zero" and "dispersion"."""
    reader = _READERS.get(family.kind.form, response.numbers)
    options: dict[str, Any] = {"secondary": secondary, "level_cov": level_cov}
    design, rows, dropped = learn(formula, data, weights, caller, reader, **options)
    if len(values := rows.values[design.response]) == 2 and not values.any(axis=0).all():
        # A row without trials is dropped as one with a weight of zero is.
        every = np.zeros(len(rows) + len(dropped.positions))
        every[dropped.others(len(every))] = rows.precisions * values.any(axis=0)
        every[dropped.missing] = np.nan
        design, rows, dropped = learn(formula, data, every, caller, reader, **options)
    prepared = prepare_rows(design, rows, dropped, family.for_design(design), solver)
    if family.link_name == "log":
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


def prepare_rows(
    design: Design, rows: Rows, dropped: Dropped, family: Family, solver: str = "auto"
) -> Prepared:
    """Find the basis, the aliased columns and the pattern, which need no response."""
    require_formulas(family, design)
    require_range(family, design, rows)
    require_estimable(family, design, rows)
    _require_no_wild_values(design, rows)
    if design.groups and (reason := refusal_of_nodes(design, family.nagq or 1)):
        raise ValueError(reason)

    unweighted, each = replace(rows, weights=None), {}
    for role in family.formulas:
        # With the identity link, effects of single rows are the residuals over again.
        scale = None if role == "mean" and family.link_name == "identity" else 1.0
        with named_refusals(part := design.of_role(role), rows):
            each[role] = _reduced(part, unweighted, solver)
            require_identified_design(each[role], scale)
    problem = each.pop("mean")
    if family.n_random > 1:
        problem = _reduced(design, unweighted, solver)
    bases = {role: Basis.of(own) for role, own in each.items()}
    return Prepared(design, problem, dropped, rows, False, 1.0, family, secondary=bases)


def _reduced(design: Design, rows: Rows, solver: str) -> Problem:
    source = replace(row_source(design, rows, response=False), robust=True)
    return reduce_rows(source, solver)


def parameters_of(prepared: Prepared) -> Parameters:
    """Where the parameters beside the covariances are."""
    assert isinstance(prepared.family, Family)
    maps = {role: prepared.basis(role).fixed_map for role in prepared.family.formulas}
    return Parameters(prepared.family.model, maps)


def model_of(prepared: Prepared) -> Model:
    """The rows in the working basis, all in memory."""
    family, parameters = prepared.family, parameters_of(prepared)
    assert isinstance(family, Family)
    design, rows, layout = prepared.design, prepared.rows, prepared.problem.layout
    each = 20 + 10 * len(family.model.roles) ** 2 + 3 * (layout.n_columns + parameters.size)
    require_memory(
        8 * len(rows) * each,
        f"A generalized model of {len(rows):,} rows",
        "Add up the rows that share all predictors, or fit a subset.",
    )
    whole, codes = slice(0, len(rows)), [rows.codes[group.name] for group in design.groups]
    channels = [family.formulas.index(group.role) for group in design.groups for _ in group.columns]
    formulas = {
        role: Columns(
            working.fixed_columns(prepared, rows, whole, role), rows.offset(design.of_role(role))
        )
        for role in family.formulas
    }
    return Model(
        plan=prepared.problem.plan,
        refill=Refill(
            layout, layout.factors, codes, len(rows), (family.n_random, np.array(channels, int))
        ),
        random=[working.random_columns(prepared, rows, whole, f) for f in layout.factors],
        formulas=formulas,
        parameters=parameters,
        outcome=family.outcome(design, rows),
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
