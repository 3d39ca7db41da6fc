"""A progress line for jobs that turn out to be long."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

_QUIET_SECONDS = 2.0

Result = TypeVar("Result")


def _someone_is_watching() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(
    what: str, total: int | None = None, *, long: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Give a function to call with the number of steps just done and a remark.

    A job that is known to be ``long`` shows its line before the first step.
    """
    started, done = time.monotonic(), 0
    bars: list[tqdm] = []

    def advance(steps: int, remark: str) -> None:
        nonlocal done
        done += steps
        # Making a bar costs more than a small fit's iteration, so it waits until it is needed.
        if bars:
            bars[0].set_postfix_str(remark, refresh=False)
            bars[0].update(steps)
        elif (long or time.monotonic() - started >= _QUIET_SECONDS) and _someone_is_watching():
            bars.append(tqdm(desc=what, total=total, initial=done, postfix=remark, leave=False))

    try:
        advance(0, "")
        yield advance
    finally:
        for bar in bars:
            bar.close()


def in_parallel(
    what: str, task: Callable[[Any], Result], jobs: Iterable[Any], sizes: Sequence[int], n_jobs: int
) -> list[Result]:
    """Run a task on each job through joblib, with each job's size as its share of the progress."""
    # joblib takes a tenth of a second to import, which a plain fit should not pay.
    from joblib import Parallel, delayed

    results = []
    with progress(what, sum(sizes)) as advance:
        finished = Parallel(n_jobs, return_as="generator")(delayed(task)(job) for job in jobs)
        for result, size in zip(finished, sizes, strict=True):
            results.append(result)
            advance(size, "")
    return results
