"""A native call is checked when it is made, and then either runs at once or joins the step being recorded."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextvars import ContextVar
from types import EllipsisType, NoneType
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

if TYPE_CHECKING:
    from core_engine_builtin.cpu._native import Recording

logger = logging.getLogger(__name__)

Call: TypeAlias = "Recording | Callable[[], None]"

_PLAIN_INDICES = (int, slice, NoneType, EllipsisType)
_TOUCH_NO_VALUE = frozenset(
    [
        *("__get__", "__len__", "dim", "is_contiguous", "numel", "size", "stride"),
        *("chunk", "narrow", "select", "split", "squeeze", "transpose", "unflatten", "unsqueeze", "view"),
        *("empty", "empty_like", "new_empty"),
    ]
)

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


class _Unrecordable(BaseException):
    """No Exception, so that the code being recorded cannot take it for a failure of its own."""


class _OnlyViews(TorchFunctionMode):
    """Stops at the first torch operation that reads or writes values: it would run now, and never in a replay."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            harmless = all(type(index) in _PLAIN_INDICES for index in indices)
        else:
            harmless = name in _TOUCH_NO_VALUE
        if not harmless:
            raise _Unrecordable(name)
        return function(*args, **(kwargs or {}))


def record(run: Callable[[], None]) -> Callable[[], None]:
    """Neighbouring native calls become one recording, which runs in one parallel region and without the GIL.

    If `run` computes anything with torch, it is returned as it is.
    """
    steps: list[Call] = []
    token = _recorded.set(steps)
    try:
        with _OnlyViews():
            run()
    except _Unrecordable as operation:
        logger.debug("a step runs eagerly, as it calls torch's %s", operation)
        return run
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
