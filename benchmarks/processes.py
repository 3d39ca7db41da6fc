"""Running a measurement in a process of its own."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from benchmarks.fitters import FITTERS
from benchmarks.workloads import Workload

ROOT = Path(__file__).resolve().parents[1]
_THREAD_SETTINGS = ("OMP", "OPENBLAS", "MKL", "RAYON", "NUMBA")


class Measurement(NamedTuple):
    """One package on one workload. Without an answer, ``failure`` says why."""

    seconds: float = float("nan")
    memory: float = float("nan")
    criterion: float = float("nan")
    failure: str = ""


def environment(threads: int | None) -> dict[str, str]:
    """The environment with a number of threads, or with each library's default."""
    names = [f"{library}_NUM_THREADS" for library in _THREAD_SETTINGS]
    others = {name: value for name, value in os.environ.items() if name not in names}
    return others if threads is None else others | dict.fromkeys(names, str(threads))


def installed_packages() -> list[str]:
    """The packages that can be measured here."""
    has_lme4 = shutil.which("Rscript") and not (
        subprocess.run(["Rscript", "-e", "library(lme4)"], capture_output=True).returncode
    )
    return [name for name in FITTERS if find_spec(name)] + ["lme4"] * bool(has_lme4)


def measure(
    package: str,
    workload: Workload,
    data: pd.DataFrame,
    folder: Path,
    cap: float,
    threads: int | None = 1,
) -> Measurement:
    """Fit in a new process, which is stopped after ``cap`` seconds."""
    if package == "lme4":
        data.to_csv(table := folder / "table.csv", index=False)
        command = ["Rscript", str(ROOT / "benchmarks" / "lme4.R")]
    else:
        data.to_pickle(table := folder / "table.pkl")
        command = [sys.executable, "-m", "benchmarks.measure", package]
    try:
        run = subprocess.run(
            [*command, workload.formula, workload.family, str(table)],
            cwd=ROOT, env=environment(threads), timeout=cap, capture_output=True, text=True,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return Measurement(failure=f"over {cap:g} s")
    if run.returncode:
        return Measurement(
            failure=f"failed: {(run.stderr.strip().splitlines() or ['killed'])[-1][:60]}"
        )
    return Measurement(*map(float, run.stdout.split()[-3:]))
