"""An engine is a module whose `load(path)` returns a `Generate`: greedy, ignoring the end-of-text token."""

import os
from collections.abc import Callable

Tokens = list[list[int]]
Generate = Callable[[Tokens, int], Tokens]
THREADS_VARIABLE = "OMP_NUM_THREADS"


def threads() -> int:
    """The same for every engine."""
    return int(os.environ[THREADS_VARIABLE])
