"""Genomic and pedigree models beside rrBLUP and lme4, and multiple membership, on one thread."""

import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import median_seconds
from benchmarks.processes import ROOT, environment
from benchmarks.workloads import draw

# A peer is stopped after so many times our time, which is past the target.
PATIENCE = 12


def timed(function: Any, *arguments: Any, **options: Any) -> tuple[float, Any]:
    """The seconds of one call, and its result."""
    start = perf_counter()
    result = function(*arguments, **options)
    return perf_counter() - start, result


def beside(peer: str, task: str, data: pd.DataFrame, ours: float, matrix: Any = None) -> None:
    """Print the peer's time and its genetic variance."""
    check = ["Rscript", "-e", f"library({peer})"]
    if not shutil.which("Rscript") or subprocess.run(check, capture_output=True).returncode:
        return
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder, "table.csv"))
        if matrix is not None:
            matrix.tofile(Path(folder, "K.bin"))
        command = ["Rscript", ROOT / "benchmarks" / "related.R", task, folder]
        try:
            output = subprocess.check_output(command, timeout=PATIENCE * ours + 5)
        except subprocess.TimeoutExpired:
            print(f"  {peer}: stopped, ratio over {PATIENCE}")
            return
    theirs, variance = map(float, output.split())
    print(f"  {peer}: {theirs:.3g} s, ratio {theirs / ours:.1f}, variance {variance:.4f}")


def genomic(lines: int = 3000, markers: int = 2000, responses: int = 50) -> None:
    """A singular K with one row for each line."""
    rng = np.random.default_rng(1)
    codes = rng.binomial(2, 0.3, (lines, markers))
    codes = (codes - codes.mean(axis=0)) / codes.std() / markers**0.5
    matrix, x = codes @ codes.T, rng.normal(size=(lines, 1))
    ys = x + codes @ rng.normal(size=(markers, responses)) + rng.normal(size=(lines, responses))
    data = pd.DataFrame({"y": ys[:, 0], "x": x[:, 0], "id": range(lines)})
    given = {"id": pd.DataFrame(matrix)}
    mlm.lmer("y ~ x + (1 | id)", data[:50], level_cov={"id": given["id"].iloc[:50, :50]})
    once, _ = timed(linalg.eigh, matrix, driver="evd")
    ours, fit = timed(mlm.lmer, "y ~ x + (1 | id)", data, level_cov=given)
    print(f"{lines:,} lines: {ours:.3g} s, variance {fit.cov_re['id'].iloc[0, 0]:.4f}")
    print(f"  {ours / once:.2f} eigendecompositions, target 1.5; target beside rrBLUP 2")
    beside("rrBLUP", "genomic", data, ours, matrix)
    many, _ = timed(mlm.lmer_many, "~ x + (1 | id)", data, ys, level_cov=given)
    print(f"  {responses} responses: {many:.3g} s, {many / once:.2f} eigendecompositions")


def herd(each: int, sires: int, generations: int = 10) -> pd.DataFrame:
    """Each generation has a few of the last one's males for sires, and any of its females."""
    rng, count = np.random.default_rng(2), each * generations
    parents, genes = np.zeros((2, count), int), rng.normal(size=count)
    for first in range(each, count, each):
        born = slice(first, first + each)
        chosen = rng.integers([[0], [each // 2]], [[sires], [each]], (2, each)) + first - each
        parents[:, born], genes[born] = chosen + 1, genes[chosen].mean(0) + genes[born] * 0.5**0.5
    x = rng.normal(size=count)
    columns = {"id": np.arange(count) + 1, "sire": parents[0], "dam": parents[1], "x": x}
    return pd.DataFrame(columns | {"y": x + genes + 1.5 * rng.normal(size=count)})


def animal_model(data: pd.DataFrame) -> Any:
    """From the table of parents to breeding values."""
    fit = mlm.lmer("y ~ x + (1 | id)", data, level_cov={"id": mlm.Pedigree(data)})
    fit.ranef()
    return fit


def animals(each: int = 10_000, sires: int = 100) -> None:
    """One record for each animal of ten generations."""
    animal_model(herd(100, 5))
    ours, fit = timed(animal_model, data := herd(each, sires))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{len(data):,} animals: {ours:.3g} s, variance {fit.cov_re['id'].iloc[0, 0]:.4f}")
    print(f"  {peak:.2f} GB, target 2; target beside lme4 10")
    beside("lme4", "animals", data.assign(F=mlm.Pedigree(data).inbreeding.to_numpy()), ours)


def members(rows: int = 200_000, schools: int = 1000, areas: int = 2000) -> None:
    """A fifth of the pupils have a second school, and areas are crossed with schools."""
    rng = np.random.default_rng(3)
    (first, second), area = rng.integers(schools, size=(2, rows)), rng.integers(areas, size=rows)
    moved, x, effects = rng.random(rows) < 0.2, rng.normal(size=rows), rng.normal(size=schools)
    y = np.where(moved, (effects[first] + effects[second]) / 2, effects[first])
    data = pd.DataFrame({"first": first, "second": np.where(moved, second, np.nan), "area": area})
    data = data.assign(x=x, y=y + x + draw(rng, area, 0.5) + rng.normal(size=rows))
    crossed, shared = (
        median_seconds(lambda f=f: mlm.lmer(f"y ~ x + (1 | {f}) + (1 | area)", data).bse)
        for f in ("first", "mm(first, second)")
    )
    print(f"{rows:,} pupils: {shared:.3g} s, {shared / crossed:.2f} crossed fits, target 3")


if __name__ == "__main__":
    os.environ.update(environment(1))
    with threadpool_limits(1):
        animals()
        members()
        genomic()
