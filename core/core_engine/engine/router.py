"""Chooses a replica for each request, by the work it already has and the prefixes it has seen."""

from collections import OrderedDict

from core_engine.engine.request import Request

_STRETCH = 32
"""Prompts are compared in stretches of this many tokens. A wrong match costs only time."""
_REMEMBERED_STRETCHES = 65_536
_LIKELY_OUTPUT = 256


class Router:
    def __init__(self, replicas: int) -> None:
        self._loads = dict.fromkeys(range(replicas), 0)
        self._seen: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self._assigned: dict[Request, tuple[int, int]] = {}

    def assign(self, request: Request) -> int:
        """The replica that would have the fewest tokens to compute with this request added."""
        keys = _prefix_keys(request) if len(self._loads) > 1 else []
        whole = len(request.prompt_token_ids) + request.width * min(request.max_tokens, _LIKELY_OUTPUT)
        costs = {r: whole - _STRETCH * sum(key in self._seen[r] for key in keys) for r in self._loads}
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
        if replica in self._loads:
            self._loads[replica] -= cost

    def retire(self, replica: int) -> list[Request]:
        """Send it nothing more, and list the requests that it had."""
        del self._loads[replica]
        return [request for request, (owner, _) in self._assigned.items() if owner == replica]

    @property
    def replicas_left(self) -> int:
        return len(self._loads)


def _prefix_keys(request: Request) -> list[int]:
    prompt, keys = (
        request.prompt_token_ids.copy(),
        [hash((request.cache_salt, request.adapter and request.adapter.digest))],
    )
    for image in request.images:
        prompt[image.span.start] = hash(image.key)
    for end in range(_STRETCH, len(prompt) + 1, _STRETCH):
        keys.append(hash((keys[-1], *prompt[end - _STRETCH : end])))
    return keys[1:]
