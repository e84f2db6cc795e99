"""Runs requests so that none that has finished is lost, however the run ends."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from core_engine import EngineError, RequestError, RequestOutput
from core_engine.engine.blocking import outcomes
from core_engine.engine.progress import Progress

if TYPE_CHECKING:
    from core_engine.engine.engine import Engine
    from core_engine.engine.request import Request

Outcome = RequestOutput | EngineError


def run_all(
    engine: Engine,
    requests: Sequence[Request | RequestError],
    write: Callable[[int, Outcome], None],
    progress: Progress,
    *,
    in_order: bool,
) -> None:
    """Write each outcome with its index: at once, or `in_order`. After a signal, those that wait for a turn follow."""
    waiting: dict[int, Outcome] = {}
    turn = 0

    def take(index: int, outcome: Outcome) -> None:
        nonlocal turn
        progress.add(outcome)
        if not in_order:
            return write(index, outcome)
        waiting[index] = outcome
        while turn in waiting:
            write(turn, waiting.pop(turn))
            turn += 1

    accepted: dict[int, Request] = {}
    for index, request in enumerate(requests):
        if isinstance(request, RequestError):
            take(index, request)
        else:
            accepted[index] = request
    indices = list(accepted)
    arrived: SimpleQueue[Any] = SimpleQueue()
    with _signals_put_off(lambda: arrived.put(None)):
        with closing(outcomes(engine, list(accepted.values()), arrived)) as arrivals:
            for number, outcome in arrivals:
                take(indices[number], outcome)
        for index in sorted(waiting):
            write(index, waiting[index])


@contextmanager
def _signals_put_off(notify: Callable[[], None]) -> Iterator[None]:
    """The first signal to stop has its usual effect only when the block ends. A second has it at once."""
    gets_signals = threading.current_thread() is threading.main_thread()
    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if gets_signals else ()
    usual = {number: handler for number in stopping if (handler := signal.getsignal(number)) != signal.SIG_IGN}
    caught: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def catch(number: int, _: object) -> None:
        restore()
        caught.append(number)
        notify()

    for number in usual:
        signal.signal(number, catch)
    try:
        yield
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
