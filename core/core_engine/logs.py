"""Shows the engine's messages on standard error, unless the program has set up logging itself."""

import logging
import sys


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            print(f"core-engine: {label}{self.format(record)}", file=sys.stderr, flush=True)


def show_logs() -> None:
    logger = logging.getLogger("core_engine")
    if not logger.handlers:
        logger.addHandler(_Fallback())
        logger.setLevel(logger.level or logging.INFO)
