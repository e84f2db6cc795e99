"""Dividing the machine's processors among CPU workers."""

from collections.abc import Sequence
from dataclasses import dataclass

from core_engine_builtin.cpu.topology import Core, worth_a_thread

ALIKE = 0.8
"""Cores of one design differ a little in their highest clock."""


@dataclass(frozen=True)
class Share:
    threads: int
    cpus: tuple[int, ...] = ()
    """Empty leaves the worker unpinned."""


def share_of(cores: Sequence[Core], *, index: int, workers: int) -> Share:
    """Equal runs of neighbouring cores, with a thread for each core, since ranks wait for the slowest."""
    if len(fast := worth_a_thread(cores)) >= workers:
        cores = fast
    if len(cores) < workers:
        return Share(threads=1)  # The system balances workers that must share better than a fixed pairing would.
    size = len(cores) // workers
    if all(core.capacity >= ALIKE for core in cores):
        first = index * len(cores) // workers
        own = cores[first : first + size]
    else:  # Dealt in turn, so that no worker has all the slow ones.
        own = sorted(cores, key=lambda core: -core.capacity)[index::workers][:size]
    return Share(threads=size, cpus=tuple(cpu for core in own for cpu in core.cpus))
