"""Sorts a model's paged caches into groups that share a block table, and the groups into pools of blocks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.caches import Cache, PagedCache, StateCache

_MOST_PADDING = 1.1


@dataclass(frozen=True, kw_only=True)
class CacheGroup:
    """`members` are places in the model's `caches`. Each group's i-th lives in its pool's i-th cache."""

    pool: int
    cache: PagedCache
    members: tuple[int, ...]


def group_caches(caches: Sequence[Cache], max_positions: int) -> tuple[CacheGroup, ...]:
    """Caches that differ only in their window have blocks of one shape, and so can share a pool."""
    pools: dict[PagedCache, dict[int | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, cache in enumerate(caches):
        if isinstance(cache, PagedCache):
            window = cache.window if cache.window and cache.window < max_positions else None
            pools[replace(cache, window=None)][window].append(place)
    groups = []
    for pool, (shape, by_window) in enumerate(pools.items()):
        size = _group_size([len(places) for places in by_window.values()])
        for window, places in by_window.items():
            parts, cache = ceil(len(places) / size), replace(shape, window=window)
            groups += [CacheGroup(pool=pool, cache=cache, members=tuple(places[part::parts])) for part in range(parts)]
    return tuple(groups)


def _group_size(counts: list[int]) -> int:
    """For the fewest groups that waste little: a block costs every group as much as it costs the largest."""
    return max(
        size
        for size in range(1, max(counts) + 1)
        if sum(ceil(count / size) for count in counts) * size <= _MOST_PADDING * sum(counts)
    )


def check_heads(caches: Sequence[Cache], world_size: int) -> None:
    """Every rank gets as many heads, and either whole KV heads or a copy of one."""
    shapes = {(cache.heads, cache.kv_heads) for cache in caches if isinstance(cache, PagedCache)}
    shapes |= {(cache.heads, cache.groups) for cache in caches if isinstance(cache, StateCache)}
    for heads, kv_heads in shapes:
        if heads < 1 or kv_heads < 1 or heads % kv_heads:
            raise ConfigError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide")
    sizes = [
        size
        for size in range(1, min(shapes, default=(1,))[0] + 1)
        if all(heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0) for heads, kv_heads in shapes)
    ]
    if world_size not in sizes:
        described = ", and ".join(f"{heads} attention heads and {kv} KV heads" for heads, kv in sorted(shapes))
        raise ConfigError(
            f"tensor_parallel_size={world_size} cannot divide a model with {described}; "
            f"the sizes that can are {', '.join(map(str, sizes))}"
        )
