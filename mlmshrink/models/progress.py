"""A progress line for fits that turn out to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_SECONDS = 2.0


def _someone_is_watching() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def iteration_progress() -> Iterator[Callable[[float], None]]:
    """Give a function to call with the criterion after each iteration."""
    started, iterations = time.monotonic(), 0
    bars: list[tqdm] = []

    def report(criterion: float) -> None:
        nonlocal iterations
        iterations += 1
        elapsed = time.monotonic() - started
        # Making a bar costs more than a small fit's iteration, so it waits until it is needed.
        if not bars and elapsed >= _QUIET_SECONDS and _someone_is_watching():
            bars.append(tqdm(bar_format="{desc}", leave=False))
        for bar in bars:
            bar.set_description_str(
                f"Fitting: iteration {iterations}, criterion {criterion:.4f}, {elapsed:.0f} s"
            )

    try:
        yield report
    finally:
        for bar in bars:
            bar.close()
