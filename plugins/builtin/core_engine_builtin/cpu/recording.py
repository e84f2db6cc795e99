"""A native call is checked when it is made, and then either runs at once or joins the step being recorded."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from threading import RLock
from types import EllipsisType, NoneType
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from core_engine_builtin.cpu.threads import current_plan

if TYPE_CHECKING:
    from core_engine_builtin.cpu._native import Recording

logger = logging.getLogger(__name__)

Call: TypeAlias = "Recording | Callable[[], None]"

_PLAIN_INDICES = (int, slice, NoneType, EllipsisType)
_TOUCH_NO_VALUE = frozenset(
    [
        *("__get__", "__len__", "dim", "is_contiguous", "numel", "size", "stride"),
        *("chunk", "narrow", "select", "split", "squeeze", "transpose", "unflatten", "unsqueeze", "view"),
        *("alias", "detach", "numpy_T", "permute", "slice", "split_with_sizes"),
        *("empty", "empty_like", "new_empty"),
    ]
)

# The worker, the attention backend and the kernels know nothing of each other, and meet here during `record`.
_recorded: ContextVar[list[Call]] = ContextVar("recorded")
_one_at_a_time = RLock()  # a dispatch mode saves and restores flags that all threads share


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


class _Guard:
    """Stops at the first torch operation that reads or writes values: it would run now, and never in a replay."""

    def __init__(self) -> None:
        self.stopped_at: str | None = None
        """Kept here, since the exception may be swallowed or turned into another on its way out."""

    def call(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            harmless = all(type(index) in _PLAIN_INDICES for index in indices)
        else:
            harmless = name in _TOUCH_NO_VALUE
        if not harmless or _hold_a_tensor([*args[1:], *kwargs.values()]):
            self.stopped_at = self.stopped_at or name
            raise _Unrecordable
        return function(*args, **kwargs)


class _InPython(TorchFunctionMode):
    """Sees what reaches a tensor's memory without the dispatcher, such as `numpy` and `data_ptr`."""

    def __init__(self, guard: _Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._guard.call(getattr(function, "__name__", repr(function)), function, args, kwargs or {})


class _InDispatcher(TorchDispatchMode):
    """Sees what TorchScript and C++ extensions compute."""

    def __init__(self, guard: _Guard) -> None:
        super().__init__()
        self._guard = guard

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._guard.call(function.overloadpacket.__name__, function, args, kwargs or {})


def _hold_a_tensor(values: Iterable[object]) -> bool:
    """As an index or a size, a tensor is read; as `out`, it is written."""
    return any(
        _hold_a_tensor(value) if isinstance(value, list | tuple) else isinstance(value, torch.Tensor)
        for value in values
    )


def record(run: Callable[[], None]) -> Callable[[], None]:
    """Neighbouring native calls become one recording, which runs in one parallel region and without the GIL.

    If `run` computes anything with torch on this thread, it is returned as it is.
    """
    steps: list[Call] = []
    guard, token = _Guard(), _recorded.set(steps)
    try:
        with _one_at_a_time, _InDispatcher(guard), _InPython(guard):
            run()
    except (_Unrecordable, Exception):
        if guard.stopped_at is None:
            raise
    finally:
        _recorded.reset(token)
    if guard.stopped_at is not None:
        logger.debug("a step runs eagerly, as it calls torch's %s", guard.stopped_at)
        return run

    def replay() -> None:
        for step in steps:
            _run(step)

    return replay


def _run(call: Call) -> None:
    if callable(call):
        call()
    else:
        call.run(current_plan())
