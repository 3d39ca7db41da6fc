"""How often 5% tests reject true nulls with 15 unequal clusters, when the covariance is wrong."""

import argparse
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special
from threadpoolctl import threadpool_limits

import mlmshrink as mlm

FORMULA, CLUSTERS = "y ~ arm + x + f + (1 | g)", 15
Draw = Callable[[pd.DataFrame, np.random.Generator], np.ndarray]


def design(rng: np.random.Generator) -> pd.DataFrame:
    """Clusters of 10 to 40 rows, five of them treated, with a trend and a factor within each."""
    sizes = np.geomspace(10, 40, CLUSTERS).round().astype(int)
    g, x = np.repeat(range(CLUSTERS), sizes), np.concatenate([np.linspace(-1, 1, n) for n in sizes])
    return pd.DataFrame(
        {"g": g, "arm": 1 * (g % 3 == 1), "x": x, "level": rng.integers(3, size=len(g))}
    )


def effects(data: pd.DataFrame, rng: np.random.Generator, wrong: float = 1.0) -> np.ndarray:
    """Beside the model's intercepts, the clusters differ in their trends and in f's effects."""
    g, each = data["g"].to_numpy(), rng.normal(0, 0.6, (5, CLUSTERS))
    return each[3, g] + wrong * (each[4, g] * data["x"].to_numpy() + 0.6 * each[data["level"], g])


def wandering(data: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """Random walks, with steps twice as large in the smaller arm."""
    steps = (1 + data["arm"]) * rng.normal(size=len(data))
    return steps.groupby(data["g"]).cumsum().to_numpy()


CASES: dict[str, tuple[str | None, Draw]] = {
    "linear, right": (None, lambda d, rng: rng.normal(effects(d, rng, 0))),
    "linear, slopes": (None, lambda d, rng: rng.normal(effects(d, rng))),
    "linear, walks": (None, wandering),
    "binomial, right": (
        "binomial",
        lambda d, rng: rng.binomial(1, special.expit(effects(d, rng, 0))),
    ),
    "binomial, slopes": (
        "binomial",
        lambda d, rng: rng.binomial(1, special.expit(1.5 * effects(d, rng))),
    ),
    "poisson, slopes": ("poisson", lambda d, rng: rng.poisson(np.exp(1 + effects(d, rng)))),
}


def rejections(data: pd.DataFrame, family: str | None) -> dict[tuple[str, str], bool]:
    """For each term, under the model's errors and under CR2."""
    fit = mlm.lmer(FORMULA, data) if family is None else mlm.glmer(FORMULA, data, family=family)
    tables = {"model": fit.anova(), "CR2": fit.get_robustcov_results().anova()}
    return {
        (kind, t): table["p"][t] < 0.05 for kind, table in tables.items() for t in ("arm", "x", "f")
    }


def main() -> None:
    """Print percentages for each case."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robust_level", description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000, help="twice as many if linear")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng, rows = np.random.default_rng(options.seed), {}
    data = design(rng)
    data["f"] = pd.Categorical(data["level"])
    for name, (family, draw) in CASES.items():
        count = options.replicates * (1 if family else 2)
        found = [rejections(data.assign(y=draw(data, rng)), family) for _ in range(count)]
        rows[name] = 100 * pd.DataFrame(found).mean()
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        main()
