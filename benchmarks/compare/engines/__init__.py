"""An engine is a module whose `load(path)` returns a `Generate`: greedy, ignoring the end-of-text token."""

import os
from collections.abc import Callable
from pathlib import Path

Tokens = list[list[int]]
Generate = Callable[[Tokens, int], Tokens]


def count_cores() -> int:
    """Those that this process may use. Both engines' own defaults leave hyperthreads out."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
