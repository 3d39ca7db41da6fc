"""Fitting a design, and fitting it again by another method or to another response."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.minimise import Report
from mlmshrink.engine.search import search
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting import generalized, lasting, serial
from mlmshrink.fitting.pilot import pilot_estimate
from mlmshrink.fitting.reduce import reduce_design
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped
from mlmshrink.notices import warn
from mlmshrink.progress import progress

# With this much work in a factorisation, the first iteration alone takes seconds.
_LONG_WORK = 5e10


@single_threaded_blas()
def prepare_linear(
    design: Design, rows: Rows, dropped: Dropped, reml: bool, scale: float | None
) -> Prepared:
    """Form the cross-products, unless the rows show that the model has no answer."""
    with named_refusals(design, rows):
        return Prepared(design, reduce_design(design, rows), dropped, rows, reml, scale)


@single_threaded_blas()
def solve(prepared: Prepared) -> Fitted:
    """Find the optimum."""
    long = prepared.problem.plan.work > _LONG_WORK
    with (
        named_refusals(prepared.design, prepared.kept_rows),
        progress("Fitting", long=long) as advance,
    ):

        def report(criterion: float) -> None:
            advance(1, f"criterion {criterion:.4f}")

        solution = _solution(prepared, report)
    if not (optimum := solution.optimum).converged:
        warn(
            f"The fit did not converge: after {optimum.iterations} iterations the criterion "
            f"could still fall by about {optimum.gain:.2g}. Simplify the random terms."
        )
    fit = prepared.with_solution(solution)
    if prepared.family is not None:
        for finding in generalized.separation(fit):
            warn(finding)
    return fit


def _solution(prepared: Prepared, report: Report) -> Solution:
    if prepared.family is not None:
        return generalized.solve(prepared, report)
    if prepared.design.residuals is not None:
        return serial.solve(prepared, report)
    found = search(prepared.problem, prepared.criterion(), report, pilot_estimate(prepared))
    return Solution(prepared.problem, *found)


def without_rows(fit: Fitted) -> Fitted:
    """The fit, once what its tests need of the rows has been taken from them."""
    serial.errors(fit)
    if fit.kept_rows is not None and fit.design.groups and lasting.needs_rows(fit):
        lasting.nodes_of(fit)
        lasting.level_products(fit)
    return replace(fit, kept_rows=None, partitions=None)


def by_method(fit: Fitted, *, reml: bool) -> Fitted:
    """The fit by REML or by maximum likelihood."""
    return fit if fit.reml == reml else solve(fit.with_options(reml=reml))


def with_nodes(fit: Fitted, nodes: int) -> Fitted:
    """The generalized fit with this many nodes."""
    if fit.family is None or fit.generalized.estimates.nodes == nodes:
        return fit
    return solve(fit.with_options(family=replace(fit.family, nagq=nodes)))


def with_values(prepared: Prepared, response: Floats) -> Prepared:
    """Other values of the response in the rows alone. Of two columns, they are the successes."""
    old = prepared.rows.values[prepared.design.response]
    new = np.array([response, old.sum(axis=0) - response]) if len(old) == 2 else response[None]
    values = prepared.rows.values | {prepared.design.response: new}
    return prepared.with_options(kept_rows=replace(prepared.rows, values=values))


def with_response(prepared: Prepared, response: Floats) -> Prepared:
    """The same design and rows with other values of the response, ready to be solved."""
    changed = with_values(prepared, response)
    table = changed.design, changed.rows, changed.dropped
    if changed.family is not None:
        return generalized.prepare_rows(*table, changed.family)
    return prepare_linear(*table, changed.reml, changed.known_scale)
