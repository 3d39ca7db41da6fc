"""The normal-normal model: means with known standard errors."""

from typing import Any, Literal

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.bayes.conjugate.distributions import Normal
from mlmshrink.bayes.conjugate.groups import Groups, require_method, require_several
from mlmshrink.bayes.conjugate.normal_prior import estimate_sd, weighted_mean
from mlmshrink.bayes.conjugate.results import ConjugateResults, Update
from mlmshrink.bayes.conjugate.spread import STAND_IN_RELIABILITY
from mlmshrink.keywords import explained


@explained
def normal_normal(
    *,
    mean: Any,
    sigma: Any,
    n: Any = 1,
    prior_mean: Any = None,
    prior_sd: Any = None,
    method: Literal["ml", "moments"] = "ml",
) -> ConjugateResults:
    """The posterior of each group's true mean, under a normal prior.

    Every argument but ``method`` is one number, or has one for each group. Series are matched by
    label. A group with ``n=0``, or with a missing ``mean``, ``sigma`` or ``n``, has no data.

    Parameters
    ----------
    mean : float or array_like
        The observed means.
    sigma : float or array_like
        The known standard deviation of one observation. Without ``n`` it is the standard error.
    n : float or array_like
        The number of observations behind each mean.
    prior_mean, prior_sd : float or array_like, optional
        The prior. Whichever is omitted is estimated from the groups, and its uncertainty widens
        the posterior.
    method : {"ml", "moments"}
        How to estimate ``prior_sd``: by maximum likelihood, or as DerSimonian and Laird do.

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
    >>> iq = mlm.bayes.normal_normal(mean=100, n=169, sigma=12, prior_mean=90, prior_sd=2)
    >>> print(round(iq.reliability, 3), round(iq.posterior.mean(), 2))
    0.824 98.24
    """
    require_method(method)
    groups = Groups(
        {"mean": mean, "sigma": sigma, "n": n}, {"prior_mean": prior_mean, "prior_sd": prior_sd}
    )
    counts, likelihood = _read(groups)
    observed = counts > 0
    centre, sd, plausible = groups.prior.get("prior_mean"), groups.prior.get("prior_sd"), None
    if centre is None or sd is None:
        require_several(observed, "prior_mean and prior_sd")
    if sd is None:
        means = likelihood.mean - (0 if centre is None else centre)
        means, se, sigmas = np.array([means, likelihood.sd, groups["sigma"]])[:, observed]
        sd, *plausible = estimate_sd(means, se, sigmas, method, centred=centre is not None)
    else:
        remedy = "Use a small one to trust prior_mean, or omit it to estimate it."
        groups.refuse("prior_sd", sd <= 0, "positive", remedy)

    prior, posterior, reliability = _updated(likelihood, observed, centre, sd)
    if plausible is not None:
        error = np.zeros(len(counts))
        for other_sd, weight in zip(*plausible, strict=True):
            other = _updated(likelihood, observed, centre, other_sd)[1]
            error = np.hypot(error, weight**0.5 * np.hypot(other.sd, other.mean - posterior.mean))
        posterior = Normal(posterior.mean, error)
    if singular := not sd.any():
        prior = Normal(prior.mean, np.sqrt(STAND_IN_RELIABILITY) * likelihood.sd[observed].min())
    update = Update("mean", prior, likelihood, posterior, counts, likelihood.mean, reliability)
    return ConjugateResults(update, groups, singular=singular)


def _read(groups: Groups) -> tuple[Floats, Normal]:
    """Each group's size and likelihood, which are 0 and NaN where it has no data."""
    mean, sigma, n = groups["mean"], groups["sigma"], groups["n"]
    groups.refuse("n", n < 0, "zero or more", "It is the number of observations in a group.")
    observed = (n > 0) & ~np.isnan(mean) & ~np.isnan(sigma)
    remedy = "If it is a small group's own sd, use the pooled within-group sd instead."
    groups.refuse("sigma", observed & (sigma <= 0), "positive", remedy)
    se = sigma / np.sqrt(np.where(observed, n, np.nan))
    return np.where(observed, n, 0), Normal(np.where(observed, mean, np.nan), se)


def _updated(
    likelihood: Normal, observed: Flags, centre: Floats | None, sd: Floats
) -> tuple[Normal, Normal, Floats]:
    """The prior, the posterior and the reliabilities. A missing centre is estimated."""
    # Ratios of sds, since their squares can overflow.
    total, centre_se = np.hypot(sd, likelihood.sd), 0.0
    if centre is None:
        centre, centre_se = weighted_mean(likelihood.mean[observed], total[observed])
    reliability = np.where(observed, (sd / total) ** 2, 0)
    prior_share = np.where(observed, (likelihood.sd / total) ** 2, 1)
    posterior = Normal(
        prior_share * centre + np.where(observed, reliability * likelihood.mean, 0),
        np.hypot(np.where(observed, _product_sd(sd, likelihood.sd), sd), prior_share * centre_se),
    )
    return Normal(centre, sd), posterior, reliability


def _product_sd(first: Floats, second: Floats) -> Floats:
    """The sd of the product of two normal densities."""
    return np.minimum(first, second) * (np.maximum(first, second) / np.hypot(first, second))
