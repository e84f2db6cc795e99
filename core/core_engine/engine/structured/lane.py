"""Keeps one slow grammar from taking every core."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from core_engine import machine

SLOW_SECONDS = 0.005
CORES_FOR_EACH_MASK = 4


class Lane:
    """Shared by a grammar's sequences. While its masks are slow, only a few are computed at once.

    Each sequence has a thread, and dozens of busy ones would starve the model and whichever thread holds the GIL.
    """

    def __init__(self) -> None:
        self._places = threading.Semaphore(max(machine.within_cpu_quota(os.cpu_count() or 1) // CORES_FOR_EACH_MASK, 1))
        self._is_slow = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._places if self._is_slow else nullcontext():
            start = time.thread_time()
            yield
            self._is_slow = time.thread_time() - start > SLOW_SECONDS
