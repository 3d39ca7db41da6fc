"""A random slope with AR(1) residuals beside nlme, and its growth with the rows, on one thread."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import median_seconds
from benchmarks.processes import ROOT, environment, installed_packages
from benchmarks.workloads import draw

VISITS = 10


def panel(subjects: int, seed: int = 2) -> pd.DataFrame:
    """Each subject's visits, with a correlation of 0.5 from one to the next."""
    rng = np.random.default_rng(seed)
    subject, t = np.divmod(np.arange(subjects * VISITS), VISITS)
    errors = signal.lfilter([1], [1, -0.5], rng.normal(size=(subjects, 3 * VISITS)))[:, -VISITS:]
    x = rng.normal(size=len(t))
    y = 0.5 * t + x + draw(rng, subject, 2) + draw(rng, subject, 0.3) * t + errors.ravel()
    return pd.DataFrame({"y": y, "t": t, "x": x, "subject": subject})


def fit(data: pd.DataFrame) -> float:
    """To estimates with standard errors. Returns the criterion."""
    series = mlm.AR1(time="t", within="subject")
    result = mlm.lmer("y ~ t + x + (1 + t | subject)", data, correlation=series)
    _ = result.bse
    return -2 * result.llf


def main() -> None:
    """Print the times."""
    criterion, ours = fit(data := panel(5000)), median_seconds(partial(fit, data))
    print(f"5,000 subjects: {ours:.3g} s")
    if "lme4" in installed_packages():
        with tempfile.TemporaryDirectory() as folder:
            data.to_csv(table := Path(folder, "table.csv"))
            command = ["Rscript", ROOT / "benchmarks" / "serial.R", table]
            theirs, reached = map(float, subprocess.check_output(command).split())
        gap = f"criterion gap {reached - criterion:.1e}"
        print(f"  nlme: {theirs:.3g} s, ratio {theirs / ours:.1f}, target 20, {gap}")
    for subjects in (10_000, 30_000, 100_000):
        shuffled = panel(subjects).sample(frac=1, random_state=0)
        elapsed = median_seconds(partial(fit, shuffled))
        each = 1e6 * elapsed / len(shuffled)
        print(f"{len(shuffled):,} unsorted rows: {elapsed:.3g} s, {each:.2f} µs a row")


if __name__ == "__main__":
    os.environ.update(environment(1))
    with threadpool_limits(1):
        main()
