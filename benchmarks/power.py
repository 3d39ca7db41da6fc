"""Power for crossed subjects and items, and Tukey's pairs, beside R, on one thread."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import seconds
from benchmarks.processes import ROOT, environment, installed_packages

FORMULA = "y ~ x + (1 + x | subject) + (1 + x | item)"
TRUTH = {
    "Intercept": 0, "x": 0.15, "sigma": 1,
    "sd(Intercept|subject)": 0.5, "sd(x|subject)": 0.25, "cor(Intercept,x|subject)": 0.2,
    "sd(Intercept|item)": 0.4, "sd(x|item)": 0.2, "cor(Intercept,x|item)": 0.2,
}  # fmt: skip
# lmerTest fits this many of the replicates, and its time is scaled to all of them.
REPLICATES, IN_R = 1000, 40


def experiment() -> pd.DataFrame:
    """Each of 40 subjects sees each of 80 items, in one of two conditions."""
    subject, item = np.divmod(np.arange(40 * 80), 80)
    return pd.DataFrame({"subject": subject, "item": item, "x": (subject + item) % 2 - 0.5})


def many_levels() -> pd.DataFrame:
    """A fixed factor of 100 levels, unbalanced over 50 groups."""
    rng = np.random.default_rng(0)
    f, g = rng.integers(100, size=2500), rng.integers(50, size=2500)
    y = rng.normal(0, 0.3, 100)[f] + rng.normal(size=50)[g] + rng.normal(size=2500)
    return pd.DataFrame({"f": [f"level{number}" for number in f], "g": g, "y": y})


def r_seconds() -> list[float]:
    """The seconds of a loop over lmerTest, and of emmeans' pairs."""
    design = experiment()
    pilot = mlm.lmer(FORMULA, design.assign(y=np.random.default_rng(0).normal(size=len(design))))
    responses = pilot.simulate(IN_R, params=TRUTH, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{number}.csv")) for number in range(3)]
        for table, path in zip((design, responses, many_levels()), paths, strict=True):
            table.to_csv(path, index=False)
        command = ["Rscript", str(ROOT / "benchmarks" / "power.R"), FORMULA, *paths]
        loop, pairs = map(float, subprocess.check_output(command, text=True).split()[-2:])
    return [loop * REPLICATES / IN_R, pairs]


def main() -> None:
    """Print each job's time, and R's if it is installed."""
    mlm.power(FORMULA, experiment(), TRUTH, n=10, seed=0)
    fit = mlm.lmer("y ~ f + (1 | g)", many_levels())
    ours = [
        seconds(lambda: mlm.power(FORMULA, experiment(), TRUTH, n=REPLICATES, seed=1)),
        seconds(lambda: fit.pairwise("f")),
    ]
    print(f"power, {REPLICATES:,} replicates: {ours[0]:.3g} s, target 10 s")
    print(f"Tukey's pairs of 100 levels: {ours[1]:.3g} s, target 0.5 s")
    if "lme4" in installed_packages():
        loop, pairs = r_seconds()
        print(f"lmerTest: {loop:.3g} s, ratio {loop / ours[0]:.1f}, target 50")
        print(f"emmeans: {pairs:.3g} s, ratio {pairs / ours[1]:.1f}")


if __name__ == "__main__":
    os.environ.update(environment(1))
    with threadpool_limits(1):
        main()
