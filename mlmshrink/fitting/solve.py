"""Fitting a design, and fitting it again by another method or to another response."""

from dataclasses import replace

from mlmshrink.arrays import Floats
from mlmshrink.engine.problem import Problem
from mlmshrink.engine.search import search
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.pilot import pilot_estimate
from mlmshrink.fitting.reduce import reduce_design
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.formula.design import Design, Rows
from mlmshrink.notices import warn
from mlmshrink.progress import progress

# With this much work in a factorisation, the first iteration alone takes seconds.
_LONG_WORK = 5e10


@single_threaded_blas()
def prepare(design: Design, rows: Rows) -> Problem:
    """The cross-products, unless the rows show that the model has no answer."""
    with named_refusals(design, rows):
        return reduce_design(design, rows)


@single_threaded_blas()
def solve(prepared: Prepared) -> Fitted:
    """Find the optimum."""
    long = prepared.problem.pattern.work > _LONG_WORK
    with (
        named_refusals(prepared.design, prepared.kept_rows),
        progress("Fitting", long=long) as advance,
    ):

        def report(criterion: float) -> None:
            advance(1, f"criterion {criterion:.4f}")

        pilot = pilot_estimate(prepared)
        optimum, final = search(prepared.problem, prepared.criterion(), report, pilot)
    if not optimum.converged:
        warn(
            f"The fit did not converge: after {optimum.iterations} iterations the criterion "
            f"could still fall by about {optimum.gain:.2g}. Simplify the random terms."
        )
    return prepared.with_solution(Solution(prepared.problem, optimum, final))


def by_method(fit: Fitted, *, reml: bool) -> Fitted:
    """The fit by REML or by maximum likelihood."""
    return fit if fit.reml == reml else solve(fit.with_options(reml=reml))


def with_response(prepared: Prepared, response: Floats) -> Prepared:
    """The same design and rows with other values of the response."""
    values = prepared.rows.values | {prepared.design.response: response[None]}
    rows = replace(prepared.rows, values=values)
    return prepared.with_options(kept_rows=rows, problem=prepare(prepared.design, rows))
