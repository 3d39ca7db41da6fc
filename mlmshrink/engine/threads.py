"""One BLAS thread, and our own tasks on the cores that BLAS would have used.

BLAS's threads spin at barriers, which is many times slower than one thread when a core is
busy. Tasks that wait in a queue never are.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from threadpoolctl import ThreadpoolController


class _Library:
    """The limit on one BLAS library's threads."""

    def __init__(self, controller: Any) -> None:
        self.get = controller.get_num_threads
        # From 3.8, the public setter gives OpenBLAS to the first thread that calls it, and ignores
        # the others. We must neither take it from the user nor be ignored when we restore it.
        self.set = getattr(controller, "_real_set_num_threads", controller.set_num_threads)

    @cached_property
    def is_shared(self) -> bool:
        """Whether all threads have one limit. Finding out lowers it, so it must be above one.

        That depends on the library, its build, the system and threadpoolctl's version.
        """
        other = threading.Thread(target=self.set, args=(1,))
        other.start()
        other.join()
        return self.get() == 1


class _Thread(threading.local):
    """How deep a thread is in `single_threaded_blas`, its own limits, and its pool."""

    def __init__(self) -> None:
        self.depth = 0
        self.limits: dict[_Library, int] = {}
        self.pool: ThreadPoolExecutor | None = None


_lock = threading.Lock()
_thread = _Thread()
_threads_inside: set[int] = set()
_shared_limits: dict[_Library, int] = {}


@cache
def _libraries() -> list[_Library]:
    return list(map(_Library, ThreadpoolController().select(user_api="blas").lib_controllers))


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. Where threads share the limit, the last one out restores it."""
    _thread.depth += 1
    try:
        if _thread.depth == 1:
            _lower()
        yield
    finally:
        _thread.depth -= 1
        if _thread.depth == 0:
            _restore()
            if _thread.pool is not None:
                pool, _thread.pool = _thread.pool, None
                pool.shutdown()


def _lower() -> None:
    with _lock:
        _threads_inside.add(threading.get_ident())
        for library in _libraries():
            if (limit := library.get() or 1) > 1:
                (_shared_limits if library.is_shared else _thread.limits)[library] = limit
                library.set(1)


def _restore() -> None:
    with _lock:
        _threads_inside.discard(threading.get_ident())
        for limits in (_thread.limits, {} if _threads_inside else _shared_limits):
            while limits:
                library, limit = limits.popitem()
                # Any other value is one that the user has set in the meantime.
                if library.get() == 1:
                    library.set(limit)


def workers() -> int:
    """The threads that the user's settings gave BLAS, before `single_threaded_blas`."""
    limits = _shared_limits | _thread.limits
    return min((limits.get(library, 1) for library in _libraries()), default=1)


def run_tasks(task: Callable[[int], object], count: int) -> None:
    """Call ``task(0)`` to ``task(count - 1)``, side by side where there are cores for it."""
    if count == 1 or workers() == 1:
        for number in range(count):
            task(number)
        return
    numbers = iter(range(count))

    @single_threaded_blas()
    def work() -> None:
        for number in numbers:
            task(number)

    with single_threaded_blas():
        _thread.pool = _thread.pool or ThreadPoolExecutor(workers() - 1)
        others = [_thread.pool.submit(work) for _ in range(min(workers(), count) - 1)]
        try:
            work()
        finally:
            # After Ctrl-C no more tasks begin. And nobody waits for a thread that got no core.
            list(numbers)
            for other in others:
                if not other.cancel():
                    other.result()
