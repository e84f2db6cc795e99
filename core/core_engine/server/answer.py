"""Turns the engine's cumulative results into one response, whole or as server-sent events."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from core_engine.config.sampling import SamplingParams
from core_engine.engine.async_llm import ResultStream
from core_engine.engine.outputs import CompletionOutput, RequestOutput
from core_engine.engine.request import Request
from core_engine.server.errors import as_api_error
from core_engine.server.gate import Exchange
from core_engine.server.protocol import GenerationRequest
from core_engine.server.service import Service
from core_engine.server.vocabulary import Position, prompt_logprobs

Json = dict[str, Any]

MAX_LOGPROBS_ON_LOOP = 256
"""A chunk with logprobs for more tokens than this is written off the event loop."""


@dataclass(frozen=True, slots=True)
class Piece:
    """What one choice has gained since it was last sent. Unstreamed, that is all of it."""

    index: int
    prompt_number: int
    result: RequestOutput
    output: CompletionOutput
    first: bool
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Position]
    finish_reason: str | None
    stop_reason: int | str | None


class Answer(ABC):
    """A subclass says how a request becomes prompts, and how a piece is written as a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_choices: ClassVar[bool]
    """Where vLLM's clients look for the prompt's ids and logprobs: in each choice, or else beside the choices."""

    def __init__(self, service: Service, body: GenerationRequest, num_prompts: int) -> None:
        self.service = service
        self.is_slow_to_finish = False
        self._body = body
        self._num_prompts = num_prompts
        self._latest: dict[int, RequestOutput] = {}
        self._sent: dict[int, tuple[int, int] | None] = {}
        """By choice: the characters and tokens sent so far, or None once it is finished."""

    @abstractmethod
    def prepare(self) -> tuple[list[list[int]], SamplingParams]:
        """Runs off the event loop."""

    @abstractmethod
    def choice(self, piece: Piece) -> Json: ...

    async def respond(self, exchange: Exchange) -> Response:
        body = self._body
        admission = self.service.admit(body, self._num_prompts, exchange.key)
        request_id = f"{self.id_prefix}-{exchange.cleanup.enter_context(admission)}"
        kind = self.chunk_object if body.stream else self.whole_object
        head = {"id": request_id, "object": kind, "created": int(time.time()), "model": self.service.name}

        streams = self.service.llm.submit(await asyncio.to_thread(self.requests, exchange.key))
        for stream in streams:
            exchange.cleanup.callback(stream.abort)
        exchange.cleanup.callback(self._write_note, exchange, request_id)

        results = self._follow(0, streams[0]) if len(streams) == 1 else self._merge(streams, exchange)
        if body.stream:
            # Until the first result, a failure such as a bad grammar can still get its own status.
            events = self._events(head, await anext(results), results)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for _ in results:
            pass
        return Response(await asyncio.to_thread(self._whole, head), media_type="application/json")

    def requests(self, key: int = 0) -> list[Request]:
        token_ids, params = self.prepare()
        salt = f"{key}:{self._body.cache_salt or ''}"  # a hit in the cache would tell one key what another had sent
        prompts = [{"prompt_token_ids": ids, "cache_salt": salt} for ids in token_ids]
        return self.service.llm.prepare(prompts, params, stream=self._body.stream)

    async def _follow(self, number: int, stream: ResultStream) -> AsyncIterator[int]:
        """Yields the prompt's number whenever its latest result has changed."""
        seen = None
        async for result in stream:
            self._latest[number] = result
            seen = self.service.metrics.observe(result, seen)
            yield number

    async def _merge(self, streams: Sequence[ResultStream], exchange: Exchange) -> AsyncIterator[int]:
        arrivals: asyncio.Queue[int | Exception | None] = asyncio.Queue(1)

        async def forward(number: int, stream: ResultStream) -> None:
            try:
                async for _ in self._follow(number, stream):
                    await arrivals.put(number)
                await arrivals.put(None)
            except Exception as error:
                await arrivals.put(error)

        for number, stream in enumerate(streams):
            exchange.cleanup.callback(asyncio.create_task(forward(number, stream)).cancel)
        for _ in streams:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival

    def _whole(self, head: Json) -> bytes:
        choices = [choice for number in sorted(self._latest) for choice in self._new_choices(number)]
        return to_json({**head, "choices": choices, "usage": self._usage(), **self._beside_choices()})

    async def _events(self, head: Json, first: int, results: AsyncIterator[int]) -> AsyncIterator[bytes]:
        options = self._body.stream_options
        number: int | None = first
        try:
            while number is not None:
                usage = {"usage": self._usage() if options.continuous_usage_stats else None}
                tail = usage if options.include_usage else {}
                events = self._new_events(number, {**head, **tail})
                yield await asyncio.to_thread(b"".join, events) if self._is_slow(number) else b"".join(events)
                number = await anext(results, None)
            if options.include_usage:
                yield _event({**head, "choices": [], "usage": self._usage()})
        except Exception as error:
            yield _event(as_api_error(error).body())
        yield b"data: [DONE]\n\n"

    def _is_slow(self, number: int) -> bool:
        if self.is_slow_to_finish and any(output.finish_reason for output in self._latest[number].outputs):
            return True
        return self._unsent_logprobs(number) > MAX_LOGPROBS_ON_LOOP

    def _unsent_logprobs(self, number: int) -> int:
        result, count = self._latest[number], 0
        for output in result.outputs:
            index = number * self._body.n + output.index
            if index not in self._sent:
                count += len(result.prompt_logprobs or ()) + len(output.logprobs or ())
            elif (sent := self._sent[index]) and output.logprobs:
                count += len(output.logprobs) - sent[1]
        return count

    def _new_events(self, number: int, common: Json) -> Iterator[bytes]:
        is_first = not self._sent
        for choice in self._new_choices(number):
            yield _event({**common, "choices": [choice], **(self._beside_choices() if is_first else {})})
            is_first = False

    def _new_choices(self, number: int) -> Iterator[Json]:
        result = self._latest[number]
        for output in result.outputs:
            if piece := self._next_piece(number, result, output):
                choice = {"index": piece.index, **self.choice(piece), "stop_reason": piece.stop_reason}
                if self._body.return_token_ids:
                    choice["token_ids"] = piece.token_ids
                if piece.first and self.prompt_in_choices:
                    choice |= self._about_prompt(result)
                yield choice

    def _beside_choices(self) -> Json:
        return {} if self.prompt_in_choices else self._about_prompt(self._latest[0])

    def _about_prompt(self, result: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": result.prompt_token_ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(result.prompt_logprobs or ())
        return fields

    def _next_piece(self, number: int, result: RequestOutput, output: CompletionOutput) -> Piece | None:
        index = number * self._body.n + output.index
        first, sent = index not in self._sent, self._sent.get(index, (0, 0))
        now = None if output.finish_reason else (len(output.text), len(output.token_ids))
        if sent is None or sent == now:
            return None
        self._sent[index] = now
        text, token_ids, logprobs = (
            output.text[sent[0] :],
            output.token_ids[sent[1] :],
            (output.logprobs or [])[sent[1] :],
        )
        ending = output.finish_reason, output.stop_reason
        return Piece(index, number, result, output, first, text, token_ids, logprobs, *ending)

    def _usage(self) -> Json:
        results = self._latest.values()
        prompt = sum(len(result.prompt_token_ids) for result in results)
        completion = sum(len(output.token_ids) for result in results for output in result.outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.num_cached_tokens for result in results)},
        }

    def _write_note(self, exchange: Exchange, request_id: str) -> None:
        exchange.note = " {} prompt_tokens={prompt_tokens} completion_tokens={completion_tokens}".format(
            request_id, **self._usage()
        )


def _event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
