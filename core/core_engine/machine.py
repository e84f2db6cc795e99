"""The memory and processors that this process may use. Inside a container, the host's figures say too much."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

__all__ = ["available_memory", "within_cpu_quota"]


class _Hierarchy(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]
    """Lines of memory.stat. Reading a checkpoint fills the page cache, which counts as usage but gives way."""


_V1 = _Hierarchy(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Hierarchy(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def available_memory(root: Path = Path("/")) -> int:
    """How many more bytes this process may take."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headrooms(root)]))


def within_cpu_quota(threads: int, *, workers: int = 1, root: Path = Path("/")) -> int:
    """For each of so many workers. Rounded down, since all threads wait for one that is throttled."""
    for group, version in _binding_groups("cpu", root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                threads = min(threads, int(quota) // int(period) // workers)
    return max(1, threads)


def _binding_groups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder of each cgroup that may limit this process, and its hierarchy's version."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, group = root / "sys/fs/cgroup" / (controllers and controller), PurePosixPath(name.lstrip("/"))
        # Every ancestor's limit binds. A container may see its own group at the top, under another name.
        for ancestor in (group, *group.parents):
            yield mount / ancestor, 1 if controllers else 2


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for group, version in _binding_groups("memory", root):
        with suppress(OSError):
            yield from _headrooms(group, _V1 if version == 1 else _V2)


def _headrooms(group: Path, hierarchy: _Hierarchy) -> Iterator[int]:
    used = int((group / hierarchy.usage).read_text())
    with suppress(OSError):
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used -= sum(int(stat.get(name, 0)) for name in hierarchy.reclaimable)
    for name in hierarchy.limits:
        if (limit := (group / name).read_text().strip()) != "max":
            yield int(limit) - used
