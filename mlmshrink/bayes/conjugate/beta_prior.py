"""Estimating a beta prior from counts.

The prior is written as its log-odds, log(α/β), and its spread, 1/(α + β), which is zero when all
groups have one rate. A group of n trials then has the reliability n·spread / (1 + n·spread).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from mlmshrink.arrays import Floats
from mlmshrink.bayes.conjugate.spread import highest_peak, spread_posterior, weight_between
from mlmshrink.notices import warn

# From here on, three terms of Stirling's series are exact to rounding, whereas a difference of
# gamma functions loses more digits the larger their argument is.
_STIRLING = 100.0


@dataclass(frozen=True)
class BetaEstimate:
    """A prior's log-odds, log(α/β), and spread, 1/(α + β)."""

    log_odds: float
    spread: float


def effective_trials(n: Floats, spread: float) -> Floats:
    """How many independent trials each group is worth in estimating the prior's mean."""
    return n * (1 + spread) / (1 + n * spread)


def estimate_beta(
    k: Floats, n: Floats, method: str
) -> tuple[BetaEstimate, list[tuple[BetaEstimate, float]]]:
    """The prior of groups that all have trials, and weighted priors that stand for its posterior.

    Warns if the groups cannot show its spread.
    """
    failures, remedy = n - k, "Give alpha and beta to use what you know of the rates."
    noise = 1 / float(n.max())
    if not (k.any() and failures.any()):
        warn(
            f"{'Every' if k.any() else 'No'} trial is a success, so the groups are pooled, with "
            f"half a success and half a failure added. {remedy}"
        )
        pooled = BetaEstimate(math.log((k.sum() + 0.5) / (failures.sum() + 0.5)), 0)
        spreads, weights = spread_posterior(lambda _: 0.0, noise, 1)
        # Under a wider prior the groups are worth fewer trials, and the halves count for more.
        worths, sign = (effective_trials(n, s).sum() for s in spreads), 1 if k.any() else -1
        priors = map(BetaEstimate, (sign * math.log(2 * worth + 1) for worth in worths), spreads)
        return pooled, list(zip(priors, weights.tolist(), strict=True))

    model = _Marginal(_Counts(k), _Counts(failures), _Counts(n))
    mixed = int(np.count_nonzero(k * failures))
    spreads, weights = spread_posterior(model.restricted, noise, 1)
    plausible = [_with_jeffreys_prior(model, spread) for spread in spreads.tolist()]
    if n.max() == 1:
        warn(f"Single trials cannot show how rates differ, so the groups are pooled. {remedy}")
        estimate = BetaEstimate(model.log_odds(0), 0)
    elif not mixed:
        warn(
            "No group has both a success and a failure, so the likelihood rises without end as the "
            f"prior widens, and its spread is the posterior median instead. {remedy}"
        )
        estimate = plausible[np.searchsorted(np.cumsum(weights), 0.5)]
    elif method == "moments":
        estimate = _by_moments(k, n)
    else:
        # The slope is at most Σ(1 + log n) / spread − mixed.
        spread = highest_peak(model.height, model.slope, noise, (1 + np.log(n)).sum() / mixed)
        estimate = BetaEstimate(model.log_odds(spread), spread)
    return estimate, list(zip(plausible, weights.tolist(), strict=True))


def _with_jeffreys_prior(model: "_Marginal", spread: float) -> BetaEstimate:
    """Half a success and half a failure more, without which rare rates' intervals stop short."""
    counts = special.expit(model.log_odds(spread) * np.array([1, -1])) * model.worth(spread) + 0.5
    return BetaEstimate(math.log(counts[0] / counts[1]), spread)


def _by_moments(k: Floats, n: Floats) -> BetaEstimate:
    """The analysis of variance of the trials. The spread is its ratio of between to within."""
    rates, failure_rates = k / n, (n - k) / n
    between = n @ (rates - k.sum() / n.sum()) ** 2
    within = k @ failure_rates / (n - 1).sum()
    spread = max(float(between / within) - (len(n) - 1), 0) / weight_between(n)
    weights = effective_trials(n, spread)
    return BetaEstimate(math.log(weights @ rates / (weights @ failure_rates)), spread)


class _Counts:
    """Sums over the groups of functions of one count c, worked out once for each distinct c."""

    def __init__(self, counts: Floats) -> None:
        self.values, repeats = np.unique(counts[counts > 0], return_counts=True)
        self.repeats = repeats.astype(float)
        self.groups, self.total = float(repeats.sum()), float(counts.sum())

    def log_rising(self, x: float) -> float:
        """The sum of log Γ(x + c) − log Γ(x)."""
        c = self.values
        if x < _STIRLING:
            return float(self.repeats @ (special.gammaln(x + c) - special.gammaln(x)))
        leading = (x + c - 0.5) * np.log1p(c / x) + c * (math.log(x) - 1)
        return float(self.repeats @ (leading + _gamma_tail(x + c) - _gamma_tail(np.array(x))))

    def elasticity(self, x: float) -> float:
        """The derivative of `log_rising` in log x. It lies between ``groups`` and ``total``."""
        c = self.values
        if x < _STIRLING:
            return x * float(self.repeats @ (special.digamma(x + c) - special.digamma(x)))
        tails = _digamma_tail(x + c) - _digamma_tail(np.array(x))
        return x * float(self.repeats @ (np.log1p(c / x) + tails))


def _gamma_tail(x: Floats) -> Floats:
    """What log Γ(x) has beyond (x − ½) log x − x + ½ log 2π."""
    u = 1 / x
    return u * (1 / 12 - u**2 * (1 / 360 - u**2 / 1260))


def _digamma_tail(x: Floats) -> Floats:
    """What ψ(x) has beyond log x."""
    u = 1 / x
    return -u * (1 / 2 + u * (1 / 12 - u**2 / 120))


@dataclass(frozen=True)
class _Marginal:
    """The beta-binomial log-likelihood, with the log-odds at its best value for each spread."""

    successes: _Counts
    failures: _Counts
    trials: _Counts

    def log_odds(self, spread: float) -> float:
        """The likelihood is concave in the prior's mean, so its score has one root."""
        successes, failures = self.successes, self.failures
        if spread == 0:
            return math.log(successes.total / failures.total)

        def score(log_odds: float) -> float:
            a, b = special.expit([log_odds, -log_odds]) / spread
            # As a logarithm it is nearly a straight line.
            return math.log(successes.elasticity(a) / failures.elasticity(b)) - log_odds

        low = math.log(successes.groups / failures.total) - 1
        high = math.log(successes.total / failures.groups) + 1
        return optimize.brentq(score, low, high, xtol=1e-13)

    def _shares(self, spread: float) -> Floats:
        """The prior's mean and its complement, each to full precision."""
        return special.expit(self.log_odds(spread) * np.array([1, -1]))

    def height(self, spread: float) -> float:
        shares = self._shares(spread)
        if spread == 0:
            return float(np.log(shares) @ [self.successes.total, self.failures.total])
        a, b = shares / spread
        gained = self.successes.log_rising(a) + self.failures.log_rising(b)
        return gained - self.trials.log_rising(a + b)

    def restricted(self, spread: float) -> float:
        """The height with the log-odds integrated out, by Laplace's approximation."""
        return self.height(spread) - math.log(self.worth(spread)) / 2

    def worth(self, spread: float) -> float:
        """How many independent trials all groups are worth in estimating the prior's mean."""
        return float(self.trials.repeats @ effective_trials(self.trials.values, spread))

    def slope(self, spread: float) -> float:
        a, b = self._shares(spread) / spread
        gained = self.successes.elasticity(a) + self.failures.elasticity(b)
        return self.trials.elasticity(a + b) - gained
