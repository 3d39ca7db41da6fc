"""How often tests reject true nulls, and intervals cover, in simulated unbalanced designs."""

import argparse

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import mlmshrink as mlm

_PER_TASK = 250


def design(groups: int, rng: np.random.Generator) -> pd.DataFrame:
    """Groups of 2 to 30 rows, with an arm and a covariate for each group and one for each row."""
    g = np.repeat(
        np.arange(groups), rng.permutation(np.geomspace(2, 30, groups).round().astype(int))
    )
    arm = np.array(["a", "b", "c"])[g % 3]
    x = rng.normal(size=len(g)) + rng.normal(size=groups)[g]
    return pd.DataFrame({"g": g, "arm": arm, "w": rng.normal(size=groups)[g], "x": x})


def replicate(data: pd.DataFrame, icc: float, rng: np.random.Generator) -> dict[str, bool]:
    """One response with no fixed effects, and a new row each in the smallest and a new group."""
    groups = data["g"].max() + 1
    effects = rng.normal(0, icc**0.5, groups + 1)
    rows = data.iloc[[data["g"].map(data["g"].value_counts()).argmin()] * 2]
    new = rows.assign(g=[rows["g"].iloc[0], groups])
    y, future = (effects[d["g"]] + rng.normal(0, (1 - icc) ** 0.5, len(d)) for d in (data, new))

    fit = mlm.lmer("y ~ arm + w + x + (1 | g)", data.assign(y=y))
    rejected = fit.anova(ddf="kenward-roger")["p"] < 0.05
    _, _, _, lower, upper = fit.icc(0.05).iloc[0]
    ends = fit.get_prediction(new).conf_int(obs=True).to_numpy()
    seen, unseen = (ends[:, 0] <= future) & (future <= ends[:, 1])
    covered = {"ICC": lower <= icc <= upper, "known group": seen, "new group": unseen}
    return {f"reject {term}": value for term, value in rejected.items()} | covered


def _task(data: pd.DataFrame, icc: float, rng: np.random.Generator) -> list[dict[str, bool]]:
    return [replicate(data, icc, rng) for _ in range(_PER_TASK)]


def main() -> None:
    """Print percentages for each design."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--replicates", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    rng, rows = np.random.default_rng(options.seed), {}
    for groups in (10, 50):
        data = design(groups, rng)
        for icc in (0.1, 0.5):
            streams = rng.spawn(-(-options.replicates // _PER_TASK))
            parts = Parallel(options.jobs)(delayed(_task)(data, icc, stream) for stream in streams)
            outcomes = pd.DataFrame([row for part in parts for row in part][: options.replicates])
            rows[groups, icc] = 100 * outcomes.mean()
    print(pd.DataFrame(rows).T.rename_axis(["groups", "icc"]).round(2).to_string())


if __name__ == "__main__":
    main()
