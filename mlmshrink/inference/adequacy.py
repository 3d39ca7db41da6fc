"""Whether a generalized model's family suits its response."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.quantities import mean_response
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.outcome import Outcome
from mlmshrink.engine.generalized.effects import draw_effects
from mlmshrink.engine.generalized.modes import find_modes
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.generalized_replicates import GeneralizedSimulator
from mlmshrink.fitting.generalized_rows import model_of
from mlmshrink.fitting.replicates import Batch
from mlmshrink.inference.simulation import bootstrap_p
from mlmshrink.progress import in_parallel

_SATURATING_STEPS = 50

# From a batch's responses and its rows' parameters, some values for each member.
Statistic = Callable[[Outcome, At], Floats]


def residuals(fit: GeneralizedFit, kind: str) -> pd.Series:
    """The "response", "pearson" or "deviance" residuals, given the random effects."""
    outcome, predictors = fit.outcome, fit.predictors(fit.rows, fit.problem.layout.factors)
    at = fit.at(predictors, outcome.trials)
    values: Floats = outcome.y / outcome.trials - outcome.response.mean(at)
    if kind == "response":
        values = fit.scored(fit.rows) - mean_response(fit).values(predictors)
    elif kind == "pearson":
        values = _pearson(outcome, at)
    elif kind == "deviance":
        values = np.sign(values) * np.sqrt(_deviances(fit))
    return pd.Series(values[0], fit.rows.index, copy=False)


def _pearson(outcome: Outcome, at: At) -> Floats:
    variance = np.maximum(outcome.response.variance(at), 1e-300)
    errors = outcome.y - outcome.trials * outcome.response.mean(at)
    return errors * np.sqrt(outcome.weights / variance)


@single_threaded_blas()
@np.errstate(all="ignore")
def _deviances(fit: GeneralizedFit) -> Floats:
    """Twice what each row's log-likelihood would gain at its own best predictor of the mean."""
    model = model_of(fit)
    outcome, eta = model.outcome, fit.linearised(model).eta
    fixed, reach = model.fixed_part(fit.solution.auxiliary[None]), np.full(len(fit.rows), 2.0)
    fitted = best = (terms := outcome.terms(eta, fixed)).loglik
    for _ in range(_SATURATING_STEPS):
        step = np.nan_to_num(terms.score[:, 0] / np.abs(terms.weight[:, 0, 0])) / outcome.unit
        eta[:, 0] += np.clip(step, -reach, reach) * outcome.unit
        before, terms = terms, outcome.terms(eta, fixed)
        # A row's steps grow until it passes its peak.
        reach *= np.where(before.score[0, 0] * terms.score[0, 0] < 0, 0.5, 1.2)
        best = np.fmax(best, terms.loglik)
    return 2 * (best - fitted)


@single_threaded_blas()
def quantile_residuals(fit: GeneralizedFit, seed: Any) -> pd.Series:
    """Randomised quantiles (Dunn and Smyth 1996), given one draw of the random effects.

    If the model is right, such a draw is as good as the true effects, so the residuals are
    independent and uniform (Waagepetersen 2006). At the BLUPs they would be too narrow.
    """
    generator, model = np.random.default_rng(seed), model_of(fit)
    auxiliary, _, eta = draw_effects(model, fit.solution, generator)
    y, at = model.outcome.y, model.at(auxiliary, eta)
    y = y.round() if fit.family.kind.form == "successes" else y
    below, upto = (model.outcome.response.cdf(v, at)[0] for v in (np.nextafter(y, -np.inf), y))
    return pd.Series(below + generator.random(len(upto)) * (upto - below), fit.rows.index)


def overdispersion(fit: GeneralizedFit, count: int, seed: Any, n_jobs: int) -> pd.Series:
    """Pearson's statistic against its values in a parametric bootstrap."""
    simulator = fit.simulator()
    if fit.family.kind.form == "successes" and simulator.model.outcome.trials.max() == 1:
        raise ValueError(
            "A response of 0 and 1 cannot be overdispersed. Add up the rows that share their "
            "predictors and groups, and fit cbind(successes, failures)."
        )
    simulated = simulated_statistics(simulator, _pearson_squares, count, seed, n_jobs)[:, 0]
    observed = (residuals(fit, "pearson") ** 2).sum()
    p, expected = bootstrap_p(simulated, observed)[0], np.nanmean(simulated)
    return pd.Series({"chi2": observed, "expected": expected, "ratio": observed / expected, "p": p})


def _pearson_squares(outcome: Outcome, at: At) -> Floats:
    return (_pearson(outcome, at) ** 2).sum(axis=1, keepdims=True)


def simulated_statistics(
    simulator: GeneralizedSimulator, statistic: Statistic, count: int, seed: Any, n_jobs: int
) -> Floats:
    """Replicates × values, each given its own fit and BLUPs, or NaN if that did not converge."""
    batches = simulator.batches(count, seed)
    task, sizes = partial(_statistics, simulator, statistic), [batch.size for batch in batches]
    return np.concatenate(in_parallel("Bootstrap", task, batches, sizes, n_jobs))


@single_threaded_blas()
def _statistics(simulator: GeneralizedSimulator, statistic: Statistic, batch: Batch) -> Floats:
    model, ends = simulator.search(simulator.draw(batch))
    descent = ends.descent
    near = np.zeros((len(descent.value), model.layout.n_effects))
    with np.errstate(all="ignore"):
        modes = find_modes(model, descent.lambdas, model.fixed_part(descent.auxiliary), near, 1e-8)
        values = statistic(model.outcome, model.at(descent.auxiliary, modes.trial.eta))
    return np.where(ends.descent.converged[:, None], values, np.nan)
