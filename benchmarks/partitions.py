"""Up to 50 million rows from Parquet, on two workers with 2 GB each."""

import resource
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

import mlmshrink as mlm

FORMULA = "y ~ t + x + (1 + t | subject)"
PARTITION, PARTITIONS, ROWS_A_GROUP = 1_000_000, (5, 15, 50), 100


def write(folder: Path, partitions: int) -> None:
    """Rows in no order, so that each partition holds a part of most groups."""
    rng = np.random.default_rng(2)
    groups = partitions * PARTITION // ROWS_A_GROUP
    intercepts, slopes = rng.normal(0, [[2], [0.3]], (2, groups))
    for number in range(partitions):
        subject, t = rng.integers(groups, size=PARTITION), rng.uniform(0, 10, PARTITION)
        x, noise = rng.normal(size=(2, PARTITION))
        y = 10 + x + intercepts[subject] + (0.5 + slopes[subject]) * t + noise
        table = pd.DataFrame({"y": y, "t": t, "x": x, "subject": subject})
        table.to_parquet(folder / f"{number:03}.parquet")


def peak_megabytes() -> float:
    """That of this process so far, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    """Print the time and the peak memory at each size."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "2GB"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as own, Client(own) as client:
        for partitions in (1, *PARTITIONS):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), partitions)
                start = time.perf_counter()
                fit = mlm.lmer(FORMULA, dd.read_parquet(folder))
                elapsed = time.perf_counter() - start
            # The first run only loads the code.
            if partitions > 1:
                print(
                    f"{fit.nobs:,} rows, {len(fit.ranef()['subject']):,} groups: {elapsed:.1f} s, "
                    f"{1e6 * elapsed / fit.nobs:.2f} µs a row; peak MB of a worker "
                    f"{max(client.run(peak_megabytes).values()):,.0f}, "
                    f"of the driver {peak_megabytes():,.0f}"
                )


if __name__ == "__main__":
    main()
