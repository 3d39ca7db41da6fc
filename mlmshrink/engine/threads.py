"""One BLAS thread, and our own tasks on the cores that BLAS would have used.

BLAS's threads spin at barriers, which is many times slower than one thread when a core is
busy. Tasks that wait in a queue never are.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_depth = 0
_found: list[int] = []


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last caller out lifts it."""
    global _depth
    with _lock:
        if _depth == 0:
            _found[:] = [library.num_threads for library in _libraries()]
            for library in _libraries():
                library.set_num_threads(1)
        _depth += 1
    try:
        yield
    finally:
        with _lock:
            _depth -= 1
            if _depth == 0:
                for library, threads in zip(_libraries(), _found, strict=True):
                    library.set_num_threads(threads)


def workers() -> int:
    """The threads that the user's settings gave BLAS."""
    return min(_found, default=1)


def run_tasks(task: Callable[[int], object], count: int) -> None:
    """Call ``task(0)`` to ``task(count - 1)``, side by side where there are cores for it."""
    if count == 1 or workers() == 1:
        for number in range(count):
            task(number)
    else:
        with ThreadPoolExecutor(workers()) as pool:
            list(pool.map(task, range(count)))
