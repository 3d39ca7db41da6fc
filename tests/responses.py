"""Each family's draws and log density from SciPy and NumPy alone, by its reported parameters."""

import numpy as np
from scipy import special, stats

# The family's reported shapes, with the dispersion first, at values that are easy to estimate.
SHAPES = {
    "binomial": {},
    "poisson": {},
    "beta_binomial": {"phi": 4.0},
    "negative_binomial": {"theta": 2.0},
    "negative_binomial1": {"phi": 2.0},
    "truncated_poisson": {},
    "truncated_negative_binomial": {"theta": 2.0},
    "gamma": {"shape": 3.0},
    "tweedie": {"phi": 1.2, "power": 1.4},
    "beta": {"phi": 8.0},
    "ordered_beta": {"phi": 6.0, "cuts": (-1.5, 1.8)},
    "gaussian": {"sigma": 0.8},
    "student_t": {"sigma": 0.8, "df": 4.0},
    "ordinal": {"cuts": (-1.0, 0.2, 1.5)},
}
WITHOUT_ZEROS = ("truncated_poisson", "truncated_negative_binomial", "gamma", "beta")


def law(family, eta, trials, s):
    mean, p = np.exp(eta), special.expit(eta)
    match family.removeprefix("truncated_"):
        case "binomial":
            return stats.binom(trials, p)
        case "beta_binomial":
            return stats.betabinom(trials, p * s["phi"], (1 - p) * s["phi"])
        case "poisson":
            return stats.poisson(mean)
        case "negative_binomial":
            return stats.nbinom(s["theta"], s["theta"] / (s["theta"] + mean))
        case "negative_binomial1":
            return stats.nbinom(mean / s["phi"], 1 / (1 + s["phi"]))
        case "gamma":
            return stats.gamma(s["shape"], scale=mean / s["shape"])
        case "beta" | "ordered_beta":
            return stats.beta(p * s["phi"], (1 - p) * s["phi"])
        case "gaussian":
            return stats.norm(eta, s["sigma"])
    return stats.t(s["df"], eta, s["sigma"])


def compound(eta, s):
    """A Tweedie's mean number of amounts, and each amount's shape and scale."""
    p, phi, mean = s["power"], s["phi"], np.exp(eta)
    return mean ** (2 - p) / (phi * (2 - p)), (2 - p) / (p - 1), phi * (p - 1) * mean ** (p - 1)


def draw(family, eta, trials, s, rng):
    if family == "ordinal":
        return np.searchsorted(s["cuts"], eta + rng.logistic(size=len(eta)))
    if family == "tweedie":
        rate, shape, scale = compound(eta, s)
        return rng.gamma(rng.poisson(rate) * shape, scale)
    given = law(family, eta, trials, s)
    if family.startswith("truncated"):
        return np.maximum(given.isf(rng.random(len(eta)) * given.sf(0)), 1)
    y = given.rvs(size=len(eta), random_state=rng)
    y = y.clip(1e-10, 1 - 1e-10) if family in ("beta", "ordered_beta") else y
    if family == "ordered_beta":
        return np.choose(draw("ordinal", eta, trials, s, rng), [0, y, 1])
    return y.clip(1e-30) if family == "gamma" else y


def log_density(family, y, eta, trials, s):
    if family in ("ordinal", "ordered_beta"):
        cuts = np.r_[-np.inf, s["cuts"], np.inf]
        j = y.astype(int) if family == "ordinal" else (y > 0) + 1 * (y == 1)
        logs = np.log(special.expit(cuts[j + 1] - eta) - special.expit(cuts[j] - eta))
        if family == "ordinal":
            return logs
        return logs + (j == 1) * law(family, eta, trials, s).logpdf(np.where(j == 1, y, 0.5))
    if family == "tweedie":
        rate, shape, scale = compound(eta, s)
        count = np.arange(1, 60 + 3 * rate.max()).reshape(-1, *[1] * np.ndim(eta))
        amounts = stats.gamma.logpdf(np.where(y > 0, y, 1), count * shape, scale=scale)
        return np.where(
            y > 0, special.logsumexp(stats.poisson.logpmf(count, rate) + amounts, 0), -rate
        )
    given = law(family, eta, trials, s)
    logs = given.logpmf(y) if hasattr(given.dist, "logpmf") else given.logpdf(y)
    return logs - given.logsf(0) if family.startswith("truncated") else logs


def with_zeros(family, y, eta, trials, s, logit):
    """The log density under zero inflation, or with a hurdle."""
    hurdle = family in WITHOUT_ZEROS
    safe = np.where(hurdle & (y == 0), 1 if "truncated" in family else 0.5, y)
    own = log_density(family, safe, eta, trials, s) + special.log_expit(-logit)
    zero = special.log_expit(logit)
    return np.where(y == 0, zero if hurdle else np.logaddexp(zero, own), own)
