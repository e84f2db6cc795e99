"""How much more memory this process may take. Inside a container, the host's figure says too much."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from core_engine_builtin.cgroups import binding_groups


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
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headrooms(root)]))


def return_free_memory() -> None:
    """glibc keeps the gaps that loading leaves in its heap, which can be a tenth of a small model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for group, version in binding_groups("memory", root):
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
