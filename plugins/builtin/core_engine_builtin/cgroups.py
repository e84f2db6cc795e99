"""A container's limits, which the host's own figures do not show."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def binding_groups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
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


def within_cpu_quota(threads: int, *, workers: int = 1, root: Path = Path("/")) -> int:
    """For each of so many workers. Rounded down, since all threads wait for one that is throttled."""
    for group, version in binding_groups("cpu", root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                threads = min(threads, int(quota) // int(period) // workers)
    return max(1, threads)
