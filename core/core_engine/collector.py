"""Keeps Python's garbage collector out of work that makes many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY_OBJECTS = 50_000
"""Ageing puts off the next full collection, so an engine that imports nothing new goes without."""


@contextmanager
def collector_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pauses the collector, then ages the new objects. Left young, they would be walked twice during later work."""
    collecting = gc.isenabled()
    if collecting:
        gc.collect(1)  # the program's own young garbage must not grow old with them
    with collector_paused():
        yield
        # Thawing moves everything to the oldest generation at once. It is skipped where it would thaw more than
        # this froze, which is always in Python 3.12.
        if collecting and gc.get_count()[0] > MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
