"""Timing one call and its peak memory. Run as a module, it measures one package on one table."""

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.fitters import FITTERS

_STATUS = Path("/proc/self/status")


def seconds(call: Callable[[], object]) -> float:
    """The time of one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], budget: float = 2.0) -> float:
    """The median time of as many calls as the budget allows, and of at least one."""
    times = [seconds(call)]
    while sum(times) < budget:
        times.append(seconds(call))
    return statistics.median(times)


def _resident(field: str) -> float:
    line = next(line for line in _STATUS.read_text().splitlines() if line.startswith(field))
    return float(line.split()[1]) * 1024


def watch_memory() -> Callable[[], float]:
    """Give a function for the peak bytes since now. Only Linux tells, and elsewhere it is NaN."""
    if not _STATUS.exists():
        return lambda: np.nan
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    return lambda: _resident("VmHWM") - before


def warm_up(package: str, family: str) -> None:
    """Load the package and its compiled code, on a table too small to leave memory behind."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.integers(80, size=600) for name in "ab"})
    data["y"] = rng.normal(size=600) + np.sin(data["a"]) + np.cos(data["b"])
    data["y"] = data["y"] if family == "gaussian" else (data["y"] > 0).astype(int)
    crossed = " + (1 | b)" * (package == "mlmshrink")
    FITTERS[package](f"y ~ 1 + (1 | a){crossed}", family, data)()


def main(package: str, formula: str, family: str, table: str) -> None:
    """Print the seconds, the peak bytes and the criterion."""
    warnings.simplefilter("ignore")
    warm_up(package, family)
    fit, results = FITTERS[package](formula, family, pd.read_pickle(table)), []
    peak = watch_memory()
    elapsed = seconds(lambda: results.append(fit()))
    memory = peak()
    print(median_seconds(fit) if elapsed < 5 else elapsed, memory, float(results[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
