"""How often each term's test rejects, in responses that are drawn from a model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.optimiser.minimise import Descent
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.replicates import Batch, Simulator, streams
from mlmshrink.fitting.solve import solve
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.other_study import resized
from mlmshrink.inference import anova, wald
from mlmshrink.inference.assumptions import on_rows
from mlmshrink.inference.denominator import Denominator, degrees_of_freedom
from mlmshrink.inference.satterthwaite import batch_slopes, combined_df
from mlmshrink.limits import require_count, require_memory
from mlmshrink.notices import examples, quietly
from mlmshrink.progress import in_parallel

# So many responses in a row that cannot be fitted are the design's fault.
_TRIES = 20

DenominatorOf = Callable[[Fitted], Denominator]


def power_table(
    study: Fitted, truth: Truth, groups: Any, count: int, alpha: float, seed: Any, n_jobs: int,
    denominator: DenominatorOf, *, satterthwaite: bool,
) -> pd.DataFrame:  # fmt: skip
    """A row for each term, within each combination of the numbers of levels in ``groups``.

    ``satterthwaite`` says that those are the tests, which can then be made for a whole batch.
    """
    require_count("The number of replicates", count)
    sizes, tables = _sizes(study, groups), []
    combinations = list(product(*sizes.values()))
    for numbers, generator in zip(combinations, streams(seed, len(combinations)), strict=True):
        design, rows = study.design, study.rows
        for factor, number in zip(sizes, numbers, strict=True):
            total = len(rows) * number // (rows.codes[factor].max() + 1)
            require_memory(500 * total, f"A study of {total:,} rows", "Ask for fewer groups.")
            design, rows = resized(design, rows, factor, number)
        fit = _first_fit(on_rows(study, design, rows), truth, generator)
        simulator, hypotheses = fit.simulator(truth), anova.term_hypotheses(fit, 3)
        if not hypotheses:
            raise ValueError("The model has no fixed term to test.")
        batches = simulator.batches(count, generator)
        task = partial(_tests, simulator, list(hypotheses.values()), denominator, satterthwaite)
        parts = in_parallel("Power", task, batches, [batch.size for batch in batches], n_jobs)
        tables.append(_shares(np.vstack(parts), list(hypotheses), alpha))
    return pd.concat(tables, keys=combinations, names=[*sizes, "term"]) if sizes else tables[0]


def _sizes(study: Fitted, groups: Any) -> dict[str, list[int]]:
    if groups is not None and not isinstance(groups, Mapping):
        name = next((group.name for group in study.design.groups), "factor")
        raise ValueError(f"groups= must name the factor, as in {{{name!r}: [20, 40, 80]}}.")
    sizes = {name: np.ravel(numbers).tolist() for name, numbers in (groups or {}).items()}
    for name, numbers in sizes.items():
        study.design.group_number(name)
        for number in numbers or [None]:
            require_count(f"The number of levels of {name!r}", number)
    return sizes


@single_threaded_blas()
def _first_fit(study: Fitted, truth: Truth, generator: np.random.Generator) -> Fitted:
    """A fit to one response, which gives the replicates their pattern and their quadrature."""
    simulator = study.simulator(truth)
    for _ in range(_TRIES):
        response = simulator.responses(simulator.draw(Batch(1, generator)))[:, 0]
        try:
            with quietly():
                fit = solve(study.with_response(response))
        except ValueError as error:
            reason = str(error)
            continue
        if fit.names == study.names:
            return fit
        reason = (
            f"Its rows cannot estimate {examples(n for n in study.names if n not in fit.names)}."
        )
    levels = ", ".join(f"{len(g.levels):,} levels of {g.name!r}" for g in study.design.groups)
    raise ValueError(f"The study with {levels or 'these rows'} cannot be fitted. {reason}")


@single_threaded_blas()
def _tests(
    simulator: Simulator, hypotheses: list[Floats], denominator: DenominatorOf,
    satterthwaite: bool, batch: Batch,
) -> Floats:  # fmt: skip
    """For each replicate its p-values, which are NaN if it failed, and whether it is singular."""
    found = simulator.refit(simulator.draw(batch))
    table = np.full((batch.size, len(hypotheses) + 1), np.nan)
    if satterthwaite and found.linear is not None:
        (criterion, descent), good = found.linear, np.flatnonzero(found.converged)
        if len(good):
            ends = criterion.members(good), descent.members(good)
            table[good] = _all_at_once(simulator.fit, *ends, found.beta[good], hypotheses)
        return table
    for member in np.flatnonzero(found.converged).tolist():
        with suppress(ValueError), quietly():
            tests = denominator(fit := found.whole(member))
            singular = fit.solution.singular or bool(fit.residual_cov.at_bounds)
            table[member] = [*(anova.f_test(fit, rows, tests)[3] for rows in hypotheses), singular]
    return table


def _all_at_once(
    fit: Fitted, criterion: Criterion, ends: Descent, beta: Floats, hypotheses: list[Floats]
) -> Floats:
    """The same for linear models that share a criterion, with Satterthwaite's df."""
    table = np.full((len(beta), len(hypotheses) + 1), np.nan)
    table[:, -1] = ends.zero.any(axis=1)
    each = [rows[wald.independent_rows(rows @ fit.solution.cov_root.T)] for rows in hypotheses]
    for chosen, cov_roots, slopes in batch_slopes(criterion, ends.lambdas, ends.zero):
        for column, rows in enumerate(each):
            if count := len(rows):
                spread = rows @ fit.solution.fixed_map @ transposed(cov_roots)
                axes, sizes, units = np.linalg.svd(spread, full_matrices=False)
                chi2 = ((((beta[chosen] @ rows.T)[:, None] @ axes)[:, 0] / sizes) ** 2).sum(axis=1)
                df = np.minimum(combined_df(degrees_of_freedom(units, slopes)), wald.HUGE_DF)
                table[chosen, column] = special.fdtrc(count, df, chi2 / count)
    return table


def _shares(table: Floats, terms: list[str], alpha: float) -> pd.DataFrame:
    """A replicate without a test has found nothing. The interval is Clopper and Pearson's."""
    p, count = table[:, :-1], len(table)
    hits = (p < alpha).sum(axis=0)
    ends = np.array([stats.binomtest(k, count).proportion_ci() for k in hits.tolist()])
    columns = {"power": hits / count, "lower": ends[:, 0], "upper": ends[:, 1]}
    columns |= {"singular": (table[:, -1] > 0).mean(), "failed": np.isnan(p).mean(axis=0)}
    return pd.DataFrame(columns, pd.Index(terms, name="term"))
