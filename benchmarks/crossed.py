"""Two large crossed factors: the iterative solver beside the direct one and beside GPBoost.

Without arguments it runs a million rows. ``--huge`` runs ten million. All fits are by maximum
likelihood, since GPBoost has no REML. Where it runs out of time, its ratio is a lower bound.
"""

import argparse
import multiprocessing
import os
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import median_seconds, seconds, watch_memory
from benchmarks.workloads import draw

FORMULA = "y ~ x + (1 | user) + (1 | item)"
MILLION, HUGE = (1_000_000, 40_000, 8_000), (10_000_000, 200_000, 80_000)
# The seconds after which GPBoost is stopped.
PATIENCE = {MILLION: 40, HUGE: 100}


class Estimates(NamedTuple):
    """The two coefficients and the sds of users, items and rows; the first two's errors; -2ℓ."""

    values: np.ndarray
    bse: np.ndarray
    criterion: float


def ratings(rows: int, users: int, items: int, seed: int = 2) -> pd.DataFrame:
    """Each row is a random user's rating of a random item."""
    rng = np.random.default_rng(seed)
    user, item, x = (
        rng.integers(users, size=rows),
        rng.integers(items, size=rows),
        rng.normal(size=rows),
    )
    y = 1 + x + draw(rng, user, 1) + draw(rng, item, 0.5) + rng.normal(size=rows)
    return pd.DataFrame({"y": y, "x": x, "user": user, "item": item})


def ours(data: pd.DataFrame, solver: str = "auto") -> Estimates:
    """To estimates with standard errors."""
    fit = mlm.lmer(FORMULA, data, reml=False, solver=solver)
    sds = fit.variance_components()["sd"]
    return Estimates(np.r_[fit.params, sds], fit.bse.to_numpy(), -2 * fit.llf)


def gpboost(data: pd.DataFrame) -> Estimates:
    """The same, with its iterative methods at their defaults."""
    from gpboost import GPModel

    groups = data[["user", "item"]].to_numpy()
    model = GPModel(group_data=groups, matrix_inversion_method="iterative", num_parallel_threads=1)
    model.fit(data["y"].to_numpy(), np.c_[np.ones(len(data)), data["x"]])
    beta, bse = model.get_coef(std_err=True, format_pandas=False)
    sds = np.roll(np.sqrt(model.get_cov_pars(format_pandas=False)), -1)
    return Estimates(np.r_[beta, sds], bse, 2 * model.get_current_neg_log_likelihood())


def distance(found: Estimates, exact: Estimates, size: tuple[int, int, int]) -> str:
    """The largest gaps, with each sd's standard error as in a balanced design."""
    (rows, users, items), sds = size, exact.values[2:]
    of_means = sds**2 + sds[2] ** 2 * np.array([users, items, 0]) / rows
    errors = np.r_[exact.bse, of_means / sds / np.sqrt(2 * np.array([users, items, rows]))]
    return (
        f"estimates {np.abs((found.values - exact.values) / errors).max():.1e} SE, "
        f"their errors {np.abs(found.bse / exact.bse - 1).max():.1e}, "
        f"criterion {found.criterion - exact.criterion:+.2g}"
    )


def timed(fit: partial[Estimates]) -> tuple[float, Estimates]:
    """One call's time and result."""
    results: list[Estimates] = []
    return seconds(lambda: results.append(fit())), results[0]


def refusal(data: pd.DataFrame) -> str:
    """Ask for the direct solver, where it has no room."""
    start = perf_counter()
    try:
        ours(data, "direct")
    except ValueError as error:
        return f"refused in {perf_counter() - start:.2g} s, target 10: {error}"
    return f"not refused, and took {perf_counter() - start:.3g} s"


def send_gpboost(size: tuple[int, int, int], pipe: Connection) -> None:
    """Say when the fit begins, and then send its time and result."""
    data = ratings(*size)
    gpboost(ratings(2000, 200, 50))
    pipe.send("begun")
    with threadpool_limits(1):
        pipe.send(timed(partial(gpboost, data)))


def gpboost_in_time(size: tuple[int, int, int]) -> tuple[float, Estimates | None]:
    """In a process of its own, since compiled code cannot be interrupted."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_gpboost, args=(size, sender))
    process.start()
    sender.close()
    try:
        receiver.recv()
        return receiver.recv() if receiver.poll(PATIENCE[size]) else (PATIENCE[size], None)
    finally:
        process.kill()
        process.join()


def main(huge: bool) -> None:
    """Print the times, and the distances from the exact estimates."""
    size, warm = HUGE if huge else MILLION, ratings(20_000, 2_000, 500)
    ours(warm, "iterative"), ours(warm, "direct")
    data, tenth = ratings(*size), ratings(*(count // 10 for count in size))
    with threadpool_limits(1):
        peak = watch_memory()
        found = ours(data)
        print("{:,} rows, {:,} × {:,} levels".format(*size), f"in {peak() / 1e9:.2f} GB more")
        elapsed = median_seconds(partial(ours, data), 4)
        growth = elapsed / median_seconds(partial(ours, tenth, "iterative"))
        print(f"  iterative: {elapsed:.3g} s, {growth:.1f} times a tenth of the design, target 15")
        if huge:
            reference, name = found, "ours"
            print(f"  direct: {refusal(data)}")
        else:
            (direct, reference), name = timed(partial(ours, data, "direct")), "exact"
            print(f"  direct: {direct:.3g} s, ratio {direct / elapsed:.1f}, target 10")
            print(f"  iterative from exact: {distance(found, reference, size)}")
    if (os.cpu_count() or 1) > 1:
        with threadpool_limits(2):
            both = median_seconds(partial(ours, data), 4)
        print(f"  two threads: {both:.3g} s, ratio {elapsed / both:.2f}, target 1.5")
    del data, tenth
    if find_spec("gpboost"):
        theirs, estimates = gpboost_in_time(size)
        over = "" if estimates else "over "
        print(f"  GPBoost: {over}{theirs:.3g} s, ratio {over}{theirs / elapsed:.1f}, target 3")
        if estimates:
            print(f"  GPBoost from {name}: {distance(estimates, reference, size)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--huge", action="store_true")
    main(parser.parse_args().huge)
