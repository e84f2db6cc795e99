"""How a trial ends when the backend is wrong."""

import traceback
from collections.abc import Callable
from pathlib import Path


class Failed(Exception):
    """The plugin broke its contract. `diagnose` runs further experiments to name the cause."""

    def __init__(self, message: str, diagnose: Callable[[], str | None] = lambda: None) -> None:
        super().__init__(message)
        self.diagnose = diagnose


class WrongInReplay(Failed):
    """It is right when called, so the fault may also be that of the worker which recorded it."""


def describe(error: Exception) -> str:
    """With the line that raised it, unless that is the core's."""
    if isinstance(error, Failed):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    theirs = (one for one in frames if not Path(one.filename).is_relative_to(Path(__file__).parents[1]))
    return f"{type(error).__name__}: {error}" + "".join(f" ({one.filename}, line {one.lineno})" for one in theirs)


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failed(message)
