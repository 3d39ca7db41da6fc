"""Fitting a linear model whose residuals have a structure."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.minimise import Report
from mlmshrink.engine.serial.identify import is_identified
from mlmshrink.engine.serial.search import Estimate, Profiled, rescaled, search
from mlmshrink.engine.serial.solution import ResidualErrors, SerialSolution, residual_errors
from mlmshrink.engine.serial.structure import Structure
from mlmshrink.engine.serial.whitened import Whitened
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting import working
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.formula.design import Rows
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples, warn


def structure_of(model: Prepared, rows: Rows) -> Structure:
    """The structure of the fitted rows, or of some of them."""
    learnt = model.design.residuals
    assert learnt is not None
    assert rows.serial is not None
    order, gaps = rows.serial.sorted_gaps()
    count = 1 if learnt.strata is None else len(learnt.strata)
    roots = np.sqrt(rows.precisions[order])
    return Structure(
        order, learnt.steps(gaps), learnt.regular, rows.serial.strata[order], count, roots
    )


def profiled_of(model: Prepared) -> Profiled:
    """The criterion as a function of ψ, with the rows in memory."""
    rows, width = model.rows, model.problem.layout.n_columns + len(model.names) + 1
    what = f"Whitening {len(rows):,} rows of {width:,} columns"
    require_memory(8 * len(rows) * (20 + 7 * width), what, "Fit a subset, or fewer terms.")
    codes = [rows.codes[group.name] for group in model.design.groups]
    whitened = Whitened(
        model.problem, structure_of(model, rows), working.all_columns(model, rows), codes
    )
    return Profiled(whitened, model.reml, model.known_scale)


def solve(model: Prepared, report: Report) -> SerialSolution:
    """Find the optimum."""
    profiled = profiled_of(model)
    if not is_identified(profiled):
        raise ValueError(
            "The data cannot tell the residual structure from the other effects, as with two "
            "visits of each subject, AR1 and a random intercept, or with a level of variance_by= "
            "whose rows the fixed effects fit exactly. Remove a term, or merge that level."
        )
    found, gaps = search(profiled, report), profiled.rows.structure.gaps
    if (strata := model.design.strata) is not None and (past := profiled.past_limit(found)).any():
        raise ValueError(
            f"The residual variance of {examples(strata[past])} in {strata.name!r} differs from "
            "another level's by a factor of more than 1e9. If the levels have different units, "
            "rescale the response. If a level's rows are fitted exactly, merge or drop it."
        )
    if found.psi[0] < 0 and (odd := (gaps := gaps[np.isfinite(gaps)]) % 2 == 1).mean() < 0.2:
        warn(
            f"rho is negative, but its sign rests on only {odd.sum():,} of the {len(gaps):,} gaps: "
            "those that are an odd multiple of the smallest. Check the times of the closest visits."
        )
    return solution_of(model, profiled, found)


def solution_of(model: Prepared, profiled: Profiled, found: Estimate) -> SerialSolution:
    """State an optimum relative to the first stratum."""
    psi, lambdas = rescaled(found.psi, found.optimum.lambdas, found.psi[1])
    problem = profiled.rows.at(psi) if found.psi[1] else found.problem
    optimum = replace(found.optimum, lambdas=lambdas)
    free = ~profiled.at_bounds(found.psi)
    options, shares = (model.reml, model.known_scale), profiled.rows.structure.shares
    return named(model, SerialSolution(problem, optimum, *options, psi, free, shares))


def named(model: Prepared, solution: SerialSolution) -> SerialSolution:
    """Give a solution its ``residual_params``."""
    assert model.design.residuals is not None
    values = model.design.residuals.values(solution.psi)
    solution.residual_params = dict(zip(model.residual_names, values, strict=True))
    return solution


def at_bounds(fit: Fitted) -> list[str]:
    """What there is to say of the residual parameters that have reached their bounds."""
    if (learnt := fit.design.residuals) is None:
        return []
    solution, findings = fit.serial, []
    if learnt.time is not None and not solution.free[0] and solution.psi[0]:
        findings.append("the correlation of the residuals tends to ±1")
    if learnt.strata is not None:
        held = np.arange(len(learnt.strata)) < (fit.known_scale is not None)
        for level in np.flatnonzero(~solution.free[1:] & ~held):
            end = "zero" if solution.ratios[level] < solution.ratios.max() else "infinity"
            findings.append(
                f"the residual variance of {learnt.strata.tolist()[level]!r} tends to {end}"
            )
    return findings


@single_threaded_blas()
def errors(fit: Fitted) -> ResidualErrors | None:
    """What the errors of ψ add, if the model has one. They are kept, since they need the rows."""
    if fit.design.residuals is None:
        return None
    if fit.serial.errors is None:
        fit.serial.errors = residual_errors(profiled_of(fit), fit.serial)
    return fit.serial.errors


def whitened(fit: Fitted, rows: Rows, values: Floats) -> Floats:
    """Columns × rows of some fitted rows, transformed so that their errors are alike."""
    if fit.design.residuals is None:
        return values * np.sqrt(rows.precisions)
    structure, result = structure_of(fit, rows), np.empty_like(values)
    ordered = np.atleast_2d(values).take(structure.order, axis=1)
    result[..., structure.order] = structure.band(fit.serial.psi).whiten(ordered)
    return result


def require_independent(fit: Fitted, what: str, instead: str) -> None:
    """Refuse a method that would ignore the residual structure."""
    if fit.design.residuals is not None:
        raise ValueError(f"{what} cannot allow for correlation= or variance_by=. {instead}")
