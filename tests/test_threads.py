"""BLAS's limits, as the user set them, around fits in threads."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from mlmshrink.engine import threads

# A process of its own, since threadpoolctl remembers which thread has set a limit.
PRELUDE = """
import threading
from concurrent.futures import ThreadPoolExecutor
import mlmshrink as mlm
from designs import crossed
from mlmshrink.engine.threads import run_tasks, single_threaded_blas, workers
from threadpoolctl import ThreadpoolController, threadpool_limits

blas = ThreadpoolController().select(user_api="blas")
if not blas.lib_controllers:
    raise SystemExit(5)

def limits():
    return {library["num_threads"] for library in blas.info()}

def fit(seed):
    return mlm.lmer("y ~ x + (x | a) + (1 | b)", crossed(seed)).llf

def limited(count):
    with threadpool_limits(count):
        return limits()

def in_tasks():
    seen = []
    with single_threaded_blas():
        run_tasks(lambda _: seen.append((threading.get_ident(), limits())), 4)
        assert workers() == 3 and threading.get_ident() not in dict(seen)
    return [own for _, own in seen]

first, second = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
"""

FROM_A_POOL = """
threadpool_limits(3)
with threadpool_limits(3):  # Leaving the block lets any thread set the next limit.
    pass
fit(0)
assert first.submit(limited, 2).result() == {2}
first.submit(fit, 0).result()
assert limited(2) == second.submit(limited, 2).result() == {2}

one, other = single_threaded_blas(), single_threaded_blas()
first.submit(one.__enter__).result()
second.submit(other.__enter__).result()
first.submit(one.__exit__, None, None, None).result()
assert second.submit(limits).result() == {1}
second.submit(other.__exit__, None, None, None).result()
assert limits() == {3}

with ThreadPoolExecutor(4) as pool:
    list(pool.map(fit, range(12)))
    assert limits() == {3} and limited(2) == {2}
"""

UNDER_THE_USERS_LIMIT = """
before = limits()
with threadpool_limits(3):
    assert first.submit(in_tasks).result() == in_tasks() == 4 * [{1}]
    assert limits() == {3}
assert limits() == before

threadpool_limits(3)
held = single_threaded_blas()
first.submit(held.__enter__).result()
threadpool_limits(2)
first.submit(held.__exit__, None, None, None).result()
assert limits() == {2}
"""


@pytest.mark.parametrize("code", [FROM_A_POOL, UNDER_THE_USERS_LIMIT], ids=["pool", "limit"])
def test_the_users_limits_hold(code):
    tests = Path(__file__).parent
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tests.parent, tests)))}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code], env=variables, capture_output=True, text=True
    )
    if done.returncode == 5:
        pytest.skip("threadpoolctl cannot control this BLAS")
    assert done.returncode == 0, done.stderr


def test_a_limit_for_each_thread_as_in_mkl(monkeypatch):
    own = threading.local()
    blas = SimpleNamespace(
        get_num_threads=lambda: getattr(own, "limit", 4),
        set_num_threads=lambda limit: setattr(own, "limit", limit),
    )
    libraries, seen = [threads._Library(blas)], []
    monkeypatch.setattr(threads, "_libraries", lambda: libraries)
    held = threads.single_threaded_blas()
    blas.set_num_threads(3)
    with ThreadPoolExecutor(1) as other:
        with threads.single_threaded_blas():
            other.submit(held.__enter__).result()
            assert (threads.workers(), other.submit(threads.workers).result()) == (3, 4)
            threads.run_tasks(lambda _: seen.append(blas.get_num_threads()), 5)
        assert (blas.get_num_threads(), other.submit(blas.get_num_threads).result()) == (3, 1)
        other.submit(held.__exit__, None, None, None).result()
        assert other.submit(blas.get_num_threads).result() == 4
    assert seen == 5 * [1]
