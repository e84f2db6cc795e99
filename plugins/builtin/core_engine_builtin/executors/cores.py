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
    """Runs of neighbouring cores, with equally many threads, since ranks wait for the slowest.

    Spare cores are shared out too, or a second engine would be pinned on top of this one while they stood idle.
    """
    if len(cores) < workers:
        return Share(threads=1)  # The system balances workers that must share better than a fixed pairing would.
    if all(core.capacity >= ALIKE for core in cores):
        own = cores[index * len(cores) // workers : (index + 1) * len(cores) // workers]
    else:  # Dealt in turn, so that no worker has all the slow ones.
        own = sorted(cores, key=lambda core: -core.capacity)[index::workers]
    threads = max(1, len(worth_a_thread(cores)) // workers)
    return Share(threads=threads, cpus=tuple(cpu for core in own for cpu in core.cpus))
