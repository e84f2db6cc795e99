"""An engine is a module whose `load(path)` returns a `Generate`: greedy, ignoring the end-of-text token."""

from collections.abc import Callable

Tokens = list[list[int]]
Generate = Callable[[Tokens, int], Tokens]
