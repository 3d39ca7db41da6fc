"""How often each term's test rejects, in responses that are drawn from a model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.replicates import Batch, Simulator, streams
from mlmshrink.fitting.solve import solve
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.other_study import level_codes, resized
from mlmshrink.inference import anova, wald
from mlmshrink.inference.assumptions import on_rows
from mlmshrink.inference.denominator import Denominator, degrees_of_freedom
from mlmshrink.inference.satterthwaite import batch_slopes, combined_df
from mlmshrink.limits import require_count, require_memory
from mlmshrink.notices import examples, quietly
from mlmshrink.progress import in_parallel

# So many responses in a row that cannot be fitted are the design's fault.
_TRIES = 20
# No replicate is taken to have under a third of the least df of the first so many, or of these df.
_SCOUTS, _DF_MARGIN, _MANY_DF = 30, 3, 60

DenominatorOf = Callable[[Fitted], Denominator]


class Outcomes(NamedTuple):
    """Replicates × hypotheses of p-values and df, with NaN for a failure, and the singular fits."""

    p: Floats
    df: Floats
    singular: Flags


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
            total = len(rows) * number // (level_codes(design, rows, factor).max() + 1)
            require_memory(500 * total, f"A study of {total:,} rows", "Ask for fewer groups.")
            design, rows = resized(design, rows, factor, number)
        fit = _first_fit(on_rows(study, design, rows), truth, generator)
        simulator, hypotheses = fit.simulator(truth), anova.term_hypotheses(fit, 3)
        if not hypotheses:
            raise ValueError("The model has no fixed term to test.")
        tests = _Tests(simulator, list(hypotheses.values()), denominator, satterthwaite, alpha)
        tables.append(_shares(_outcomes(tests, count, generator, n_jobs), list(hypotheses), alpha))
    return pd.concat(tables, keys=combinations, names=[*sizes, "term"]) if sizes else tables[0]


def _sizes(study: Fitted, groups: Any) -> dict[str, list[int]]:
    if groups is not None and not isinstance(groups, Mapping):
        name = next((group.name for group in study.design.groups), "factor")
        raise ValueError(f"groups= must name the factor, as in {{{name!r}: [20, 40, 80]}}.")
    sizes = {name: np.ravel(numbers).tolist() for name, numbers in (groups or {}).items()}
    for name, numbers in sizes.items():
        level_codes(study.design, study.rows, name)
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
        if fit.coefficient_names == study.coefficient_names:
            return fit
        lost = [name for name in study.coefficient_names if name not in fit.coefficient_names]
        reason = f"Its rows cannot estimate {examples(lost)}."
    levels = ", ".join(f"{len(g.levels):,} levels of {g.name!r}" for g in study.design.groups)
    raise ValueError(f"The study with {levels or 'these rows'} cannot be fitted. {reason}")


@dataclass(frozen=True)
class _Tests:
    """The tests of some hypotheses in a simulator's replicates.

    Attributes
    ----------
    satterthwaite
        Whether that is the ``denominator``, which can then be had for a whole batch at once.
    least_df
        For each hypothesis, far fewer df than any replicate has. Finding the df costs more than
        the fit, and is spared where the test comes out the same with these as with infinite ones.
    """

    simulator: Simulator
    hypotheses: list[Floats]
    denominator: DenominatorOf
    satterthwaite: bool
    alpha: float
    least_df: Floats | None = None

    @single_threaded_blas()
    def __call__(self, batch: Batch) -> Outcomes:
        found = self.simulator.refit(self.simulator.draw(batch))
        p, df = np.full((2, batch.size, len(self.hypotheses)), np.nan)
        singular, good = np.zeros(batch.size, bool), np.flatnonzero(found.converged)
        if self.satterthwaite and found.linear is not None:
            criterion, ends, roots = found.linear
            singular[good] = ends.zero[good].any(axis=1)
            chi2, units, counts = self._statistics(found.beta[good], roots[good])
            df[good], doubtful = wald.HUGE_DF, self._doubtful(chi2, counts)
            members = good[doubtful]
            some = criterion.members(members), ends.lambdas[members], ends.zero[members]
            for chosen, _, slopes in batch_slopes(*some):
                each = (degrees_of_freedom(rows[doubtful][chosen], slopes) for rows in units)
                df[members[chosen]] = np.transpose(list(map(combined_df, each)))
            p[good] = wald.f_tail(chi2, counts, df[good])
            return Outcomes(p, df, singular)
        for member in good.tolist():
            with suppress(ValueError), quietly():
                tests = self.denominator(fit := found.whole(member))
                rows = [anova.f_test(fit, rows, tests)[2:] for rows in self.hypotheses]
                df[member], p[member] = np.transpose(rows)
                singular[member] = fit.solution.singular or bool(fit.residual_cov.at_bounds)
        return Outcomes(p, df, singular)

    def _statistics(self, beta: Floats, roots: Floats) -> tuple[Floats, list[Floats], Floats]:
        """Wald's statistics as replicates × hypotheses, their principal axes, and their ranks."""
        solution, chi2, units = self.simulator.fit.solution, [], []
        for rows in self.hypotheses:
            rows = rows[wald.independent_rows(rows @ solution.cov_root.T)]
            spread = rows @ solution.fixed_map @ transposed(roots)
            axes, sizes, own_units = np.linalg.svd(spread, full_matrices=False)
            chi2.append(((((beta @ rows.T)[:, None] @ axes)[:, 0] / sizes) ** 2).sum(axis=1))
            units.append(own_units)
        return np.transpose(chi2), units, np.array([rows.shape[1] or np.nan for rows in units])

    def _doubtful(self, chi2: Floats, counts: Floats) -> Flags:
        """The replicates in which a test may depend on its df."""
        if self.least_df is None:
            return np.ones(len(chi2), bool)
        ends = (wald.f_tail(chi2, counts, df) for df in (self.least_df, np.inf))
        return np.not_equal(*(p < self.alpha for p in ends)).any(axis=1)


def _outcomes(tests: _Tests, count: int, seed: Any, n_jobs: int) -> Outcomes:
    """The first replicates show how few the df can be."""
    batches, parts = tests.simulator.batches(count, seed), list[Outcomes]()
    while batches and tests.satterthwaite and sum(len(part.p) for part in parts) < _SCOUTS:
        parts.append(tests(batches.pop(0)))
    if parts:
        least = np.fmin.reduce(np.vstack([part.df for part in parts]), initial=wald.HUGE_DF)
        tests = replace(tests, least_df=np.minimum(least, _MANY_DF) / _DF_MARGIN)
    parts += in_parallel("Power", tests, batches, [batch.size for batch in batches], n_jobs)
    return Outcomes._make(map(np.concatenate, zip(*parts, strict=True)))


def _shares(outcomes: Outcomes, terms: list[str], alpha: float) -> pd.DataFrame:
    """A replicate without a test has found nothing. The interval is Clopper and Pearson's."""
    p, count = outcomes.p, len(outcomes.p)
    hits = (p < alpha).sum(axis=0)
    ends = np.array([stats.binomtest(k, count).proportion_ci() for k in hits.tolist()])
    columns = {"power": hits / count, "lower": ends[:, 0], "upper": ends[:, 1]}
    columns |= {"singular": outcomes.singular.mean(), "failed": np.isnan(p).mean(axis=0)}
    return pd.DataFrame(columns, pd.Index(terms, name="term"))
