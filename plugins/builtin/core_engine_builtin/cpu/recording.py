"""A native call is checked when it is made, and then either runs at once or joins the step being recorded."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

import torch

if TYPE_CHECKING:
    from core_engine_builtin.cpu._native import Tape

Call: TypeAlias = "Tape | Callable[[], None]"

# The worker, the attention backend and the kernels know nothing of each other, and meet here during `record`.
_recorded: ContextVar[list[Call]] = ContextVar("recorded")


def submit(call: Call) -> None:
    recorded = _recorded.get(None)
    if recorded is None:
        _run(call)
    elif recorded and not callable(recorded[-1]) and not callable(call):
        recorded[-1].extend(call)
    else:
        recorded.append(call)


def record(run: Callable[[], None]) -> Callable[[], None]:
    """Neighbouring native calls become one tape, which runs in one parallel region and without the GIL."""
    steps: list[Call] = []
    token = _recorded.set(steps)
    try:
        run()
    finally:
        _recorded.reset(token)

    def replay() -> None:
        for step in steps:
            _run(step)

    return replay


def _run(call: Call) -> None:
    if callable(call):
        call()
    else:
        call.run(torch.get_num_threads())
