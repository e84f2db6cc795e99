"""Chooses a replica for each request, by the work it already has and the prefixes it has seen."""

from array import array
from collections import OrderedDict
from collections.abc import Collection, Sequence

from core_engine.engine.adapters import Adapter
from core_engine.engine.images.placed import PlacedImage
from core_engine.engine.request import Request

_STRETCH = 32
"""Prompts are compared in stretches of this many tokens. A wrong match costs only time."""
_REMEMBERED_STRETCHES = 65_536
_LIKELY_OUTPUT = 256


class Router:
    def __init__(self, replicas: int) -> None:
        self._loads = [0] * replicas
        self._open: Collection[int] = range(replicas)
        self._seen: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self._assigned: dict[Request, tuple[int, int]] = {}

    def assign(self, request: Request) -> int:
        """The replica that would have the fewest tokens to compute with this request added."""
        keys = request.prefix_keys
        whole = len(request.prompt_token_ids) + request.width * min(request.max_tokens, _LIKELY_OUTPUT)
        costs = {r: whole - _STRETCH * sum(key in self._seen[r] for key in keys) for r in self._open}
        replica = min(costs, key=lambda r: self._loads[r] + costs[r])
        self._loads[replica] += costs[replica]
        self._assigned[request] = replica, costs[replica]

        seen = self._seen[replica]
        for key in reversed(keys):
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > _REMEMBERED_STRETCHES:
            seen.popitem(last=False)
        return replica

    def replica_of(self, request: Request) -> int:
        return self._assigned[request][0]

    def finished(self, request: Request) -> None:
        replica, cost = self._assigned.pop(request)
        self._loads[replica] -= cost

    def choose_among(self, replicas: Collection[int]) -> None:
        """The others have lost their caches."""
        self._open = replicas
        for replica, seen in enumerate(self._seen):
            if replica not in replicas:
                seen.clear()


def prefix_keys(ids: list[int], salt: str, adapter: Adapter | None, images: Sequence[PlacedImage]) -> Sequence[int]:
    prompt, keys = ids.copy(), array("q", [hash((salt, adapter and adapter.digest))])
    for image in images:
        prompt[image.span.start] = hash(image.key)
    for end in range(_STRETCH, len(prompt) + 1, _STRETCH):
        keys.append(hash((keys[-1], *prompt[end - _STRETCH : end])))
    return keys[1:]
