"""Choosing a model's estimator, fitting it, and fitting it again by another method."""

from dataclasses import replace

import numpy as np

from mlmshrink.engine.solver import TOLERANCE, NumericalError
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.family import Gaussian
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.linear import LinearFit
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.refusals import named_refusals
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.structured import StructuredFit
from mlmshrink.notices import warn
from mlmshrink.progress import progress

# With this much work in a factorisation, the first iteration alone takes seconds.
_LONG_WORK = 5e10


def estimator_of(model: Prepared) -> type[Fitted]:
    """The class that solves, simulates, profiles, saves and restores this kind of model."""
    if not isinstance(model.family, Gaussian):
        return GeneralizedFit
    return StructuredFit if model.design.residuals.labels else LinearFit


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

        fit = estimator_of(prepared).solve(prepared, report)
    if (error := fit.solution.numerical_error) is not None and not error.acceptable:
        warn(f"The fit did not converge. {solver_note(error)}")
    elif not (optimum := fit.solution.optimum).converged:
        warn(
            f"The fit did not converge: after {optimum.iterations} iterations the criterion "
            f"could still fall by about {optimum.gain:.2g}. Simplify the random terms."
        )
    for finding in fit.separation():
        warn(finding)
    return fit


def solver_note(error: NumericalError) -> str:
    """What a user is told of the iterative solver's error."""
    if not np.isfinite(error).all():
        return 'The iterative solver could not finish its solves. Use solver="direct".'
    note = (
        f"Iterative solver, with numerical errors of up to {error.estimates:.1g} standard errors "
        f"in the estimates, {100 * error.errors:.2g}% in standard errors and "
        f"{error.criterion:.2g} in the criterion."
    )
    return note + (not error.acceptable) * (
        f" It could not reach {TOLERANCE.estimates}, {TOLERANCE.errors:.0%} and "
        f'{TOLERANCE.criterion}. For exact results, use solver="direct".'
    )


def by_method(fit: Fitted, *, reml: bool) -> Fitted:
    """The fit by REML or by maximum likelihood."""
    return fit if fit.reml == reml else solve(fit.with_options(reml=reml))


def with_nodes(fit: Fitted, nodes: int | None) -> Fitted:
    """The fit with so many nodes, or with None as many as it needs. A linear fit has one."""
    if fit.family.nagq == nodes:
        return fit
    return solve(fit.with_options(family=replace(fit.family, nagq=nodes)))
