"""Runs grammars beside the step loop, so that a slow one holds up only its own request."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from core_engine.config.sampling import StructuredOutputs
from core_engine.contracts.step import IntArray

if TYPE_CHECKING:
    from core_engine.chat.constraints.calls import ReplyGrammar
    from core_engine.engine.structured.grammar import Grammar, GrammarCompiler

_PATIENCE_SECONDS = 0.002
_PATIENCE_WITH_GUESSES = 0.004
_TIMES_TOO_SLOW = 3
_COMPILING_THREADS = 8


class Guessed(NamedTuple):
    """A guessed token, and the grammar and its mask after it."""

    token_id: int
    grammar: Grammar
    mask: IntArray


class MaskWorkers:
    def __init__(self, compiler: GrammarCompiler, max_sequences: int, wake: Callable[[], None]) -> None:
        self._compiler = compiler
        self._wake = wake
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS, "core-engine-grammar")
        self._masking = ThreadPoolExecutor(max_sequences, "core-engine-mask")
        self._guessing = ThreadPoolExecutor(1, "core-engine-guess")
        self._last_guesses: Future[None] | None = None
        self._fresh: list[Future[tuple[Grammar, IntArray]]] = []

    def start(self, structured: StructuredOutputs | None, reply: ReplyGrammar | None, salt: str) -> MaskStream:
        def first() -> tuple[Grammar, IntArray]:
            grammar = self._compiler.compile(structured, salt, reply)
            return grammar, grammar.mask()

        return MaskStream(self, self._compiling.submit(first))

    def advance(self, grammar: Grammar, token_id: int, *, shared: bool) -> Future[tuple[Grammar, IntArray]]:
        own = grammar.fork() if shared else grammar

        def following() -> tuple[Grammar, IntArray]:
            own.accept(token_id)
            return own, own.mask()

        self._fresh.append(self._masking.submit(following))
        return self._fresh[-1]

    def resume(self, start: Grammar, pieces: Sequence[str | int]) -> Future[tuple[Grammar, IntArray]]:
        own = start.fork()

        def following() -> tuple[Grammar, IntArray]:
            own.read(pieces)
            return own, own.mask()

        self._fresh.append(self._masking.submit(following))
        return self._fresh[-1]

    def read_guesses(self, grammar: Grammar, mask: IntArray, guesses: Sequence[int]) -> list[Guessed] | None:
        """As many as the grammar allows and reads in a moment. None if it was too slow for even one."""
        if not _allows(mask, guesses[0]) or (self._last_guesses and not self._last_guesses.done()):
            return []
        own, read, deadline = grammar.fork(), list[Guessed](), time.monotonic() + _PATIENCE_WITH_GUESSES

        def read_on() -> None:  # an error only ends it: the real tokens may not lead there
            for token_id in guesses:
                if read and (time.monotonic() > deadline or not _allows(read[-1].mask, token_id)):
                    return
                own.accept(token_id)
                following = own.mask()
                read.append(Guessed(token_id, own.fork(), following))

        self._last_guesses = self._guessing.submit(read_on)
        is_late = wait([self._last_guesses], _PATIENCE_WITH_GUESSES).not_done
        return None if is_late and not read else read.copy()

    def adopt(self, stream: MaskStream) -> None:
        """From another replica."""
        stream.workers = self
        self._fresh.append(stream.state)

    def settle(self) -> None:
        """Give new masks a moment, so that quick ones do not miss the next step. Late ones wake the loop."""
        if self._fresh:
            for future in wait(self._fresh, _PATIENCE_SECONDS).not_done:
                future.add_done_callback(lambda _: self._wake())
            self._fresh.clear()

    def close(self) -> None:
        for pool in (self._compiling, self._masking, self._guessing):
            pool.shutdown(wait=False, cancel_futures=True)


@dataclass
class MaskStream:
    """One completion's place in its grammar."""

    workers: MaskWorkers
    state: Future[tuple[Grammar, IntArray]]
    shared: bool = False
    guessed: list[Guessed] = field(default_factory=list)
    _times_too_slow: int = 0

    @property
    def takes_guesses(self) -> bool:
        return self._times_too_slow < _TIMES_TOO_SLOW

    def guess(self, token_ids: Sequence[int]) -> int:
        """Fill `guessed`, and say for how many of the tokens there are masks."""
        read = self.workers.read_guesses(*self.state.result(), token_ids)
        self._times_too_slow = self._times_too_slow + 1 if read is None else 0 if read else self._times_too_slow
        self.guessed = read or []
        return len(self.guessed)

    def fork(self) -> MaskStream:
        self.shared = True
        return MaskStream(self.workers, self.state, shared=True)

    def accept(self, token_id: int) -> None:
        if self.guessed and self.guessed[0].token_id == token_id:
            self.state = Future()
            self.state.set_result(self.guessed.pop(0)[1:])
        else:
            self.state, self.guessed = self.workers.advance(self.state.result()[0], token_id, shared=self.shared), []
        self.shared = False

    def after(self, pieces: Sequence[str | int]) -> MaskStream:
        """Another stream, which has read this text and these tokens too."""
        return MaskStream(self.workers, self.workers.resume(self.state.result()[0], pieces))

    def ready(self) -> bool:
        return self.state.done() and self.state.exception() is None

    def error(self) -> BaseException | None:
        return self.state.exception() if self.state.done() else None

    def mask(self) -> IntArray:
        return self.state.result()[1]


def _allows(mask: IntArray, token_id: int) -> bool:
    return bool(mask[token_id // 32] >> token_id % 32 & 1)
