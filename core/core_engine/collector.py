"""Keeps Python's garbage collector out of work that makes many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Left young, the new objects would be walked once for each generation, in the middle of later work.
        # Thawing moves them all to the oldest at once, but would also thaw what the program itself has frozen.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
