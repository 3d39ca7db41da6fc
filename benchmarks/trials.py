"""Unstructured covariances beside mmrm on its own data, and growth with the size, on one thread."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import median_seconds
from benchmarks.processes import ROOT, environment

FORMULAS = {
    "fev": "FEV1 ~ RACE + SEX + ARMCD * AVISIT",
    "bcva": "BCVA_CHG ~ BCVA_BL + RACE + ARMCD * AVISIT",
}
TARGETS = [
    ("fev", "satterthwaite", 5),
    ("bcva", "satterthwaite", 20),
    ("bcva", "kenward-roger", 100),
]


def fit(name: str, data: pd.DataFrame, ddf: str) -> float:
    """To the table of coefficients, with its degrees of freedom. Returns the criterion."""
    visits = mlm.Unstructured(time="AVISIT", within="USUBJID")
    result = mlm.lmer(FORMULAS[name], data, correlation=visits)
    result.coef_table(ddf=ddf)
    return -2 * result.llf


def copied(bcva: pd.DataFrame, times: int) -> pd.DataFrame:
    """So many times the subjects, each with responses of their own."""
    data = pd.concat(
        [bcva.assign(USUBJID=bcva["USUBJID"].astype(str) + f"-{n}") for n in range(times)]
    )
    data["BCVA_CHG"] += np.random.default_rng(0).normal(0, 0.5, len(data))
    return data


def diary(days: int) -> None:
    """One series with four rows a day, and a random effect of the day."""
    rng, t = np.random.default_rng(0), np.arange(4 * days)
    y = rng.normal(size=days)[t // 4] + np.convolve(rng.normal(size=len(t)), [1, 0.5, 0.25], "same")
    mlm.lmer("y ~ 1 + (1 | day)", {"y": y, "t": t, "day": t // 4}, correlation=mlm.AR1(time="t"))


def main() -> None:
    """Print the times. It needs Rscript with mmrm."""
    with tempfile.TemporaryDirectory() as folder:
        for name, ddf, target in TARGETS:
            table = Path(folder, "table.csv")
            command = [
                "Rscript",
                ROOT / "benchmarks" / "trials.R",
                name,
                FORMULAS[name],
                ddf,
                table,
            ]
            theirs, reached = map(float, subprocess.check_output(command).split())
            criterion = fit(name, data := pd.read_csv(table), ddf)
            ours = median_seconds(partial(fit, name, data, ddf))
            print(
                f"{name}, {ddf}: {ours:.3g} s, mmrm {theirs:.3g} s, ratio {theirs / ours:.1f}, "
                f"target {target}, criterion gap {reached - criterion:.1e}"
            )
    for times in (1, 10, 100):
        elapsed = median_seconds(partial(fit, "bcva", copied(data, times), "satterthwaite"), 8)
        print(f"{1000 * times:,} subjects: {elapsed:.3g} s")
    diary(100)
    for days in (3000, 30_000):
        print(f"AR(1) with (1 | day), {days:,} days: {median_seconds(partial(diary, days)):.3g} s")


if __name__ == "__main__":
    os.environ.update(environment(1))
    with threadpool_limits(1):
        main()
