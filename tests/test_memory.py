"""The memory guard in a container."""

from types import SimpleNamespace

import psutil
import pytest

import mlmshrink as mlm
from mlmshrink import memory

GB, MACHINE, UNLIMITED = 10**9, 64 * 10**9, 2**63 - 4096


def v1(folder, limit, usage, cache=0, inherited=UNLIMITED):
    stat = (
        f"cache 7\ninactive_file 7\nhierarchical_memory_limit {min(limit, inherited)}\n"
        f"total_active_file {cache // 4}\ntotal_inactive_file {3 * cache // 4}\n"
    )
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


def v2(folder, limit, usage, cache=0):
    # "file" includes shared memory, which cannot be reclaimed.
    stat = f"file {usage}\nactive_file {cache // 4}\ninactive_file {3 * cache // 4}\n"
    files = {"max": limit, "current": usage, "stat": stat}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(memberships, files):
        for name, text in (files | {"cgroup": memberships}).items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{text}".strip() + "\n")

    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    return make


@pytest.mark.parametrize(
    ("memberships", "files", "left"),
    [
        (None, {}, MACHINE),
        ("0::/", {}, MACHINE),
        ("0::/", v2(".", "max", GB), MACHINE),
        ("0::/", v2(".", 100 * GB, GB), MACHINE),
        ("0::/", v2(".", 4 * GB, GB), 3 * GB),
        ("0::/", v2(".", 4 * GB, 4 * GB, cache=3 * GB), 3 * GB),
        ("0::/", v2(".", 4 * GB, 5 * GB), 0),
        ("0::/job/step", v2("job", 4 * GB, 2 * GB) | v2("job/step", "max", GB), 2 * GB),
        ("0::/job/step", v2("job", 9 * GB, 2 * GB) | v2("job/step", 2 * GB, GB), GB),
        ("4:memory:/\n0::/", v1(".", UNLIMITED, GB), MACHINE),
        (
            "5:cpu:/other\n4:memory:/job",
            v1("job", 4 * GB, 3 * GB, 2 * GB) | v1("other", 1, 1),
            3 * GB,
        ),
        ("4:memory:/docker/abc", v1(".", 4 * GB, GB), 3 * GB),
        ("4:memory:/task/abc", v1(".", UNLIMITED, GB, inherited=3 * GB), 2 * GB),
    ],
)
def test_the_tightest_limit_counts(container, memberships, files, left):
    container(memberships, files)
    assert memory.available_memory() == left


def test_a_job_too_large_for_its_container_is_refused(container, data):
    container("0::/", v2(".", GB, 9 * GB // 10))
    with pytest.raises(ValueError, match=r"needs at least 0\.5 GB of memory, and 0\.1 GB"):
        mlm.lmer("y ~ x + (1 | a)", data).simulate(100_000)
