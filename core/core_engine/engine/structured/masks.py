"""Runs grammars beside the step loop, so that a slow one holds up only its own request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING

from core_engine.config.sampling import StructuredOutputs
from core_engine.contracts.step import IntArray

if TYPE_CHECKING:
    from core_engine.chat.constraints.calls import ReplyGrammar
    from core_engine.engine.structured.grammar import Grammar, GrammarCompiler

_PATIENCE_SECONDS = 0.002
_COMPILING_THREADS = 8


class MaskWorkers:
    def __init__(self, compiler: GrammarCompiler, max_sequences: int, wake: Callable[[], None]) -> None:
        self._compiler = compiler
        self._wake = wake
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS, "core-engine-grammar")
        self._masking = ThreadPoolExecutor(max_sequences, "core-engine-mask")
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
        for pool in (self._compiling, self._masking):
            pool.shutdown(wait=False, cancel_futures=True)


@dataclass
class MaskStream:
    """One completion's place in its grammar."""

    workers: MaskWorkers
    state: Future[tuple[Grammar, IntArray]]
    shared: bool = False

    def fork(self) -> MaskStream:
        self.shared = True
        return MaskStream(self.workers, self.state, shared=True)

    def accept(self, token_id: int) -> None:
        self.state = self.workers.advance(self.state.result()[0], token_id, shared=self.shared)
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
