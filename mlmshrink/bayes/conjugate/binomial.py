"""The beta-binomial model: successes out of trials."""

from typing import Any, Literal

import numpy as np
from scipy import special

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.conjugate.beta_prior import BetaEstimate, effective_trials, estimate_beta
from mlmshrink.bayes.conjugate.distributions import Beta, BetaMixture
from mlmshrink.bayes.conjugate.groups import Groups, require_method, require_several
from mlmshrink.bayes.conjugate.results import ConjugateResults, Update
from mlmshrink.bayes.conjugate.spread import STAND_IN_RELIABILITY
from mlmshrink.keywords import explained

# Floats hold every whole number up to about nine times this.
_MOST_TRIALS = 1e15
# A beta distribution's variance has a limit, at which all its mass is at 0 and 1.
_LEAST_CONCENTRATION = 1e-3
# Beyond this many different counts the prior is so well known that one beta does for a mixture.
_MOST_KINDS = 2000


@explained
def beta_binomial(
    k: Any,
    n: Any,
    *,
    alpha: Any = None,
    beta: Any = None,
    method: Literal["ml", "moments"] = "ml",
) -> ConjugateResults:
    """The posterior of each group's true rate, under a beta prior.

    Every argument but ``method`` is one number, or has one for each group. Series are matched by
    label. A group with ``n=0``, or with a missing ``k`` or ``n``, has no data.

    Parameters
    ----------
    k, n : int or array_like
        The numbers of successes and of trials.
    alpha, beta : float or array_like, optional
        The prior, as earlier successes and failures. Without them it is estimated from the groups.
        The uncertainty of that estimate then widens the posterior.
    method : {"ml", "moments"}
        How to estimate the prior: by maximum likelihood, or by the analysis of variance.

    Returns
    -------
    ConjugateResults

    Raises
    ------
    ValueError
        If an argument is unfit, with its name and the remedy.

    Examples
    --------
    >>> import mlmshrink as mlm
    >>> poll = mlm.bayes.beta_binomial(226, 451, alpha=942, beta=1008)
    >>> print(round(poll.mle, 3), round(poll.posterior.mean(), 3))
    0.501 0.486
    """
    require_method(method)
    groups = Groups({"k": k, "n": n}, {"alpha": alpha, "beta": beta})
    k, n = _read(groups)
    if groups.prior:
        prior, singular, mixture = _given_prior(groups), False, None
        posterior = Beta(prior.a + k, prior.b + (n - k))
        reliability = n / (n + prior.a + prior.b)
    else:
        require_several(n > 0, "alpha and beta")
        estimate, plausible = estimate_beta(k[n > 0], n[n > 0], method)
        spread, singular = estimate.spread, estimate.spread == 0
        shares = special.expit([estimate.log_odds, -estimate.log_odds])
        prior = Beta(*shares / (spread or STAND_IN_RELIABILITY / n.max()))
        posterior, mixture = _posterior(k, n, estimate, plausible)
        reliability = n * spread / (1 + n * spread)
    mle = k / np.where(n > 0, n, np.nan)
    update = Update("rate", prior, Beta(k + 1, n - k + 1), posterior, n, mle, reliability, mixture)
    return ConjugateResults(update, groups, singular=singular)


def _read(groups: Groups) -> tuple[Floats, Floats]:
    """The successes and trials, which are both 0 where either is missing."""
    for name in ("k", "n"):
        counts = groups[name]
        outside = (counts < 0) | (counts > _MOST_TRIALS)
        groups.refuse(name, outside, f"from 0 to {_MOST_TRIALS:g}", "Use NaN for a missing count.")
        # A rate times its trials is whole only up to rounding.
        broken = np.abs(counts - counts.round()) > 1e-12 * counts
        groups.refuse(name, broken, "a whole number", "Give counts, not rates, and round them.")
    k, n = groups["k"].round(), groups["n"].round()
    groups.refuse("k", k > n, "at most n", "Give the successes first and all the trials second.")
    missing = np.isnan(k + n)
    return np.where(missing, 0, k), np.where(missing, 0, n)


def _given_prior(groups: Groups) -> Beta:
    for name in ("alpha", "beta"):
        if name not in groups.prior:
            raise ValueError(
                f"{name} is missing. Give both alpha and beta, or neither to estimate the prior. "
                "The level of an interval goes to summary(alpha=)."
            )
        groups.refuse(name, groups.prior[name] <= 0, "positive", "alpha=1, beta=1 is a flat prior.")
    return Beta(*np.broadcast_arrays(groups.prior["alpha"], groups.prior["beta"]))


def _posterior(
    k: Floats, n: Floats, estimate: BetaEstimate, plausible: list[tuple[BetaEstimate, float]]
) -> tuple[Beta, BetaMixture | None]:
    """The beta with the conjugate mean and that mean's error, and the mixture over the priors."""
    counts, kinds, repeats = np.unique(k + 1j * n, return_inverse=True, return_counts=True)
    k, n, few = counts.real, counts.imag, len(counts) <= _MOST_KINDS
    shares, _ = _moments(k, n, repeats, estimate)
    error, components = np.zeros(len(n)), []
    for prior, weight in plausible:
        means, variance = _moments(k, n, repeats, prior)
        # The rarer outcome's rate has the more digits.
        gaps = means - shares
        error += weight * (variance + np.where(shares[0] < 0.5, gaps[0], gaps[1]) ** 2)
        components += [_parameters(means, variance)] if few else []
    weights = np.array([weight for _, weight in plausible])
    mixture = BetaMixture(weights, Beta(*np.swapaxes(components, 0, 1)), kinds) if few else None
    return Beta(*_parameters(shares, error)[:, kinds]), mixture


def _parameters(shares: Floats, variance: Floats) -> Floats:
    """Those of the beta with these means of both outcomes' rates, and this variance."""
    return shares * np.maximum(shares.prod(axis=0) / variance - 1, _LEAST_CONCENTRATION)


def _moments(k: Floats, n: Floats, repeats: Ints, prior: BetaEstimate) -> tuple[Floats, Floats]:
    """The posterior means of both outcomes' rates, and a variance that has the prior mean's.

    ``repeats`` has the number of groups with each pair of counts.
    """
    spread, shares = prior.spread, special.expit([prior.log_odds, -prior.log_odds])
    prior_share = 1 / (1 + n * spread)
    means = prior_share * (shares[:, None] + spread * np.array([k, n - k]))
    added = prior_share**2 * shares.prod() / (repeats @ effective_trials(n, spread) + 1)
    # By the law of total variance, in which spread * prior_share is 1 / (α + β + n).
    prior_part = spread * prior_share
    return means, (prior_part * means.prod(axis=0) + added) / (1 + prior_part)
