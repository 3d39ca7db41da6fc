"""How near the default likelihood is to the exact one, and what it costs beside Laplace's.

The exact values come from sampling the random effects, with no use of the engine: the score by
Fisher's identity, and the deviance by integrating that along a path from zero variances.
"""

import argparse
import os
import warnings
from collections.abc import Iterator
from functools import partial

import numba
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import median_seconds
from benchmarks.processes import environment

# For each design, its terms as (codes, column, sd). Effects of one factor are uncorrelated.
Terms = dict[str, list[tuple[str, float]]]


def designs(scale: int) -> Iterator[tuple[str, pd.DataFrame, Terms]]:
    """Binary responses in groups too small for Laplace's approximation."""
    rng, row = np.random.default_rng(scale), np.arange(n := 600 * scale)
    codes = {f"by{size}": row // size for size in (2, 3, 4, 6, 8, 16)}
    codes |= {f"crossed{size}": rng.permutation(n) // size for size in (3, 6, 30)}
    table = pd.DataFrame(codes | {"1": 1.0} | {name: rng.normal(size=n) for name in "xstu"})
    listed: dict[str, Terms] = {
        "Nested, 2 rows in 16": {"by2": [("1", 2)], "by16": [("1", 1)]},
        "Nested, 2 rows in 4": {"by2": [("1", 1.5)], "by4": [("1", 2.5)]},
        "Nested, 2 rows in 4 in 8": {f"by{size}": [("1", 1.5)] for size in (2, 4, 8)},
        "Crossed, 2 and 30 rows": {"by2": [("1", 2)], "crossed30": [("1", 1)]},
        "Crossed, 3 rows each": {"by3": [("1", 2)], "crossed3": [("1", 2)]},
        "Crossed slopes, 6 rows each": {g: [("1", 1.5), ("x", 1)] for g in ("by6", "crossed6")},
        "Four effects in 8 rows": {"by8": [("1", 1.5), *((name, 1) for name in "xst")]},
        "Five effects in 8 rows": {"by8": [("1", 1.5), *((name, 1) for name in "xstu")]},
    }
    for name, terms in listed.items():
        eta = 0.5 * table["x"] - 0.7
        for factor, column, sd in flat(terms):
            eta += table[column] * rng.normal(0, sd, n)[table[factor]]
        yield name, table.assign(y=1 * (rng.logistic(size=n) < eta)), terms


def flat(terms: Terms) -> list[tuple[str, str, float]]:
    """Each effect's factor, column and sd."""
    return [(factor, *effect) for factor, effects in terms.items() for effect in effects]


def fit(data: pd.DataFrame, terms: Terms, nagq: int | str) -> mlm.GeneralizedMixedResults:
    """The model that made the data."""
    bars = [f"({' + '.join(c for c, _ in effects)} || {g})" for g, effects in terms.items()]
    return mlm.glmer(" + ".join(["y ~ x", *bars]), data.drop(columns="1"), "binomial", nagq=nagq)


@numba.njit
def mean_scores(
    y: np.ndarray,
    x: np.ndarray,
    codes: np.ndarray,
    z: np.ndarray,
    rng: np.random.Generator,
    point: np.ndarray,
    sweeps: int,
) -> np.ndarray:
    """The posterior mean of the scores of β and of the sds, by Metropolis steps in each effect."""
    eta, u = point[0] + point[1] * x, np.zeros((len(z), codes.max() + 1))
    total, now = np.zeros(len(point)), y * eta - np.logaddexp(0, eta)
    levels = [row.max() + 1 for row in codes]
    for sweep in range(-sweeps // 20, sweeps):
        for k in range(len(z)):
            step = rng.normal(0, 1.6, levels[k])
            moved = eta + point[2 + k] * z[k] * step[codes[k]]
            new = y * moved - np.log(1 + np.exp(moved))
            gain = np.bincount(codes[k], new - now) - step * (u[k, : levels[k]] + step / 2)
            taken = gain > -rng.exponential(1, levels[k])
            u[k, : levels[k]] += step * taken
            eta, now = np.where(taken[codes[k]], moved, eta), np.where(taken[codes[k]], new, now)
        score = (y - np.exp(now + (1 - y) * eta)) * (sweep >= 0) / sweeps
        total[0], total[1] = total[0] + score.sum(), total[1] + (score * x).sum()
        for k in range(len(z)):
            total[2 + k] += (score * z[k] * u[k][codes[k]]).sum()
    return total


def errors(data: pd.DataFrame, terms: Terms, sweeps: int) -> list[str]:
    """For Laplace's fit and the default: the worst errors of a coefficient and an sd, and more."""
    effects, (rough, default) = flat(terms), (fit(data, terms, nagq) for nagq in (1, "auto"))
    y, x = data[["y", "x"]].to_numpy(float).T.copy()
    codes, z = (np.array([data[effect[i]] for effect in effects]) for i in (0, 1))
    found = [np.r_[f.params, f.variance_components()["sd"]] for f in (rough, default)]
    point, scores = found[1], partial(mean_scores, y, x, codes, z, np.random.default_rng(0))

    # One Newton step from the default's estimates, with long differences to beat the noise.
    steps = np.diag(np.r_[default.bse, 0.15 * point[2:] + 0.05])
    hessian = np.array([scores(point + s, sweeps) - scores(point - s, sweeps) for s in steps])
    hessian /= 2 * steps.diagonal()[:, None]
    exact = point - np.linalg.solve((hessian + hessian.T) / 2, scores(point, 20 * sweeps))
    shares, weights = np.polynomial.legendre.leggauss(8)
    path = [scores(np.r_[point[:2], point[2:] * (s + 1) / 2], 10 * sweeps)[2:] for s in shares]
    eta = point[0] + point[1] * x
    deviance = -2 * (y @ eta - np.logaddexp(0, eta).sum()) - weights @ path @ point[2:]

    cells, positive = [], exact[2:] > 0.3
    for result, estimates in zip((rough, default), found, strict=True):
        fixed = np.abs((estimates - exact)[:2] / default.bse).max()
        sd = np.abs(estimates[2:] / exact[2:] - 1)[positive].max()
        cells += [f"{fixed:.2f}", f"{sd:.1%}", f"{-2 * result.llf - deviance:.1f}"]
    return cells


def main() -> None:
    """Print a row for each design: the errors, or with ``--times`` the seconds."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.integrals", description=__doc__)
    parser.add_argument("--sweeps", type=int, default=5000)
    parser.add_argument("--times", type=int, metavar="SCALE", help="600 rows for each unit")
    arguments = parser.parse_args()
    for name, data, terms in designs(arguments.times or 1):
        if arguments.times:
            times = [median_seconds(partial(fit, data, terms, nagq), 0.3) for nagq in (1, "auto")]
            cells = [*(f"{seconds:.3g}" for seconds in times), f"{times[1] / times[0]:.1f}"]
        else:
            cells = errors(data, terms, arguments.sweeps)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    os.environ.update(environment(1))
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
