"""Small trials with heavy dropout beside mmrm. It fails wherever mmrm does better."""

import argparse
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
from benchmarks.stress import BETTER, WORSE, criteria

SERIES = {"time": "visit", "within": "subject"}
TERMS: dict[str, dict[str, Any]] = {
    "us(visit | subject)": {"correlation": mlm.Unstructured(**SERIES)},
    "us(visit | arm / subject)": {"correlation": mlm.Unstructured(**SERIES, by="arm")},
    "toep(visit | subject)": {"correlation": mlm.Toeplitz(**SERIES)},
    "toeph(visit | subject)": {"correlation": mlm.Toeplitz(**SERIES), "variance_by": "visit"},
    "csh(visit | subject)": {"correlation": mlm.CompoundSymmetry(**SERIES), "variance_by": "visit"},
    "ar1h(visit | subject)": {"correlation": mlm.AR1(**SERIES), "variance_by": "visit"},
}


def trial(seed: int) -> tuple[pd.DataFrame, str, bool]:
    """From 12 to 60 subjects and 3 to 8 visits. Up to 70% drop out, the worse off sooner."""
    rng = np.random.default_rng([seed, 18])
    subjects, visits = int(12 * 5 ** rng.random()), rng.integers(3, 9)
    lags, shared = np.abs(np.subtract.outer(*[np.arange(visits)] * 2)), rng.uniform(0, 0.8)
    root = np.linalg.cholesky(shared + (1 - shared) * rng.uniform(-0.3, 0.97) ** lags)
    y = rng.normal(size=(subjects, visits)) @ root.T
    risk = y[:, :-1] + rng.normal(size=(subjects, visits - 1))
    leaves = risk > np.quantile(risk, rng.uniform(0.3, 0.9) ** (1 / (visits - 1)))
    stays = np.c_[np.ones(subjects, bool), ~np.logical_or.accumulate(leaves, axis=1)]
    stays[:, 1:] &= rng.random(leaves.shape) > rng.choice([0, 0.15])
    subject, visit = np.nonzero(stays)
    base, sds = rng.normal(size=subjects)[subject], np.exp(rng.normal(0.1, 0.2, visits).cumsum())
    data = pd.DataFrame({"subject": subject, "visit": visit, "arm": subject % 2, "base": base})
    data["y"] = (y * sds)[stays] + base + 0.3 * visit * data["arm"]
    return data, rng.choice(list(TERMS), p=[0.5, *[0.1] * 5]), bool(rng.random() < 0.8)


def ours(data: pd.DataFrame, term: str, reml: bool) -> dict[str, Any]:
    """The outcome of one fit. Anything but a plain ValueError is a crash, and stops the run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        warnings.simplefilter("error", RuntimeWarning)
        try:
            fit = mlm.lmer("y ~ base + factor(arm) * factor(visit)", data, reml=reml, **TERMS[term])
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            return {"refused": str(error)[:60]}
        table = fit.coef_table(ddf="kenward-roger" if reml else None)
    outcome = {"converged": fit.converged, "singular": fit.singular}
    return outcome | {"criterion": -2 * fit.llf, "finite": bool(np.isfinite(table).all(axis=None))}


def main() -> None:
    """Print the counts by structure, and the trials that fail."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trial_stress", description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.trials):
            data, term, reml = trial(seed)
            data.to_csv(Path(folder, f"{seed}.csv"))
            rows[seed] = {"term": term, "reml": reml, "refused": ""} | ours(data, term, reml)
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("seed")
        table.to_csv(Path(folder, "trials.csv"))
        command = ["Rscript", ROOT / "benchmarks" / "trial_stress.R", folder]
        table["mmrm"] = criteria(subprocess.check_output(command, text=True))
    gap, converged = table["criterion"] - table["mmrm"], table["converged"].eq(True)
    flags = pd.DataFrame({
        "trials": True, "refused": table["refused"] != "", "converged": converged,
        "singular": table["singular"].eq(True), "mmrm converged": table["mmrm"].notna(),
        "better": gap < -BETTER, "worse": gap > WORSE,
        "only mmrm": table["mmrm"].notna() & ~converged,
        "not finite": converged & table["finite"].eq(False),
    })  # fmt: skip
    print(flags.groupby(table["term"]).sum().T.assign(all=lambda t: t.sum(axis=1)).T.to_string())
    if (failed := flags[["worse", "only mmrm", "not finite"]].any(axis=1)).any():
        print(table[failed].to_string())
    sys.exit(int(failed.any()))


if __name__ == "__main__":
    main()
