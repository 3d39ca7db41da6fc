"""Quick checks of a family's variance and of its zeros, which the summary makes.

If the model is right, one draw of the random effects from their posterior is as good as the true
effects. Given it the rows are independent, so a sum over the rows can be compared with a few
simulated responses, and nothing is fitted again.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.generalized.effects import draw_effects
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.generalized_rows import model_of

# Each of four tails has this share, which keeps false alarms well under 1% in all.
_TAIL = 0.001
# A draw from the normal approximation is nearly free. Only one this far out gets an exact draw.
_SUSPICIOUS = 0.02
# In many rows any flaw is significant. These shares of a variance and of the zeros begin to matter.
_LEAST_VARIANCE, _LEAST_ZEROS = 0.1, 0.03
_SIMULATED_ROWS, _MOST_RESPONSES = 5000, 200
_STEP = 1e-4

_WITH_DISPERSION = {
    "poisson": "negative_binomial",
    "truncated_poisson": "truncated_negative_binomial",
    "binomial": "beta_binomial",
}
_WITHOUT_ZEROS = {
    "poisson": "truncated_poisson",
    "negative_binomial": "truncated_negative_binomial",
    "negative_binomial1": "truncated_negative_binomial",
    "tweedie": "gamma",
}


class _Excess(NamedTuple):
    """A sum less its expectation, as a share of that, and the probability of its nearer tail."""

    share: float
    tail: float
    expected: float


@single_threaded_blas()
@np.errstate(all="ignore")
def family_faults(fit: GeneralizedFit) -> list[str]:
    """What is wrong with the response's variance or zeros, each with its remedy."""
    if fit.kept_rows is None or not fit.solution.optimum.converged:
        return []
    outcome = fit.outcome
    binary = fit.family.kind.form == "successes" and outcome.trials.max() == 1
    applies = fit.family.name in _WITH_DISPERSION or fit.family.kind.has_zeros
    # Weights define no distribution, and a response of 0 and 1 can have no other.
    if binary or not applies or (outcome.weights != 1).any():
        return []
    model = model_of(fit)
    if not any(found.tail < _SUSPICIOUS for found in _excesses(fit, model, exact=False)):
        return []
    variance, zeros = _excesses(fit, model, exact=True)
    faults = []
    if variance.tail < _TAIL and abs(variance.share) > _LEAST_VARIANCE:
        faults.append(_of_variance(fit, variance.share))
    if zeros.tail < _TAIL and abs(zeros.share) > _LEAST_ZEROS:
        faults.append(_of_zeros(fit, int((outcome.y == 0).sum()), zeros))
    return faults


def _excesses(fit: GeneralizedFit, model: Model, *, exact: bool) -> list[_Excess]:
    """Those of the squared errors and of the zeros. The seed is fixed, so a summary repeats."""
    generator, outcome = np.random.default_rng(0), model.outcome
    auxiliary, _, eta = draw_effects(model, fit.solution, generator, exact=exact)
    count, response = min(-(-_SIMULATED_ROWS // model.n_rows), _MOST_RESPONSES), outcome.response
    drawn = response.draw(model.at(auxiliary.repeat(count, axis=0), eta), generator)
    y, at = np.r_[outcome.y, drawn], model.at(auxiliary, eta)
    both, fixed = outcome.with_values(y), model.fixed_part(auxiliary).repeat(count + 1, axis=0)
    scores = both.scores(eta.repeat(count + 1, axis=0), fixed)[1] + both.constant(fixed).score

    found = [_Excess(0.0, 1.0, 0.0)] * 2
    if fit.family.name in _WITH_DISPERSION:
        moved = model.at(auxiliary, eta + _STEP * np.eye(model.n_random)[0][:, None])
        found[0] = _excess(*_squared_errors(model, y, at, moved), scores)
    if response.distribution.has_zeros:
        chances = response.cdf(np.zeros_like(at.mu), at)
        # The score of extra zeros is nearly their count, and would leave nothing to test.
        others = [role != "zero" for role in response.roles]
        found[1] = _excess((y == 0) - chances, chances.sum(), scores[:, others])
    return found


def _squared_errors(model: Model, y: Floats, at: At, moved: At) -> tuple[Floats, float]:
    """Each row's excess of (y - μ)² over its variance, and what all rows expect of the square.

    The part that only follows y - μ is left out, as in Dean's (1992) score tests. Rows of small
    variance get less than Pearson's weight, under which one count can dwarf the rest.
    """
    response, trials = model.outcome.response, model.outcome.trials
    mean, variance = trials * response.mean(at), response.variance(at)
    slope = (response.variance(moved) - variance) / (trials * response.mean(moved) - mean)
    excess = (y - mean) ** 2 - variance - np.where(np.isfinite(slope), slope, 0) * (y - mean)
    return excess / (variance + 1), float((variance / (variance + 1)).sum())


def _excess(terms: Floats, expected: float, scores: Floats) -> _Excess:
    """``terms`` are responses × rows with a mean of zero, and the observed response is first.

    Estimating the parameters hides what goes with their scores, so that is regressed out. The sum
    is skewed where few rows count, and is referred to the gamma distribution with its moments.
    """
    columns = scores[1:].swapaxes(1, 2).reshape(-1, scores.shape[1])
    if not np.isfinite(columns).all():
        return _Excess(0.0, 1.0, expected)
    left = terms - np.linalg.lstsq(columns, terms[1:].ravel())[0] @ scores
    total, (variance, third) = left[0].sum(), ((left[1:] ** k).sum(1).mean() for k in (2, 3))
    # The sum moves in steps of a row's term, and an event that was never simulated may yet occur.
    variance += 0.25
    z, skewness = max(abs(total) - 0.5, 0) / variance**0.5, np.sign(total) * third / variance**1.5
    return _Excess(total / expected, stats.pearson3.sf(z, max(skewness, 0)), expected)


def _of_variance(fit: GeneralizedFit, share: float) -> str:
    name, family = fit.design.response_name, fit.family.name
    if share > 0:
        return (
            f"Overdispersion: {name!r} varies more than the {family} family allows, so standard "
            f"errors and p-values are too small. Use family={_WITH_DISPERSION[family]!r}."
        )
    remedy = "family='ordinal'" if family == "binomial" else "family='binomial' or 'ordinal'"
    return (
        f"Underdispersion: {name!r} varies less than the {family} family implies, so standard "
        f"errors are too large. If it is a score, or a count with a ceiling, use {remedy}."
    )


def _of_zeros(fit: GeneralizedFit, observed: int, excess: _Excess) -> str:
    inflated, other = "zero" in fit.family.formulas, _WITHOUT_ZEROS.get(fit.family.name)
    if excess.share > 0 and not inflated:
        remedy = "Add zero='~ 1'."
    elif other is None:
        remedy = "Model whether a row is zero, and the other rows, in separate fits."
    elif observed:
        remedy = f"Use a hurdle: family={other!r} with zero='~ 1'."
    else:
        remedy = f"Use family={other!r}."
    return (
        f"Too {'many' if excess.share > 0 else 'few'} zeros: {fit.design.response_name!r} has "
        f"{observed:,}, and the fit expects about {excess.expected:,.0f}. {remedy}"
    )
