"""Simulation-based calibration of glmer's posterior (Talts et al. 2018).

Parameters are drawn from the prior and responses from the model. If the sampler is exact, the true
value's rank among the draws is uniform.
"""

import argparse
import warnings
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special, stats

import mlmshrink as mlm

# The family, and each row's level of two factors. The count model has a slope instead of a second.
ROWS = np.arange(120)
MODELS = {
    "nested binary": ("binomial", "(1 | a) + (1 | b)", ROWS // 12, ROWS // 3),
    "crossed binary": ("binomial", "(1 | a) + (1 | b)", ROWS // 8, ROWS % 8),
    "counts": ("negative_binomial", "(x | a)", ROWS // 10, ROWS // 10),
}
FIXED, SD, THETA = stats.norm(0, 1), stats.halfnorm(scale=1.2), stats.lognorm(0.7, scale=4)
_DRAWS, _THINNING, _BINS = 398, 4, 10


def replicate(name: str, rng: np.random.Generator) -> dict[str, Any]:
    """The ranks of the parameters and of one level's effect, from 0 to 199, and the divergences."""
    family, random, a, b = MODELS[name]
    x, counts = np.cos(ROWS), family != "binomial"
    beta, sds, theta = FIXED.rvs(2, rng), SD.rvs(2, rng), THETA.rvs(None, rng)
    second = "sd(x|a)" if counts else "sd(Intercept|b)"
    truth = {"Intercept": beta[0], "x": beta[1], "sd(Intercept|a)": sds[0], second: sds[1]}
    prior, (u, v) = {"fixed": FIXED, "sd": SD}, rng.normal(size=(2, len(ROWS)))
    eta = beta[0] + beta[1] * x + sds[0] * u[a]
    if counts:
        r = truth["cor(Intercept,x|a)"] = rng.uniform(-1, 1)
        eta += sds[1] * (r * u + (1 - r**2) ** 0.5 * v)[a] * x
        truth["theta"], prior["theta"] = theta, THETA
        y = rng.poisson(np.exp(eta) * rng.gamma(theta, 1 / theta, len(ROWS)))
    else:
        y = rng.binomial(1, special.expit(eta + sds[1] * v[b]))
    # glmer refuses a constant response. To select on the data leaves the ranks uniform.
    if not np.ptp(y):
        return replicate(name, rng)
    with warnings.catch_warnings(action="ignore"):
        fit = mlm.glmer(f"y ~ x + {random}", {"y": y, "x": x, "a": a, "b": b}, family, nagq=1)
        posterior = fit.sample(_DRAWS, 2, prior, seed=rng)
    draws = posterior.draws.assign(effect=posterior.ranef_draws("a", [0]).iloc[:, 0])
    ranks = (draws[::_THINNING] < pd.Series(truth | {"effect": sds[0] * u[0]})[draws.columns]).sum()
    return {**ranks, "divergent": posterior.divergences / len(draws)}


def main() -> None:
    """Print each parameter's test of uniformity, and the coverage of its 90% interval."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    rng, places = np.random.default_rng(options.seed), 2 * _DRAWS // _THINNING + 1
    for name in MODELS:
        tasks = (delayed(replicate)(name, stream) for stream in rng.spawn(options.replicates))
        ranks = pd.DataFrame(Parallel(options.jobs)(tasks))
        print(f"{name}: {ranks.pop('divergent').mean():.3%} of the trajectories diverged")
        counts = [np.bincount(ranks[c] * _BINS // places, minlength=_BINS) for c in ranks]
        inside = ((ranks >= 0.05 * places) & (ranks < 0.95 * places)).mean()
        table = pd.DataFrame({"p": stats.chisquare(counts, axis=1).pvalue, "coverage": inside})
        print(table.round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
