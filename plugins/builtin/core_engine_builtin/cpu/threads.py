"""How many threads a worker takes, where they run, and whose left-over tasks they take first."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import torch

from core_engine_builtin.cpu import _native, topology
from core_engine_builtin.cpu.topology import Core

LARGEST_CREW = 8
"""A crew's threads look at one another's tasks and count finished ones in one cache line."""


class Crew(NamedTuple):
    """Threads with neighbouring numbers, and so with neighbouring tasks."""

    threads: int
    cpus: tuple[int, ...] = ()
    """Where they may run. Empty leaves that to the system."""
    node: int | None = None
    cache: int | None = None


def default_threads(torch_threads: int) -> int:
    """One for each core that is worth it. Torch's own default counts the cores; any other number is the user's."""
    cores = topology.read_cores(topology.allowed_cpus())
    on_host = topology.read_cores(frozenset(range(os.cpu_count() or 1)))
    return len(topology.worth_a_thread(cores)) if torch_threads in (len(cores), len(on_host)) else torch_threads


def plan_crews(threads: int, cores: Sequence[Core] = ()) -> list[Crew]:
    """Spreads threads over the cores' nodes and caches. Without cores, none is bound."""
    crews = []
    for group in _spread(threads, cores):
        count = -(-group.threads // LARGEST_CREW)
        crews += [group._replace(threads=(group.threads + index) // count) for index in range(count)]
    return crews


def _spread(threads: int, cores: Sequence[Core]) -> Iterator[Crew]:
    """A cache or node gets its share of the threads rounded down, and the rest stay freer.

    So processes that know nothing of one another crowd no part of a machine that has room for them all.
    """
    free = threads
    for node, in_node in groupby(cores, lambda core: core.node):
        neighbours = list(in_node)
        left = threads * len(neighbours) // len(cores)
        free -= left
        for shared, in_cache in groupby(neighbours, lambda core: core.cache):
            sharing = list(in_cache)
            if len(sharing) > 1:  # or the thread could not step aside
                share = threads * len(sharing) // len(cores)
                left -= share
                yield Crew(share, _cpus(sharing), node, shared)
        yield Crew(left, _cpus(neighbours), node)
    yield Crew(free, _cpus(cores))


def _cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))


def helping_order(crews: Sequence[Crew], own: int) -> list[int]:
    """Itself, its cache, its node, the rest. Each starts with the crew after it, so that they do not all meet."""
    ring, home = [*range(own, len(crews)), *range(own)], crews[own]
    return sorted(ring, key=lambda other: (crews[other].node != home.node, crews[other].cache != home.cache))


def native_plan(crews: Sequence[Crew]) -> _native.ThreadPlan:
    return _native.ThreadPlan(
        [
            _native.Crew(crew.threads, -1 if crew.node is None else crew.node, crew.cpus, helping_order(crews, own))
            for own, crew in enumerate(crews)
        ]
    )


def current_plan() -> _native.ThreadPlan:
    """For torch's number of threads and this thread's processors, both of which may change at any time."""
    return _plan(torch.get_num_threads(), topology.allowed_cpus() if _binds() else None)


@cache
def _binds() -> bool:
    """On one node the system places threads well. OpenMP, too, reads its variables once."""
    return len(topology.read_nodes()) > 1 and not topology.user_binds_threads()


@lru_cache(maxsize=16)
def _plan(threads: int, cpus: frozenset[int] | None) -> _native.ThreadPlan:
    return native_plan(plan_crews(threads, topology.read_cores(cpus) if cpus else ()))
