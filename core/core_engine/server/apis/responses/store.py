"""Finished responses, kept in memory so that a request can continue one."""

import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from core_engine.server.errors import ApiError

_BOOKKEEPING_BYTES = 512


@dataclass(frozen=True, slots=True)
class Stored:
    """As JSON, whose size is known."""

    response: bytes
    messages: bytes
    """The whole conversation, so that it outlasts the responses before it."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + _BOOKKEEPING_BYTES


class ResponseStore:
    """Each key has an equal share, in which the longest unused go first. None can push out another's."""

    def __init__(self, capacity: int, num_keys: int) -> None:
        self.share = capacity // num_keys
        self._lock = threading.Lock()
        self._stored: dict[int, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._used: dict[int, int] = defaultdict(int)

    def has(self, key: int, id: str) -> bool:
        with self._lock:
            return id in self._stored[key]

    def put(self, key: int, id: str, stored: Stored) -> bool:
        """False if it alone is larger than the key's share."""
        if stored.size > self.share:
            return False
        with self._lock:
            self._stored[key][id] = stored
            self._used[key] += stored.size
            while self._used[key] > self.share:
                self._used[key] -= self._stored[key].popitem(last=False)[1].size
        return True

    def get(self, key: int, id: str, param: str | None = None) -> Stored:
        with self._lock:
            if id not in self._stored[key]:
                raise _not_found(id, param)
            self._stored[key].move_to_end(id)
            return self._stored[key][id]

    def delete(self, key: int, id: str) -> None:
        with self._lock:
            if id not in self._stored[key]:
                raise _not_found(id, None)
            self._used[key] -= self._stored[key].pop(id).size


def _not_found(id: str, param: str | None) -> ApiError:
    if id.endswith("/input_items"):  # an id may have slashes, so that route of OpenAI's arrives as one
        return ApiError(404, "this server does not list a response's input items; keep them in the client")
    message = (
        f"the response {id[:200]!r} is not stored: responses are kept in memory, unless store is false, "
        "until newer ones need the room; send the whole conversation as input"
    )
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return ApiError(404, message, param=param, code=code)
