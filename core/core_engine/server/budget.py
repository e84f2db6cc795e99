"""One budget of memory for all requests. `weights` says what each part of a request takes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from core_engine.server.errors import ApiError

_FLAG = "--request-memory-bytes"


class Budget:
    """Whoever takes memory must leave as much free, so the large never shut out the small.

    With several keys that holds for each key's total, and otherwise for each request.
    """

    def __init__(self, size: int, *, by_key: bool) -> None:
        self.size, self.used = size, 0
        self._by_key = by_key
        self._used_by: Counter[int] = Counter()
        self.lock = threading.Lock()

    def take(self, key: int, held: int, more: int, remedy: str) -> None:
        """For a request that holds some already. Call it, and `give_back`, under the lock."""
        if held + more > self.size // 2:
            message = (
                f"the request needs at least {_mib(held + more)} of memory, and one may take {_mib(self.size // 2)}, "
                f"half of the server's {_FLAG}; {remedy}"
            )
            raise ApiError(400, message, code="request_too_large")
        if (self._used_by[key] if self._by_key else held) + more > self.size - self.used - more:
            others = self._used_by[key] - held if self._by_key else 0
            room = max(self.size - self.used + held - others, 0) // 2
            message = (
                f"the server is busy: the request needs at least {_mib(held + more)} of memory, and may now take "
                f"{_mib(room)} of the {_mib(self.size)} in {_FLAG}; try again shortly, or {remedy}"
            )
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self.used += more
        self._used_by[key] += more

    def give_back(self, key: int, amount: int) -> None:
        self.used -= amount
        self._used_by[key] -= amount


class Reservation:
    """One request's part of the budget. It grows, on any thread, before each piece of work that needs the memory."""

    def __init__(self, budget: Budget | None = None, key: int = 0) -> None:
        """Without a budget, as for a file of requests, nothing is refused."""
        self.size = 0
        self._budget, self._key = budget or Budget(2**80, by_key=False), key
        self._is_closed = False

    def add(self, amount: int, remedy: str) -> None:
        with self._budget.lock:
            self._take(amount, remedy)
            self.size += amount

    @contextmanager
    def meanwhile(self, amount: int, remedy: str) -> Iterator[None]:
        """Held until the work ends, even if the request ends first."""
        with self._budget.lock:
            self._take(amount, remedy)
        try:
            yield
        finally:
            with self._budget.lock:
                self._budget.give_back(self._key, amount)

    def close(self) -> None:
        with self._budget.lock:
            self._budget.give_back(self._key, self.size)
            self.size, self._is_closed = 0, True

    def _take(self, amount: int, remedy: str) -> None:
        if self._is_closed:  # this ends the work of a thread that nobody waits for any more
            raise ApiError(503, "the request has ended")
        self._budget.take(self._key, self.size, amount, remedy)


def _mib(amount: int) -> str:
    return f"{amount / 2**20:,.1f} MiB"
