"""How a trial ends when the backend is wrong."""

from collections.abc import Callable


class Failed(Exception):
    """The plugin broke its contract. `diagnose` runs further experiments to name the cause."""

    def __init__(self, message: str, diagnose: Callable[[], str | None] = lambda: None) -> None:
        super().__init__(message)
        self.diagnose = diagnose


class WrongInReplay(Failed):
    """It is right when called, so the fault may also be that of the worker which recorded it."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failed(message)
