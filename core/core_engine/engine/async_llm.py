"""The asyncio interface. Steps run on the engine's own thread, so the event loop stays free."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from core_engine.config.lora import LoRARequest
from core_engine.config.pooling import PoolingParams, truncating
from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import EngineError
from core_engine.engine.frontend import AdapterChoice, Frontend, Params
from core_engine.engine.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    is_last,
)
from core_engine.engine.prompts import PromptInput

if TYPE_CHECKING:
    from core_engine.engine.engine import Engine
    from core_engine.engine.pooling.calls import Call, Inputs
    from core_engine.engine.request import Request
    from core_engine.engine.scheduling.batcher import Delivery


class ResultStream:
    """One request's outputs. They are cumulative, so only the newest is kept for a reader that falls behind."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self.request = request
        self._engine = engine
        self._arrived = asyncio.Event()
        self._newest: RequestOutput | EngineError
        self._ended = False

    def __aiter__(self) -> ResultStream:
        return self

    async def __anext__(self) -> RequestOutput:
        if self._ended:
            raise StopAsyncIteration
        await self._arrived.wait()
        self._arrived.clear()
        self._ended = is_last(self._newest)
        if isinstance(self._newest, EngineError):
            raise self._newest
        return self._newest

    def abort(self) -> None:
        self._engine.cancel(self.request)

    def put(self, outcome: RequestOutput | EngineError) -> None:
        self._newest = outcome
        self._arrived.set()


@dataclass(frozen=True)
class _LoopSink:
    """Equal for one event loop, so that a step wakes it once however many requests advanced."""

    loop: asyncio.AbstractEventLoop
    streams: dict[Request, ResultStream] = field(compare=False)

    def __call__(self, deliveries: list[Delivery]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is listening
            self.loop.call_soon_threadsafe(self._hand_over, deliveries)

    def _hand_over(self, deliveries: list[Delivery]) -> None:
        for request, outcome in deliveries:
            (self.streams.pop(request) if is_last(outcome) else self.streams[request]).put(outcome)


class AsyncLLM(Frontend):
    """Loads a model and streams results to coroutines."""

    async def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        owner: str = "",
    ) -> AsyncGenerator[RequestOutput]:
        """Cumulative outputs, the last with `finished` set. Leaving the loop early aborts the request."""
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        prepare = partial(self.engine.prepare, owner=owner, group=self.engine.new_group(), priority=priority)
        request = await asyncio.to_thread(prepare, prompt, params, request_id, stream=True, adapter=lora_request)
        [stream] = self.submit([request])
        try:
            async for output in stream:
                yield output
        finally:
            stream.abort()

    async def embed(
        self,
        prompts: Inputs,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        owner: str = "",
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """As `LLM.embed`. If it is cancelled or an input fails, the others are aborted."""
        calls = self._pooling_calls("embed", {}, owner, priority)
        params = truncating(pooling_params, truncate_prompt_tokens)
        return await self._pool(partial(calls.embed, prompts, params))

    async def classify(
        self,
        prompts: Inputs,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        owner: str = "",
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """As `LLM.classify`."""
        calls = self._pooling_calls("classify", {}, owner, priority)
        params = truncating(pooling_params, truncate_prompt_tokens)
        return await self._pool(partial(calls.classify, prompts, params))

    async def score(
        self,
        queries: Inputs,
        documents: Inputs,
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        priority: int = 0,
        owner: str = "",
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """As `LLM.score`."""
        calls = self._pooling_calls("score", {}, owner, priority)
        params = truncating(pooling_params, truncate_prompt_tokens)
        return await self._pool(partial(calls.score, queries, documents, params, chat_template))

    def prepare(
        self,
        prompts: Sequence[PromptInput],
        params: Params,
        *,
        stream: bool,
        adapters: AdapterChoice = None,
        owner: str = "",
        group: int | None = None,
        priority: int = 0,
    ) -> list[Request]:
        """Check all the prompts, on any thread. Without `stream`, each request will yield only its last output.

        They form a group of their own, unless one from `engine.new_group` is given.
        """
        return self._prepare(
            prompts, params, stream=stream, adapters=adapters, owner=owner, group=group, priority=priority
        )

    def submit(self, requests: list[Request]) -> list[ResultStream]:
        """Queue all the prepared requests, or none."""
        self.engine.submit(requests, _LoopSink(asyncio.get_running_loop(), self._streams))
        streams = [ResultStream(self.engine, request) for request in requests]
        self._streams.update(zip(requests, streams, strict=True))
        return streams

    async def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". One that has already ended is left alone."""
        self.engine.abort(request_id)

    async def _pool(self, prepare: Callable[[], Call[Any]]) -> list[Any]:
        call = await asyncio.to_thread(prepare)
        streams = self.submit(call.requests)
        try:
            return call.results([await anext(stream) for stream in streams])
        finally:
            for stream in streams:
                stream.abort()

    @cached_property
    def _streams(self) -> dict[Request, ResultStream]:
        return {}
