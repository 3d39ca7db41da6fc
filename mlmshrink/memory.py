"""How much memory this process can still take, on the machine and in its container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


class _Files(NamedTuple):
    """Where a version of Linux's control groups keeps its figures."""

    limit: str
    usage: str
    page_cache: tuple[str, str]


_V1 = _Files(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _Files("memory.max", "memory.current", ("active_file", "inactive_file"))


def available_memory() -> int:
    """The bytes left under the tightest limit. Page cache can be reclaimed, so it is not used."""
    left = [psutil.virtual_memory().available]
    for folder, files in _control_groups():
        # A group without a limit lacks the files, or has "max" in them.
        with suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_text()) for name in (files.limit, files.usage))
            lines = (folder / "memory.stat").read_text().splitlines()
            stat = {name: int(value) for name, value in map(str.split, lines)}
            # Version 1 also gives the limit of ancestors that a container cannot see.
            limit = min(limit, stat.get("hierarchical_memory_limit", limit))
            left.append(limit - usage + sum(stat.get(name, 0) for name in files.page_cache))
    return max(min(left), 0)


def _control_groups() -> Iterator[tuple[Path, _Files]]:
    """The process's groups and their ancestors. A container may have its own as the root."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                for folder in (group, *group.parents):
                    yield _MOUNT / controllers / folder, _V1 if controllers else _V2
