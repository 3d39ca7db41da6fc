"""Awkward designs of every family beside R. It fails on a crash, a NaN or a worse optimum."""

import argparse
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mlmshrink as mlm
from benchmarks.processes import ROOT

sys.path.append(str(ROOT / "tests"))
DESIGNS = runpy.run_path(str(ROOT / "tests" / "designs.py"))
WORSE, BETTER = 1e-4, 1e-3


def design(seed: int, families: bool) -> tuple[str, pd.DataFrame, dict[str, Any]]:
    """Half are linear, unless of all ``families``. A third have gaps, and a tenth are large."""
    rng, size = np.random.default_rng([seed, 3]), 5 if seed % 10 == 9 else 1
    if rng.random() < 0.5 and not families:
        formula, data = DESIGNS["awkward"](seed, size)
        options = {"reml": bool(rng.random() < 0.6), "weights": "w"}
    else:
        formula, data, options = DESIGNS["awkward_family" if families else "awkward_counts"](
            seed, size
        )
        options["nagq"] = 1
    if seed % 3 == 0:
        for name in ("x", "a"):
            data[name] = data[name].mask(rng.random(len(data)) < 0.05)
    return formula, data, options


def ours(formula: str, data: pd.DataFrame, options: dict[str, Any]) -> dict[str, Any]:
    """The outcome of one fit. A refusal is a plain ValueError, and anything else is a crash."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            fit = (mlm.glmer if "family" in options else mlm.lmer)(formula, data, **options)
            tables = [
                fit.coef_table()[["estimate", "se", "p"]],
                fit.icc()["share"],
                *fit.ranef().values(),
            ]
            str(fit.summary())
        except Exception as error:
            return {"refused" if type(error) is ValueError else "crashed": True}
    # The summary names each coefficient that is best at infinity.
    flagged = bool("family" in options and fit.separated) or any(
        warning.category is UserWarning for warning in said
    )
    finite = all(np.isfinite(table).all(axis=None) for table in tables) and np.isfinite(fit.llf)
    return {
        "criterion": -2 * fit.llf,
        "singular": fit.singular,
        "not converged": not fit.converged,
        "separated": any("Separation" in str(warning.message) for warning in said),
        "unflagged NaN": not (finite or flagged),
        "stray warning": any(warning.category is RuntimeWarning for warning in said),
    }


def criteria(printed: str) -> pd.Series:
    """By seed, those that R has printed."""
    lines = (line.split() for line in printed.splitlines() if line.startswith("criterion"))
    found = pd.Series({int(seed): float(value.replace("NA", "nan")) for _, seed, value in lines})
    # glmmTMB can end on a spike of Laplace's approximation, at -1e24.
    return found.where(found > -1e10)


def _with_total(counts: pd.DataFrame) -> str:
    return pd.concat([counts, counts.sum().to_frame("all").T]).to_string()


def main() -> None:
    """Print the counts by family, and the designs that fail."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--designs", type=int, default=2400)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--families", action="store_true", help="beside glmmTMB and clmm")
    arguments, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.designs):
            formula, data, options = design(seed, arguments.families)
            # R gets x in moderate units, so that they do not make its optimum easy to beat.
            unit = data["x"].std()
            data.assign(x=data["x"] / unit).to_csv(Path(folder, f"{seed}.csv"))
            shift = 2 * np.log(unit) * options.get("reml", False)
            rows[seed] = {"formula": formula, "family": "linear", "shift": shift}
            rows[seed] |= {"link": "", "zero": "~ 0", "dispersion": "~ 1"}
            rows[seed] |= options | ours(formula, data, options)
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("seed")
        table.to_csv(Path(folder, "designs.csv"))
        printed = subprocess.check_output(
            ["Rscript", ROOT / "benchmarks" / "stress.R", folder], text=True
        )
    gap = table["criterion"] - criteria(printed) - table["shift"]

    faults = ["crashed", "unflagged NaN", "stray warning", "worse"]
    flags = table.reindex(
        columns=["refused", "singular", "separated", "not converged", *faults[:3]]
    ).eq(True)
    flags = flags.assign(
        compared=gap.notna(), better=gap < -BETTER, worse=(gap > WORSE) & ~flags["not converged"]
    )
    print(flags.assign(designs=1).groupby(table["family"]).sum().pipe(_with_total))
    if (failed := flags[faults].any(axis=1)).any():
        print(
            table.assign(gap=gap)
            .join(flags[["worse"]])[failed]
            .dropna(axis=1, how="all")
            .to_string()
        )
    sys.exit(int(failed.any()))


if __name__ == "__main__":
    main()
