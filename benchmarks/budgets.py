"""mlmshrink against its own budgets: result methods, threads, start-up, growth and memory."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import median_seconds, seconds
from benchmarks.processes import ROOT, environment, measure
from benchmarks.workloads import WORKLOADS
from mlmshrink.engine.sparse.pattern import analyse

_FIRST_FIT = """
import numpy as np, mlmshrink
rng = np.random.default_rng(0)
data = dict(y=rng.normal(size=900), x=rng.normal(size=900))
data.update(a=rng.integers(200, size=900), b=rng.integers(100, size=900))
mlmshrink.lmer("y ~ x + {}", data).summary()
"""

# What was measured, its value, and the most that it may be.
Line = tuple[str, float, float]


def _data(name: str, options: argparse.Namespace, scale: float = 1) -> pd.DataFrame:
    return WORKLOADS[name].make(np.random.default_rng(options.seed), options.scale * scale)


def _measure(name: str, data: pd.DataFrame, threads: int | None = 1) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        result = measure("mlmshrink", WORKLOADS[name], data, Path(folder), 600, threads)
    return result.seconds, result.memory


def methods(options: argparse.Namespace) -> Iterator[Line]:
    """Seconds of each method's first call. It may double the fit's time, or add 10 ms."""
    for name in options.workloads:
        with threadpool_limits(1):
            yield from _methods(name, _data(name, options))


def _methods(name: str, data: pd.DataFrame) -> Iterator[Line]:
    fit = partial(mlm.lmer, WORKLOADS[name].formula, data)
    solution = fit()._fit.solution
    fitting, factor = median_seconds(fit), next(iter(fit().cov_re))
    gradient = median_seconds(
        lambda: solution.criterion.at(solution.optimum.lambdas[None]).moments(), 0.3
    )
    calls: dict[str, Callable[[mlm.LinearMixedResults], object]] = {
        "ranef": lambda result: result.ranef(),
        "icc": lambda result: result.icc(),
        "shrinkage": lambda result: result.shrinkage(factor),
        "fittedvalues": lambda result: result.fittedvalues,
        "predict": lambda result: result.predict(data),
        "summary": lambda result: str(result.summary()),
    }
    for method, call in calls.items():
        times = [seconds(partial(call, fit())) for _ in range(3 if fitting < 1 else 1)]
        extra = gradient * solution.layout.n_parameters * (method == "summary")
        yield f"{name}: {method}", statistics.median(times), max(fitting, 0.01) + extra


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def threads(options: argparse.Namespace) -> Iterator[Line]:
    """The time with default threads over that with one, on an idle and on a busy machine."""

    def slowdown(name: str, data: pd.DataFrame) -> float:
        return _measure(name, data, None)[0] / _measure(name, data)[0]

    for name in options.workloads:
        data = _data(name, options)
        yield f"{name}: idle", slowdown(name, data), 1 / 1.4 if name == "ratings" else 1.2
        with _busy_core():
            yield f"{name}: one core busy", slowdown(name, data), 1.2


def startup(options: argparse.Namespace) -> Iterator[Line]:
    """Seconds of a process that imports and fits: the first, and later ones beyond statsmodels."""

    def process(code: str, cache: str) -> None:
        settings = environment(None) | {"NUMBA_CACHE_DIR": cache}
        subprocess.run(
            [sys.executable, "-c", code], cwd=ROOT, env=settings, check=True, capture_output=True
        )

    for random in ("(x | a)", "(x | a) + (1 | b)"):
        with tempfile.TemporaryDirectory() as cache:
            fit = partial(process, _FIRST_FIT.format(random), cache)
            yield f"{random}: first process", seconds(fit), 10
            baseline = median_seconds(partial(process, "import statsmodels.api", cache), 5)
            yield f"{random}: later ones, extra", median_seconds(fit, 5) - baseline, 1


def growth(options: argparse.Namespace) -> Iterator[Line]:
    """The time with ten times the rows and groups over that without."""
    for name in ("growth", "three_level"):
        times = [_measure(name, _data(name, options, scale))[0] for scale in (0.1, 1, 10)]
        yield f"{name}: from a tenth", times[1] / times[0], 12
        yield f"{name}: to tenfold", times[2] / times[1], 12


def memory(options: argparse.Namespace) -> Iterator[Line]:
    """Peak MB above the input: at most 4 × [Z X y]'s columns, twice the factor, and 50 MB."""
    for name in options.workloads:
        data = _data(name, options)
        problem = mlm.LinearMixedModel(WORKLOADS[name].formula, data).prepared.problem
        layout, pattern = problem.layout, analyse(problem.layout, problem.products.edges)
        columns = problem.nobs * (len(problem.kept) + 1 + layout.n_columns)
        factor = layout.levels[pattern.leaf] * layout.widths[pattern.leaf] ** 2
        if pattern.core is not None:
            factor += pattern.core.coupling_size + pattern.core.supernodes.size
        yield name, _measure(name, data)[1] / 1e6, 8 * (4 * columns + 2 * factor) / 1e6 + 50


def main() -> None:
    """Print each measurement beside its budget."""
    checks = {check.__name__: check for check in (methods, threads, startup, growth, memory)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budgets", description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    linear = [name for name, workload in WORKLOADS.items() if workload.family == "gaussian"]
    parser.add_argument("--workloads", nargs="+", choices=linear, default=linear)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    for name in options.checks:
        print(f"\n{checks[name].__doc__}")
        for what, value, most in checks[name](options):
            print(
                f"  {what:<40}{value:10.3g}  of {most:<8.3g}{'' if value <= most else 'OVER'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
