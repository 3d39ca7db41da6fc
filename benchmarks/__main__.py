"""Fit the workloads with mlmshrink and with each peer that is installed, on one thread."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.fitters import ONE_FACTOR_ONLY, has_one_factor
from benchmarks.processes import installed_packages, measure
from benchmarks.workloads import WORKLOADS

# A criterion that is higher by more than this is a worse optimum, and its time does not count.
WORSE = 1e-3


def run(name: str, packages: list[str], options: argparse.Namespace) -> pd.DataFrame:
    """A row for each package, with its time and criterion relative to mlmshrink's."""
    workload = WORKLOADS[name]
    data = workload.make(np.random.default_rng(options.seed), options.scale)
    able = [
        p
        for p in packages
        if p not in ONE_FACTOR_ONLY or has_one_factor(workload.formula, workload.family)
    ]
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(p, workload, data, Path(folder), options.cap) for p in able]
    table = pd.DataFrame(rows, pd.Index(able, name="package"))
    table["ratio"] = table["seconds"] / table.loc["mlmshrink", "seconds"]
    table["gap"] = table["criterion"] - table.loc["mlmshrink", "criterion"]
    return table


def verdict(name: str, table: pd.DataFrame, cap: float) -> dict[str, object]:
    """The comparison with the fastest peer that reached the optimum."""
    peers, target = table.drop("mlmshrink"), WORKLOADS[name].target
    exact = peers[peers["gap"] <= WORSE]
    if name == "sleepstudy":
        exact = exact[exact.index == "lme4"]
    row: dict[str, object] = {"workload": name, "seconds": table.loc["mlmshrink", "seconds"]}
    if exact.empty and peers["failure"].str.startswith("over").any():
        # Starting a process and reading its table take less than the five seconds allowed here.
        bound = (cap - 5) / table.loc["mlmshrink", "seconds"]
        met = "yes" if bound >= target else "unknown"
        return row | {"peer": "all over the cap", "ratio": bound, "target": target, "met": met}
    if exact.empty:
        return row | {"peer": "none", "target": target}
    ratio = exact["ratio"].min()
    rounding = 1e-6 + 1e-11 * abs(table.loc["mlmshrink", "criterion"])
    met = "yes" if ratio >= target and exact["gap"].min() > -rounding else "NO"
    peer = exact["ratio"].idxmin()
    return row | {"peer": peer, "ratio": ratio, "target": target, "met": met}


def main() -> None:
    """Print each workload's table as it finishes, and then the verdicts."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0, help="of the simulated workloads")
    parser.add_argument("--cap", type=float, default=60, help="seconds for each process")
    parser.add_argument("--peers", nargs="*", help="only these, of those installed")
    parser.add_argument("--chart", type=Path, help="draw the times to this file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    chosen = None if options.peers is None else {"mlmshrink", *options.peers}
    packages = [p for p in installed_packages() if chosen is None or p in chosen]

    tables = {}
    for name in options.workloads or WORKLOADS:
        tables[name] = table = run(name, packages, options)
        print(f"\n{name:<16}{'seconds':>10}{'peak MB':>9}{'ratio':>9}{'criterion gap':>15}")
        for package, row in table.iterrows():
            figures = f"{row.seconds:10.4g}{row.memory / 1e6:9.0f}{row.ratio:9.2f}{row.gap:15.1e}"
            note = "  worse optimum" * bool(row.gap > WORSE)
            print(
                f"  {package:<14}{'  ' + row.failure if row.failure else figures + note}",
                flush=True,
            )
    verdicts = pd.DataFrame([verdict(name, table, options.cap) for name, table in tables.items()])
    print(f"\n{verdicts.to_string(index=False, float_format='{:.3g}'.format, na_rep='')}")
    if options.chart:
        from benchmarks.chart import draw

        draw(tables, WORSE).savefig(options.chart, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main()
