"""Preparing and fitting a generalized model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.engine.generalized.model import Linearised, Model
from mlmshrink.engine.generalized.search import search, with_enough_nodes
from mlmshrink.engine.generalized.separation import find_separation
from mlmshrink.engine.generalized.solution import GeneralizedSolution, limiting_model
from mlmshrink.engine.identify import require_identified_design
from mlmshrink.engine.minimise import Report
from mlmshrink.engine.problem import Problem, reduce_rows
from mlmshrink.engine.refill import Refill
from mlmshrink.engine.starts import Starts
from mlmshrink.fitting import working
from mlmshrink.fitting.estimable import require_estimable, require_no_wild_values
from mlmshrink.fitting.family import Family, refusal_of_nodes
from mlmshrink.fitting.reduce import row_source
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.formula import response
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped
from mlmshrink.formula.learn import learn
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples, warn

# Groups one sd apart then differ by a factor of 20,000 in their odds or rates.
_HUGE_SD = 10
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
    require_estimable(design, rows, family)
    require_no_wild_values(design, rows)
    if design.groups and (reason := refusal_of_nodes(design, family.nagq or 1)):
        raise ValueError(reason)

    source = row_source(design, replace(rows, weights=None), response=False)
    with named_refusals(design, rows):
        problem = reduce_rows(replace(source, robust=True))
        require_identified_design(problem, scale=1.0)
    return Prepared(design, problem, dropped, rows, False, 1.0, family)


def model_of(prepared: Prepared, nodes: int) -> Model:
    """The rows in the working basis, all in memory."""
    assert prepared.family is not None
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


def linearised(model: Model, solution: GeneralizedSolution) -> Linearised:
    """The quadratic approximation at a fit."""
    effects = model.layout.multiply(solution.optimum.exact, solution.final.modes)
    eta = model.z_times(effects, (solution.working_beta @ model.fixed + model.offset)[None])
    return model.linearised(eta, solution.alpha)


# A trial point may overflow. It then has a NaN criterion and is rejected.
@np.errstate(all="ignore")
def solve(prepared: Prepared, report: Report) -> GeneralizedSolution:
    """Find the optimum and its standard errors."""
    assert prepared.family is not None
    return solve_model(
        prepared.problem,
        model_of(prepared, prepared.family.nagq or 1),
        prepared.family.nagq is None,
        report,
    )


def solve_model(problem: Problem, model: Model, auto: bool, report: Report) -> GeneralizedSolution:
    """The same for rows that are ready, with ``auto`` for as many nodes as are needed."""
    starts = Starts(problem, problem.criterion(reml=False, scale=None))
    separated = find_separation(model.outcome, model.fixed)
    found = search(limiting_model(model, separated), starts, report)
    if auto and problem.layout.n_columns == 1:
        found = with_enough_nodes(found, starts, report)
    return GeneralizedSolution.of(problem, model, found, separated)


def separation(fit: Fitted) -> list[str]:
    """What there is to say of estimates that are infinite, or as good as."""
    findings, name = [], fit.design.response_name
    if fit.separated:
        findings.append(
            f"Separation: {examples(fit.separated, 10)} have no finite estimates, because they "
            f"predict {name!r} perfectly in some rows. They have no Wald tests. "
            "Use profile() or compare(), merge those levels, or drop the predictor."
        )
    root, layout = fit.solution.optimum.exact, fit.problem.layout
    variances = (fit.problem.mean_squares @ root * root).sum(axis=1)
    groups = zip(fit.design.groups, layout.columns, strict=True)
    if huge := [group.name for group, own in groups if variances[own].sum() > _HUGE_SD**2]:
        findings.append(
            f"Separation: the effects of {examples(huge)} have an sd above {_HUGE_SD} on the scale "
            f"of the link, because with them {name!r} is predicted almost perfectly. The sizes of "
            "all estimates are then arbitrary. Simplify the model."
        )
    return findings
