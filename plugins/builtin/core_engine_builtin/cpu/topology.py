"""The machine's cores, as Linux describes them. What it hides counts as one socket of equal cores."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

SYSFS = Path("/sys/devices")
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

ATOM_CAPACITY = 0.6
"""Assumed for Intel's efficiency cores, which most kernels list without a capacity."""

LEAST_CAPACITY = 0.5
"""A loop's last task may fall to the slowest thread, so a slower core is likely to cost more than it gives."""


@dataclass(frozen=True, kw_only=True, order=True)
class Core:
    socket: int = 0
    node: int = 0
    cache: int = 0
    """The first processor of those that share its last-level cache."""
    cpus: tuple[int, ...]
    """Its logical processors."""
    capacity: float = 1.0
    """Its speed, as a share of the fastest core's."""


def user_binds_threads() -> bool:
    return any(map(os.environ.get, BINDING_VARIABLES))


def allowed_cpus() -> frozenset[int]:
    """What `taskset` and the container's CPU set leave."""
    if sys.platform != "linux":
        return frozenset(range(os.cpu_count() or 1))
    cpus = frozenset(os.sched_getaffinity(0))
    if user_binds_threads() and "torch" in sys.modules:  # then its OpenMP has narrowed this thread to the first place
        from core_engine_builtin.cpu import _native

        return cpus.union(*_native.openmp_places())
    return cpus


@cache
def read_nodes(sysfs: Path = SYSFS) -> tuple[tuple[int, frozenset[int]], ...]:
    """The number and the processors of each memory node that has any."""
    folders = (sysfs / "system/node").glob("node[0-9]*")
    return tuple((int(node.name[4:]), cpus) for node in folders if (cpus := _cpu_list(node / "cpulist")))


@cache
def read_cores(cpus: frozenset[int], sysfs: Path = SYSFS) -> tuple[Core, ...]:
    """The cores of those processors. Cores that share a socket, a node and a cache are neighbours."""
    nodes, atoms = read_nodes(sysfs), _cpu_list(sysfs / "cpu_atom/cpus")
    cores: list[Core] = []
    left = set(cpus)
    while left:
        cpu = min(left)
        folder = sysfs / f"system/cpu/cpu{cpu}"
        siblings = _cpu_list(folder / "topology/thread_siblings_list") & left | {cpu}
        left -= siblings
        last_cache = max(folder.glob("cache/index*"), key=lambda index: _number(index / "level", 0), default=None)
        capacity = _number(folder / "cpu_capacity", 1024) / 1024 or 1.0
        core = Core(
            socket=_number(folder / "topology/physical_package_id", 0),
            node=next((node for node, members in nodes if cpu in members), 0),
            cache=min(_cpu_list(last_cache / "shared_cpu_list"), default=0) if last_cache else 0,
            cpus=tuple(sorted(siblings)),
            capacity=ATOM_CAPACITY if cpu in atoms and capacity == 1 else capacity,
        )
        cores.append(core)
    fastest = max(core.capacity for core in cores)
    return tuple(sorted(replace(core, capacity=core.capacity / fastest) for core in cores))


def worth_a_thread(cores: Sequence[Core]) -> list[Core]:
    return [core for core in cores if core.capacity >= LEAST_CAPACITY]


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _number(path: Path, default: int) -> int:
    return int(_text(path) or default)


def _cpu_list(path: Path) -> frozenset[int]:
    """From the form "0-3,8"."""
    runs = (run.split("-") for run in _text(path).split(",") if run)
    return frozenset(cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1))
