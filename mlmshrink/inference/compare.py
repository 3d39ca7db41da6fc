"""Likelihood-ratio tests that cannot be misused."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.search import SAME_CRITERION
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.least_squares import LeastSquares
from mlmshrink.fitting.solve import by_method
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference import nesting
from mlmshrink.inference.bootstrap import report_failures
from mlmshrink.inference.simulation import Batch, Simulator, streams
from mlmshrink.notices import warn
from mlmshrink.progress import in_parallel


@single_threaded_blas()
def compare_fits(
    fits: Sequence[Fitted], replicates: int | None, seed: Any, n_jobs: int
) -> pd.DataFrame:
    """A row for each fit, by its number of parameters, with its test against the one before."""
    for other in fits[1:]:
        _require_same_rows(fits[0], other)
    reml = all(fit.reml and _same_fixed_effects(fits[0], fit) for fit in fits)
    if not reml and any(fit.reml for fit in fits):
        warn("Refitted by maximum likelihood, since REML compares only equal fixed effects.")
    fits = sorted((_by_method(fit, reml) for fit in fits), key=lambda fit: fit.n_parameters)

    generators = streams(seed, len(fits) - 1)
    tests = [
        _test(small, large, replicates, generator, n_jobs)
        for (small, large), generator in zip(pairwise(fits), generators, strict=True)
    ]
    table = pd.DataFrame(
        [
            (fit.n_parameters, fit.aic, fit.bic, -fit.solution.value / 2, *test)
            for fit, test in zip(fits, [(np.nan, np.nan, np.nan, ""), *tests], strict=True)
        ],
        [" ".join(fit.design.formula.split()) for fit in fits],
        ["npar", "aic", "bic", "llf", "chi2", "df", "p", "test"],
    )
    table.attrs["method"] = table.columns.name = "REML" if reml else "ML"
    return table


def _by_method(fit: Fitted, reml: bool) -> Fitted:
    if isinstance(fit, LeastSquares):
        return LeastSquares.solved(fit.with_options(reml=reml))
    return by_method(fit, reml=reml)


def _require_same_rows(a: Fitted, b: Fitted) -> None:
    names = f"{a.design.formula!r} and {b.design.formula!r}"
    left, right = _by_name(a), _by_name(b)
    gone = a.dropped.positions, b.dropped.positions
    remedy = "Drop the rows that either model lacks a value for, and fit both to that one table."
    if len(a.rows) != len(b.rows) or (len(gone[0]) == len(gone[1]) and not np.array_equal(*gone)):
        raise ValueError(
            f"{names} were fitted to different rows ({len(a.rows):,} and {len(b.rows):,}). {remedy}"
        )
    if changed := [n for n in left if n in right and not np.array_equal(left[n], right[n])]:
        raise ValueError(
            f"{names} were fitted to different rows, to rows in another order, or to other values "
            f"of {changed[0]!r}. {remedy}"
        )
    if not np.array_equal(a.rows.values[a.design.response], b.rows.values[b.design.response]):
        raise ValueError(f"{names} have different responses, so their likelihoods do not compare.")


def _by_name(fit: Fitted) -> dict[str, Floats]:
    """The numeric expressions that do not depend on what a transform learnt."""
    variables = fit.design.variables
    plain = [
        c for c in fit.rows.values if variables[c].expression.column and variables[c].levels is None
    ]
    return {variables[code].expression.name: fit.rows.values[code] for code in plain}


def _same_fixed_effects(a: Fitted, b: Fitted) -> bool:
    """Whether X spans the same space in the same units, on which the REML criterion depends."""

    def volume(fit: Fitted) -> float:
        return np.linalg.slogdet(fit.problem.fixed_squares)[1] - 2 * fit.problem.log_rescaling

    if len(a.names) != len(b.names) or abs(volume(a) - volume(b)) > SAME_CRITERION:
        return False
    return a is b or nesting.spans_mean(a, nesting.random_mean(b))


def _zero_variances(small: Fitted, large: Fitted) -> int | None:
    ratio = small.rows.precisions / large.rows.precisions
    same_errors = np.allclose(ratio, ratio[0], rtol=1e-10, atol=0) and (
        large.known_scale is None
        or np.isclose((small.known_scale or 0) / ratio[0], large.known_scale, atol=0)
    )
    if not same_errors or not nesting.spans_mean(large, nesting.random_mean(small)):
        return None
    if isinstance(small, LeastSquares):
        return 0 if isinstance(large, LeastSquares) else large.problem.layout.n_columns
    return None if isinstance(large, LeastSquares) else nesting.zero_variances(small, large)


def _test(
    small: Fitted, large: Fitted, replicates: int | None, seed: Any, n_jobs: int
) -> tuple[float, float, float, str]:
    df = large.n_parameters - small.n_parameters
    zeros = _zero_variances(small, large)
    if zeros is None:
        return np.nan, np.nan, np.nan, "not nested"
    if df == 0:
        return 0.0, 0, np.nan, "same model"
    chi2 = small.solution.value - large.solution.value
    chi2 = chi2 if chi2 > SAME_CRITERION else 0.0
    if replicates is not None:
        return chi2, df, *_bootstrap_p(small, large, chi2, replicates, seed, n_jobs)
    p = special.chdtrc(df, chi2)
    if zeros == 1:
        # Half of the time the added variance is estimated at zero (Stram and Lee 1994).
        without = special.chdtrc(df - 1, chi2) if df > 1 else chi2 == 0
        return chi2, df, (p + without) / 2, "mixture"
    return chi2, df, p, "conservative" if zeros else "chi2"


def _bootstrap_p(
    small: Fitted, large: Fitted, observed: float, count: int, seed: Any, n_jobs: int
) -> tuple[float, str]:
    null, alternative = Simulator(small), Simulator(large)
    batches = null.batches(count, seed, fitted=large)
    task = partial(_ratios, null, alternative)
    ratios = np.concatenate(
        in_parallel("Bootstrap", task, batches, [b.size for b in batches], n_jobs)
    )
    ratios = ratios[~np.isnan(ratios)]
    report_failures(["no convergence"] * (count - len(ratios)), count)
    beyond = np.count_nonzero(ratios >= observed - SAME_CRITERION)
    return (1 + beyond) / (1 + len(ratios)), f"bootstrap({len(ratios)})"


@single_threaded_blas()
def _ratios(null: Simulator, alternative: Simulator, batch: Batch) -> Floats:
    deviations = null.deviations(batch)
    return np.maximum(_minima(null, deviations) - _minima(alternative, deviations), 0)


def _minima(simulator: Simulator, deviations: Floats) -> Floats:
    if isinstance(simulator.fit, LeastSquares):
        return simulator.criterion(deviations).at(np.zeros((deviations.shape[1], 1, 1))).value
    found = simulator.refit(deviations)
    return np.where(found.converged, found.final.value, np.nan)
