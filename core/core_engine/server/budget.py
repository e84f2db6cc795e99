"""One budget of memory for all requests. `weights` says what each part of a request takes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from core_engine.server.errors import ApiError, busy

_FLAG = "--request-memory-bytes"


class Budget:
    """Whoever takes memory must leave as much free, so the large never shut out the small.

    With several keys that holds for each key's total, and otherwise for each request. So when room runs out, the
    largest are the first to find none.
    """

    def __init__(self, size: int, *, by_key: bool) -> None:
        self.size, self.used = size, 0
        self.growing = 0
        """What the answers that grow have taken. As much again is kept for them, up to an eighth of the budget."""
        self._by_key = by_key
        self._used_by: Counter[int] = Counter()
        self.lock = threading.Lock()

    def take(self, key: int, held: int, more: int, remedy: str, *, is_growth: bool = False) -> None:
        """For a request that holds some already. Call it, and `give_back`, under the lock."""
        if held + more > self.size // 2:
            message = (
                f"the request needs at least {_mib(held + more)} of memory, and one may take {_mib(self.size // 2)}, "
                f"half of the server's {_FLAG}; {remedy}"
            )
            raise ApiError(400, message, code="request_too_large")
        free = self.size - self.used - (0 if is_growth else min(self.growing, self.size // 8))
        if (self._used_by[key] if self._by_key else held) + more > free - more:
            others = self._used_by[key] - held if self._by_key else 0
            room = max(free + held - others, 0) // 2
            message = (
                f"the server is busy: the request needs at least {_mib(held + more)} of memory, and may now take "
                f"{_mib(room)} of the {_mib(self.size)} in {_FLAG}; try again shortly, or {remedy}"
            )
            raise busy(message)
        self.used += more
        self._used_by[key] += more

    def give_back(self, key: int, amount: int) -> None:
        self.used -= amount
        self._used_by[key] -= amount


class Reservation:
    """One request's part of the budget. It grows, on any thread, before each piece of work that needs the memory."""

    def __init__(self, budget: Budget | None = None, key: int = 0) -> None:
        """Without a budget, as for a file of requests, nothing is refused."""
        self.size = self._growing = 0
        self._budget, self._key = budget or Budget(2**80, by_key=False), key
        self._is_closed = False

    def add(self, amount: int, remedy: str) -> None:
        with self._budget.lock:
            self._take(amount, remedy)
            self.size += amount

    def expect_growth(self, amount: int) -> None:
        """For a part that it holds already."""
        with self._budget.lock:
            if not self._is_closed:
                self._growing += amount
                self._budget.growing += amount

    def grow(self, amount: int, remedy: str) -> None:
        """For an answer under way, which goes before new requests."""
        with self._budget.lock:
            self._take(amount, remedy, is_growth=True)
            self.size += amount
        self.expect_growth(amount)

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
            self._budget.growing -= self._growing
            self.size, self._growing, self._is_closed = 0, 0, True

    def _take(self, amount: int, remedy: str, *, is_growth: bool = False) -> None:
        if self._is_closed:  # this ends the work of a thread that nobody waits for any more
            raise ApiError(503, "the request has ended")
        self._budget.take(self._key, self.size, amount, remedy, is_growth=is_growth)


def _mib(amount: int) -> str:
    return f"{amount / 2**20:,.1f} MiB"
