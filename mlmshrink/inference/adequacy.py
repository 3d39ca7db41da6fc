"""Whether a generalized model's family suits its response."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.arrays import Floats
from mlmshrink.engine.families import Outcome
from mlmshrink.engine.generalized.effects import draw_eta
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.generalized import GeneralizedFit, GeneralizedSimulator
from mlmshrink.fitting.generalized_rows import model_of
from mlmshrink.fitting.replicates import Batch
from mlmshrink.inference.simulation import bootstrap_p
from mlmshrink.progress import in_parallel


def residuals(fit: GeneralizedFit, kind: str) -> pd.Series:
    """The "response", "pearson" or "deviance" residuals, given the random effects."""
    outcome, alpha = fit.outcome, fit.solution.alpha
    mean = outcome.link.mean(fit.linear_predictor(fit.rows, fit.problem.layout.factors))
    values = outcome.counts[0] / outcome.trials - mean
    if kind == "pearson":
        values = _pearson(outcome, mean, alpha)[0]
    elif kind == "deviance":
        values = np.sign(values) * np.sqrt(_deviances(outcome, mean, alpha))
    return pd.Series(values, fit.rows.index, copy=False)


def _pearson(outcome: Outcome, mean: Floats, alpha: Floats | float) -> Floats:
    variance = np.maximum(outcome.variance(mean, alpha), 1e-300)
    return (outcome.counts - outcome.trials * mean) * np.sqrt(
        outcome.weights / outcome.trials / variance
    )


def _deviances(outcome: Outcome, mean: Floats, alpha: float) -> Floats:
    y, expected = outcome.counts[0], outcome.trials * mean
    half = special.kl_div(y, expected)
    if outcome.bounded:
        half += special.kl_div(outcome.trials - y, outcome.trials - expected)
    elif alpha:
        half -= (y + 1 / alpha) * np.log1p((y - mean) / (mean + 1 / alpha)) - (y - mean)
    return 2 * outcome.weights * np.maximum(half, 0)


@single_threaded_blas()
def quantile_residuals(fit: GeneralizedFit, seed: Any) -> pd.Series:
    """Randomised quantiles (Dunn and Smyth 1996), given one draw of the random effects.

    If the model is right, such a draw is as good as the true effects, so the residuals are
    independent and uniform (Waagepetersen 2006). At the BLUPs they would be too narrow.
    """
    solution, generator, model = fit.solution, np.random.default_rng(seed), model_of(fit, 1)
    outcome, eta = model.outcome, draw_eta(model, solution, generator)
    distribution = outcome.distribution(outcome.link.mean(eta), solution.alpha)
    below, upto = distribution.cdf(outcome.counts.round() - [[1], [0]])
    return pd.Series(below + generator.random(len(eta)) * (upto - below), fit.rows.index)


def overdispersion(fit: GeneralizedFit, count: int, seed: Any, n_jobs: int) -> pd.Series:
    """Pearson's statistic against its values in a parametric bootstrap."""
    simulator = fit.simulator()
    if (outcome := simulator.model.outcome).bounded and outcome.trials.max() == 1:
        raise ValueError(
            "A response of 0 and 1 cannot be overdispersed. Add up the rows that share their "
            "predictors and groups, and fit cbind(successes, failures)."
        )
    batches = simulator.batches(count, seed)
    task, sizes = partial(_statistics, simulator), [batch.size for batch in batches]
    simulated = np.concatenate(in_parallel("Bootstrap", task, batches, sizes, n_jobs))
    observed = (residuals(fit, "pearson") ** 2).sum()
    p, expected = bootstrap_p(simulated, observed)[0], np.nanmean(simulated)
    return pd.Series({"chi2": observed, "expected": expected, "ratio": observed / expected, "p": p})


@single_threaded_blas()
def _statistics(simulator: GeneralizedSimulator, batch: Batch) -> Floats:
    model, ends = simulator.search(simulator.draw(batch))
    mean, alpha = model.outcome.link.mean(ends.linear.eta), model.split(ends.descent.auxiliary)[0]
    squares = (_pearson(model.outcome, mean, alpha) ** 2).sum(axis=1)
    return np.where(ends.descent.converged, squares, np.nan)
