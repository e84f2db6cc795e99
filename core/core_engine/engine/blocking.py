"""Waits for requests on the caller's thread."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING

from core_engine.contracts.errors import EngineError
from core_engine.engine.outputs import RequestOutput, is_last

if TYPE_CHECKING:
    from core_engine.engine.engine import Engine
    from core_engine.engine.request import Request
    from core_engine.engine.scheduling.batcher import Delivery


def outcomes(
    engine: Engine, requests: Sequence[Request], arrived: SimpleQueue[list[Delivery] | None] | None = None
) -> Generator[tuple[int, RequestOutput | EngineError]]:
    """Submit the requests and yield (index, output or error) as they come. Leaving early aborts the rest.

    So does a None put into `arrived`, as a signal handler may, once all that came before it has been yielded.
    """
    arrived = arrived or SimpleQueue()
    unfinished = {request: index for index, request in enumerate(requests)}
    try:
        engine.submit(requests, arrived.put)
        while unfinished and (deliveries := arrived.get()) is not None:
            for request, outcome in deliveries:
                yield unfinished.pop(request) if is_last(outcome) else unfinished[request], outcome
    finally:
        for request in unfinished:
            engine.cancel(request)
