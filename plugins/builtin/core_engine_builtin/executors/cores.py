"""Dividing the machine's processors among CPU workers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Core = tuple[int, ...]
"""The logical processors of one physical core."""


@dataclass(frozen=True)
class Share:
    threads: int
    cpus: tuple[int, ...] = ()
    """Empty leaves the worker unpinned."""


def usable_cores() -> list[Core]:
    """The cores this process may run on, socket by socket."""
    cores: dict[tuple[int, int], Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            key = int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text())
        except OSError:  # Some sandboxes hide the topology.
            key = 0, cpu
        cores[key] = (*cores.get(key, ()), cpu)
    return [cores[key] for key in sorted(cores)]


def share_of(cores: Sequence[Core], *, index: int, workers: int) -> Share:
    """Equal runs of neighbouring cores, with a thread for each core, since ranks wait for the slowest."""
    if len(cores) < workers:
        return Share(threads=1)  # The system balances workers that must share better than a fixed pairing would.
    size = len(cores) // workers
    first = index * len(cores) // workers
    return Share(threads=size, cpus=tuple(cpu for core in cores[first : first + size] for cpu in core))
