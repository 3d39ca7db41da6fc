"""How often the summary warns of the dispersion or the zeros, with the right family and without."""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import mlmshrink as mlm

_TRIALS = 8
Draw = Callable[[np.random.Generator, np.ndarray], np.ndarray]


def _poisson(rng: np.random.Generator, mean: np.ndarray) -> np.ndarray:
    return rng.poisson(mean)


def _binomial(rng: np.random.Generator, odds: np.ndarray) -> np.ndarray:
    return rng.binomial(_TRIALS, odds / (1 + odds))


def _mixed(theta: float, draw: Draw = _poisson) -> Draw:
    """The mean, or the odds, of each row is multiplied by a gamma variate of this shape."""
    return lambda rng, mean: draw(rng, mean * rng.gamma(theta, 1 / theta, len(mean)))


def _inflated(share: float, draw: Draw = _poisson) -> Draw:
    return lambda rng, mean: draw(rng, mean) * (rng.random(len(mean)) > share)


class Case(NamedTuple):
    """Groups of some rows, the median mean, the groups' sd, the truth, and the fitted family."""

    groups: int
    rows: int
    mean: float
    sd: float
    draw: Draw = _poisson
    family: str = "poisson"
    zero: str | None = None


NB = "negative_binomial"
CASES = {
    "Poisson, mean 7": Case(30, 10, 7, 0.5),
    "Poisson, mean 0.1": Case(30, 10, 0.1, 1),
    "Poisson, 6 groups of 5": Case(6, 5, 2, 0.5),
    "Poisson, groups of 2, sd 2": Case(300, 2, 0.5, 2),
    "Poisson, a level for each row": Case(300, 1, 1.5, 1),
    "Binomial, groups of 3": Case(60, 3, 0.3, 1.5, _binomial, "binomial"),
    "Negative binomial": Case(60, 4, 2, 0.7, _mixed(1), NB),
    "Zero-inflated Poisson": Case(30, 10, 3, 0.5, _inflated(0.3), zero="~ 1"),
    "theta = 2 as Poisson, mean 7": Case(30, 10, 7, 0.5, _mixed(2)),
    "theta = 2 as Poisson, mean 1": Case(30, 10, 1, 0.5, _mixed(2)),
    "theta = 2 as Poisson, groups of 2": Case(100, 2, 3, 0.5, _mixed(2)),
    "Overdispersed binomial": Case(30, 10, 1, 0.5, _mixed(3, _binomial), "binomial"),
    "20% extra zeros as negative binomial": Case(30, 10, 6, 0.5, _inflated(0.2, _mixed(3)), NB),
    "No zeros as Poisson": Case(30, 10, 1.5, 0.5, lambda rng, mean: 1 + rng.poisson(mean)),
}


def warns(case: Case, rng: np.random.Generator) -> bool:
    """Whether the summary of one simulated response does."""
    g = np.repeat(np.arange(case.groups), case.rows)
    x = rng.normal(size=len(g))
    y = case.draw(rng, case.mean * np.exp(0.3 * x + rng.normal(0, case.sd, case.groups)[g]))
    left = f"cbind(y, {_TRIALS} - y)" if case.family == "binomial" else "y"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = mlm.glmer(
            f"{left} ~ x + (1|g)", {"y": y, "x": x, "g": g}, case.family, zero=case.zero
        )
        caught.clear()
        fit.summary()
    return bool(caught)


def main() -> None:
    """Print a percentage for each case."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.family_checks", description=__doc__)
    parser.add_argument("--replicates", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name, case in CASES.items():
        rng = np.random.default_rng(options.seed)
        # Power needs fewer digits than a rate of false alarms.
        count = options.replicates // (3 if " as " in name or "Over" in name else 1)
        share = np.mean([warns(case, rng) for _ in range(count)])
        print(f"| {name} | {case.groups} × {case.rows} | {count} | {100 * share:.1f} |", flush=True)


if __name__ == "__main__":
    main()
