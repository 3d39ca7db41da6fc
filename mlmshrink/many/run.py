"""Sending each response to a batch, or where it needs more care to a fit of its own."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.identify import require_identified_design
from mlmshrink.engine.rows.problem import reduce_rows
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.linear import prepare_linear
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.reduce import row_source
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.fitting.responses import Responses
from mlmshrink.fitting.solve import solve
from mlmshrink.fitting.structured import identified_criterion
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped
from mlmshrink.formula.learn import learn
from mlmshrink.formula.locality import learns_from_rows
from mlmshrink.formula.related import reused
from mlmshrink.formula.residual_spec import ResidualSpec
from mlmshrink.formula.table import Table
from mlmshrink.many.batch import Numbers, fit_batch, fit_each, put_single
from mlmshrink.many.source import Source
from mlmshrink.notices import examples, quietly
from mlmshrink.progress import in_parallel, progress

# The most responses, and values, in one batch.
_RESPONSES, _VALUES = 500, 500_000
# Of those that are fitted one by one, enough to pay for sending the rows to a worker.
_ONE_BY_ONE = 20


@dataclass(frozen=True)
class Request:
    """The arguments, with a formula that has no left side."""

    formula: str
    table: Table
    weights: Any
    caller: Mapping[str, Any]
    reml: bool
    scale: float | None
    spec: ResidualSpec
    level_cov: Any

    def learnt(self, response: Any) -> tuple[Design, Rows, Dropped]:
        """The design of one response."""
        name = "response"
        while name in self.table or name in self.formula:
            name += "_"
        scope = ChainMap({name: response}, self.caller)  # type: ignore[arg-type]
        given = f"{name} {self.formula}", self.table, self.weights, scope
        return learn(*given, spec=self.spec, level_cov=self.level_cov)


@single_threaded_blas()
def shared_model(request: Request) -> Prepared:
    """The design on all rows, whose response is blank, unless it has no answer for any."""
    design, rows, dropped = request.learnt(np.zeros(len(request.table)))
    with named_refusals(design, None):
        problem = reduce_rows(row_source(design, rows, response=False))
        model = Prepared(design, problem, dropped, rows, request.reml, request.scale)
        if not request.spec.plain:
            identified_criterion(model)
        require_identified_design(problem, request.scale)
    return model


def run(
    request: Request, model: Prepared, source: Source, n_jobs: int
) -> tuple[Numbers, list[str]]:
    """The numbers of all responses, and what there is to say of each."""
    count, rows = len(source.names), model.dropped.others(len(request.table))
    size = max(min(_RESPONSES, model.criterion().batch_size, _VALUES // len(rows)), 1)
    task = partial(fit_batch, Responses(model))
    if not request.spec.plain:
        task, size = partial(fit_each, model), min(size, _ONE_BY_ONE)
    batches = np.split(np.arange(count), range(size, count, size))
    learns = any(learns_from_rows(v.states) for v in model.design.variables.values())

    def values(chosen: Any) -> Floats:
        block = source.block(chosen)[rows]
        if model.problem.plan.name != "direct":
            # Only a single fit checks its numerical error, and at this size a batch saves nothing.
            return np.full(block.shape, np.nan)
        return np.where(np.isnan(block).any(axis=0), np.nan, block) if learns else block

    parts = in_parallel("Fitting", task, map(values, batches), list(map(len, batches)), n_jobs)
    numbers, notes = Numbers._make(map(np.concatenate, zip(*parts, strict=True))), [""] * count
    with progress("Fitting one by one", len(doubtful := np.flatnonzero(~numbers.sound))) as advance:
        for member in doubtful.tolist():
            notes[member] = _fit_alone(request, model, partial(source.one, member), numbers, member)
            advance(1, "")
    return numbers, notes


def _fit_alone(
    request: Request, model: Prepared, response: Callable[[], Any], numbers: Numbers, member: int
) -> str:
    numbers.forget(member)
    try:
        # What is wrong with the design has been said once, and convergence has its own flag.
        with quietly(), single_threaded_blas():
            values = response()
            present = ~np.asarray(pd.isna(values))[model.dropped.others(len(request.table))]
            level_cov = reused(model.design, model.rows, request.level_cov, present)
            learnt = replace(request, level_cov=level_cov).learnt(values)
            fit = solve(prepare_linear(*learnt, request.reml, request.scale))
    except ValueError as error:
        return str(error)
    if lacking := _lacking(model, fit):
        return lacking
    put_single(numbers, member, model.names, fit)
    absent = [name for name in model.names if name not in fit.names]
    return f"Its rows cannot estimate {examples(absent)}." if absent else ""


def _lacking(model: Prepared, alone: Prepared) -> str:
    """Why a response's own coefficients do not fit into the tables, if they do not."""
    shared = {
        (code, len(c) == c.shape[1]): c
        for p in model.design.fixed.products
        for code, c in p
        if c is not None
    }
    for code, contrast in (part for product in alone.design.fixed.products for part in product):
        if contrast is None:
            continue
        levels, left = (pd.Index(fit.design.variables[code].levels) for fit in (model, alone))
        coding = shared.get((code, len(contrast) == contrast.shape[1]), np.zeros((0, len(levels))))
        coding = coding[:, levels.get_indexer(left)]
        if not np.array_equal(coding[coding.any(axis=1)], contrast):
            gone = levels.difference(left).tolist()
            name = alone.design.variables[code].expression.name
            return (
                f"It has no rows in {examples(gone)}, which changes the baseline or the coding of "
                f"{name!r}. Fit it with lmer."
            )
    same = [g.columns for g in model.design.groups] == [g.columns for g in alone.design.groups]
    same &= model.residual_names == alone.residual_names
    same &= model.design.residuals.factors.shape == alone.design.residuals.factors.shape
    if not same or not set(alone.names) <= set(model.names):
        return "Its rows give the model other columns or parameters. Fit it with lmer."
    return ""
