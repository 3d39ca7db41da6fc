"""20,000 responses on 200 rows, beside a loop over glmm that also computes p-values."""

import os
import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import median_seconds, seconds
from benchmarks.processes import environment
from benchmarks.workloads import skewed

RESPONSES, ROWS, GROUPS = 20_000, 200, 20
# The peer fits this many of them, and its time is scaled up.
PEER_RESPONSES = 4000
TARGETS = {"~ x + (1 | g)": 5, "~ x + (1 + x | g)": 8}


def study(seed: int = 2) -> tuple[pd.DataFrame, np.ndarray]:
    """Unbalanced groups, and responses whose variances run from none to large."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": skewed(rng, GROUPS, ROWS, 0.4), "x": rng.normal(size=ROWS)})
    sds = rng.choice([0, 0.3, 1, 2], (2, 1, RESPONSES)) * [[[1]], [[0.5]]]
    intercepts, slopes = (rng.normal(size=(2, GROUPS, RESPONSES)) * sds)[:, data["g"]]
    noise = rng.normal(size=(ROWS, RESPONSES))
    return data, 5 + intercepts + (0.2 + slopes) * data[["x"]].to_numpy() + noise


def ours(formula: str, data: pd.DataFrame, responses: np.ndarray) -> pd.DataFrame:
    """To the table with p-values."""
    return mlm.lmer_many(formula, data, responses).coef_table()


def theirs(formula: str, data: pd.DataFrame, responses: np.ndarray) -> float:
    """The seconds for responses that are ready in their tables."""
    import glmm

    tables = [data.assign(y=y) for y in responses.T[:PEER_RESPONSES]]
    with warnings.catch_warnings(action="ignore"):
        loop = seconds(lambda: [glmm.fit(t, f"y {formula}", satterthwaite=True) for t in tables])
    return loop * RESPONSES / PEER_RESPONSES


def main() -> None:
    """Print the times, for complete responses and with 5% of the values missing."""
    data, complete = study()
    gapped = np.where(np.random.default_rng(0).random(complete.shape) < 0.05, np.nan, complete)
    for formula, target in TARGETS.items():
        for name, responses in (("complete", complete), ("with gaps", gapped)):
            elapsed = median_seconds(partial(ours, formula, data, responses), 4)
            print(f"{formula}, {name}: {elapsed:.3g} s")
            if find_spec("glmm") and name == "complete":
                peer = theirs(formula, data, responses)
                print(f"  glmm: {peer:.3g} s, ratio {peer / elapsed:.1f}, target {target}")


if __name__ == "__main__":
    os.environ.update(environment(1))
    with threadpool_limits(1):
        main()
