"""Likelihood-ratio tests that cannot be misused."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.outcome import Outcome
from mlmshrink.engine.optimiser.minimise import SAME_CRITERION
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.family import refusal_of_nodes
from mlmshrink.fitting.replicates import Batch, Simulator, streams
from mlmshrink.fitting.solve import by_method, with_nodes
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference import nesting
from mlmshrink.inference.simulation import bootstrap_p
from mlmshrink.notices import warn
from mlmshrink.progress import in_parallel


@single_threaded_blas()
def compare_fits(
    fits: Sequence[Fitted], replicates: int | None, seed: Any, n_jobs: int
) -> pd.DataFrame:
    """A row for each fit, by its number of parameters, with its test against the one before."""
    for other in fits[1:]:
        _require_same_rows(fits[0], other)
    fits = sorted(_on_one_footing(fits), key=lambda fit: fit.n_parameters)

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
        _labels(fits),
        ["npar", "aic", "bic", "llf", "chi2", "df", "p", "test"],
    )
    table.attrs["method"] = table.columns.name = "REML" if fits[0].reml else "ML"
    return table


def _labels(fits: Sequence[Fitted]) -> list[str]:
    """The formulas, and whatever else the models differ in."""
    kinds = [", ".join(_options(fit)) for fit in fits]
    return [
        " ".join(fit.design.formula.split()) + f" [{kind}]" * (len(set(kinds)) > 1 and bool(kind))
        for fit, kind in zip(fits, kinds, strict=True)
    ]


def _options(fit: Fitted) -> list[str]:
    # A fit of statsmodels has only stand-ins for the names of its columns.
    formulas = [f"{role} {part.text}" for role, part in fit.design.secondary.items()]
    formulas = formulas if fit.design.groups else list(fit.design.secondary)
    return [*fit.family.labels, *fit.design.residuals.labels, *formulas]


def _on_one_footing(fits: Sequence[Fitted]) -> list[Fitted]:
    """The fits by one method, and with one number of nodes."""
    reml = all(fit.reml and _same_fixed_effects(fits[0], fit) for fit in fits)
    if not reml and any(fit.reml for fit in fits):
        warn("Refitted by maximum likelihood, since REML compares only equal fixed effects.")
    fits = [by_method(fit, reml=reml) for fit in fits]
    mixed = [fit for fit in fits if fit.design.groups and fit.family.latent]
    used, nodes = {fit.family.nagq for fit in mixed}, None
    if None not in used:
        counts = {1, *filter(None, used)}
        nodes = max(n for n in counts if not any(refusal_of_nodes(fit.design, n) for fit in mixed))
    if used - {nodes}:
        warn(f"Refitted with nagq={nodes or 'auto'!r}, so that all likelihoods are of one kind.")
    return [with_nodes(fit, nodes) if any(fit is m for m in mixed) else fit for fit in fits]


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
    ours, theirs = (fit.family.outcome(fit.design, fit.rows) for fit in (a, b))
    atoms = [outcome.response.atoms(outcome.y[0]) for outcome in (ours, theirs)]
    if not _same_response(a, b, ours, theirs):
        raise ValueError(f"{names} have different responses, so their likelihoods do not compare.")
    if count := np.not_equal(*atoms).sum():
        raise ValueError(
            f"{names} do not compare: in {count:,} rows one has a density, and one has "
            f"probabilities ({a.family.name} and {b.family.name}). Compare counts with counts, and "
            "a continuous response only between families that both give its zeros a probability."
        )


def _same_response(a: Fitted, b: Fitted, ours: Outcome, theirs: Outcome) -> bool:
    """The values and their multipliers, however the formulas gave them, and any trials."""
    left, right = ours.data[0], theirs.data[0]
    if not a.family.form == b.family.form == "successes":
        left, right = left[::2], right[::2]
    # Categories are the same whatever their scores, unless another family takes those as numbers.
    ways = [(left, right)]
    ways += [(np.r_[[a.scored(a.rows)], left[1:]], right)] * bool(a.family.categories)
    ways += [(left, np.r_[[b.scored(b.rows)], right[1:]])] * bool(b.family.categories)
    rounding = 1e-12 * ("successes" in (a.family.form, b.family.form))
    return any(np.allclose(*pair, rtol=rounding, atol=0) for pair in ways)


def _by_name(fit: Fitted) -> dict[str, Floats]:
    """The numeric expressions that do not depend on what a transform learnt."""
    variables, codes = fit.design.variables, [*fit.design.predictors, fit.design.response]
    plain = [c for c in codes if variables[c].expression.column and variables[c].levels is None]
    return {variables[code].expression.name: fit.rows.values[code] for code in plain}


def _same_fixed_effects(a: Fitted, b: Fitted) -> bool:
    """Whether X spans the same space in the same units, on which the REML criterion depends."""

    def volume(fit: Fitted) -> float:
        return np.linalg.slogdet(fit.problem.fixed_squares)[1] - 2 * fit.problem.log_rescaling

    if len(a.names) != len(b.names) or abs(volume(a) - volume(b)) > SAME_CRITERION:
        return False
    return a is b or nesting.spans_mean(a, nesting.random_mean(b))


def _on_boundary(small: Fitted, large: Fitted) -> int | None:
    """The parameters that the smaller model puts at zero, or None if it is not nested."""
    if not nesting.spans_mean(large, nesting.random_mean(small)):
        return None
    return nesting.zeros(small, large)


def _test(
    small: Fitted, large: Fitted, replicates: int | None, seed: Any, n_jobs: int
) -> tuple[float, float, float, str]:
    df = large.n_parameters - small.n_parameters
    zeros = _on_boundary(small, large)
    if zeros is None:
        return np.nan, np.nan, np.nan, "not nested"
    if df == 0:
        return 0.0, 0, np.nan, "same model"
    chi2 = small.solution.value - large.solution.value
    chi2 = chi2 if chi2 > SAME_CRITERION else 0.0
    if replicates is not None:
        return chi2, df, *_simulated_test(small, large, chi2, replicates, seed, n_jobs)
    p = special.chdtrc(df, chi2)
    if zeros == 1:
        # Half of the time the added variance is estimated at zero (Stram and Lee 1994).
        without = special.chdtrc(df - 1, chi2) if df > 1 else chi2 == 0
        return chi2, df, (p + without) / 2, "mixture"
    if (
        "zero" not in small.secondary
        and "zero" in large.secondary
        and len(large.basis("zero").kept) > 1
    ):
        # Without extra zeros their slopes are not identified, and no law bounds the statistic.
        return chi2, df, p, "approximate"
    return chi2, df, p, "conservative" if zeros else "chi2"


def _simulated_test(
    small: Fitted, large: Fitted, observed: float, count: int, seed: Any, n_jobs: int
) -> tuple[float, str]:
    null, alternative = small.simulator(), large.simulator()
    batches = alternative.batches(count, seed)
    task = partial(_ratios, null, alternative)
    ratios = in_parallel("Bootstrap", task, batches, [batch.size for batch in batches], n_jobs)
    p, used = bootstrap_p(np.concatenate(ratios), observed - SAME_CRITERION)
    return p, f"bootstrap({used})"


@single_threaded_blas()
def _ratios(null: Simulator, alternative: Simulator, batch: Batch) -> Floats:
    draws = same = null.draw(batch)
    if null.fit.family.latent != alternative.fit.family.latent:
        # A linear model's draws are deviations from its own fixed part.
        same = null.responses(draws) - alternative.responses(0 * draws)
    small, large = null.refit(draws), alternative.refit(same)
    ratios = np.maximum(small.values - large.values, 0)
    return np.where(small.converged & large.converged, ratios, np.nan)
