"""Shows the engine's messages on standard error, unless the program has set up logging itself.

A line that cannot be written, to a full disk or a closed pipe, is dropped: no request fails for its log.
"""

import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

WAITING_LINES = 4096
_LAST_LINES_SECONDS = 2


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            with suppress(OSError, ValueError):
                print(_line(self, record), file=sys.stderr, flush=True)


class _Background(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(WAITING_LINES)
        self._thread = threading.Thread(target=self._write, name="core-engine-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(_line(self, record))

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=_LAST_LINES_SECONDS)
            self._thread.join(_LAST_LINES_SECONDS)

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            rest = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while rest:  # not through sys.stderr, whose lock a stuck write would hold at the exit
                    rest = rest[os.write(2, rest) :]


def show_logs() -> None:
    logger = logging.getLogger("core_engine")
    if not logger.handlers:
        logger.addHandler(_Fallback())
        logger.setLevel(logger.level or logging.INFO)


@contextmanager
def logging_in_background() -> Iterator[None]:
    """For a server, which a pipe that nobody reads must not stop. Libraries' warnings go the same way."""
    root, handler = logging.getLogger(), _Background()
    if not root.handlers:
        root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        handler.finish()


def _line(handler: logging.Handler, record: logging.LogRecord) -> str:
    label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
    return f"core-engine: {label}{handler.format(record)}"
