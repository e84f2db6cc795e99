"""A request's way through the engine, whatever its API: its place in the queue, its metrics, and its end."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from fastapi import Response
from fastapi.responses import StreamingResponse

from core_engine.chat.template import ChatPrompt
from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import RequestError
from core_engine.engine.async_llm import ResultStream
from core_engine.engine.outputs import RequestOutput
from core_engine.engine.request import Request
from core_engine.server import weights
from core_engine.server.bodies import json_response
from core_engine.server.budget import Reservation
from core_engine.server.errors import ApiError, as_api_error
from core_engine.server.fields import GenerationRequest, QueuedRequest
from core_engine.server.growth import STRETCH_TOKENS, Growth
from core_engine.server.metrics import Progress
from core_engine.server.service import Service
from core_engine.server.settings import MAX_REPEATED_LOGPROBS
from core_engine.server.traffic import Exchange

Json = dict[str, Any]

MAX_TOKENS_ON_LOOP = 512
"""Events for more tokens than this, each logprob counting as one, are written off the event loop."""
_TASKS_AT_ONCE = 64


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int


class QueuedAnswer:
    """What every request to the engine has, whether it generates or pools: an id, a key and its share of memory."""

    id_prefix: ClassVar[str]

    def __init__(self, service: Service, body: QueuedRequest, num_prompts: int) -> None:
        self.service = service
        self.id, self.key, self.created = "", 0, int(time.time())
        self.latest: dict[int, RequestOutput] = {}
        """By prompt. The engine's results are cumulative."""
        self.memory = Reservation()
        self._request, self._num_prompts = body, num_prompts

    def admit(self, cleanup: ExitStack, key: int = 0) -> None:
        admission = self.service.admit(self._request, self._num_prompts, key)
        self.id, self.key = self.id_prefix + cleanup.enter_context(admission), key


class Answer(QueuedAnswer, ABC):
    """A dialect says how its request becomes prompts, and how `latest` is written, whole or as server-sent events."""

    _request: GenerationRequest

    def __init__(self, service: Service, body: GenerationRequest, num_prompts: int = 1) -> None:
        super().__init__(service, body, num_prompts)
        self._adapter = service.check_model(body.model)
        self.model = body.model if self._adapter else service.name
        self._images: Sequence[Any] = ()

    @abstractmethod
    def prepare(self) -> tuple[Iterable[list[int]], SamplingParams]:
        """Runs off the event loop. Many prompts are best tokenized on demand, as each is weighed before the next."""

    @abstractmethod
    def whole(self) -> Json:
        """Runs off the event loop."""

    @abstractmethod
    def events(self, number: int) -> Iterator[bytes]:
        """What is new for this prompt."""

    @abstractmethod
    def is_slow(self, number: int) -> bool:
        """Whether those events are to be written off the event loop."""

    @abstractmethod
    def last_events(self, error: ApiError | None) -> Iterator[bytes]: ...

    async def respond(self, exchange: Exchange) -> Response:
        self.admit(exchange.cleanup, exchange.key)
        self.memory = exchange.memory
        # In two parts, as the first may show that the request is a heavy one.
        requests = await exchange.run(self._checked, *await exchange.run(self._weighed))
        streams = self.service.llm.submit(requests)
        for stream in streams:
            exchange.cleanup.callback(stream.abort)
        exchange.cleanup.callback(self._write_note, exchange)

        results = self._follow(0, streams[0], exchange) if len(streams) == 1 else self._merge(streams, exchange)
        if self._request.stream:
            # Until the first result, a failure such as a bad grammar can still get its own status.
            events = self._stream(await anext(results), results, exchange)
            exchange.last_events = self.last_events
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for _ in results:
            pass
        return await exchange.run(lambda: json_response(self.whole()))

    def chat_tokens(self, prompt: ChatPrompt, *, max_tokens: int | None, add_special_tokens: bool) -> list[int]:
        """For `prepare`. The conversation's images go to the engine with them."""
        service, body = self.service, self._request
        prompt, self._images = service.with_images(prompt, service.salt(body, self.key), self.memory)
        return service.tokens_of(
            prompt, body, self.memory, max_tokens=max_tokens, add_special_tokens=add_special_tokens
        )

    def requests(self) -> list[Request]:
        """For a line of a file. Prompt logprobs are written for every sample, so a short one could fill the memory."""
        token_ids, params = self._weighed()
        entries = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
        if (repeated := (params.n - 1) * sum(map(len, token_ids)) * entries) > MAX_REPEATED_LOGPROBS:
            raise RequestError(
                f"the samples would repeat {repeated} prompt logprobs, and the limit is {MAX_REPEATED_LOGPROBS}; "
                "score the prompt in a request with n=1"
            )
        return self._checked(token_ids, params)

    def usage(self) -> Usage:
        results = list(self.latest.values())  # the event loop may be adding to it
        return Usage(
            prompt=sum(len(result.prompt_token_ids) for result in results),
            cached=sum(result.num_cached_tokens for result in results),
            completion=sum(len(output.token_ids) for result in results for output in result.outputs),
        )

    def _weighed(self) -> tuple[list[list[int]], SamplingParams]:
        self.service.engine.require_generator()
        prompts, params = self.prepare()
        self.memory.add(weights.of_settings(params), "send fewer bad_words")
        token_ids, at_most = [], STRETCH_TOKENS if self._request.token_limit is None else None
        for ids in prompts:
            weight = weights.of_generation(len(ids), params, self.service.engine.max_model_len, at_most)
            self.memory.add(weight, "set a lower max_tokens, or ask for fewer prompts, samples or logprobs")
            token_ids.append(ids)
        return token_ids, params

    def _checked(self, token_ids: list[list[int]], params: SamplingParams) -> list[Request]:
        body = self._request
        shared = {"cache_salt": self.service.salt(body, self.key), "multi_modal_data": {"image": self._images}}
        prompts = [{"prompt_token_ids": ids, **shared} for ids in token_ids]
        requests = self.service.llm.prepare(
            prompts, params, stream=body.stream, adapters=self._adapter, owner=str(self.key), priority=body.priority
        )
        return [self._growing(request) for request in requests] if body.token_limit is None else requests

    def _growing(self, request: Request) -> Request:
        if request.max_tokens <= STRETCH_TOKENS:
            return request
        return replace(request, room=Growth(self.memory, weights.of_output_token(request.params), request.max_tokens))

    async def _follow(self, number: int, stream: ResultStream, exchange: Exchange) -> AsyncIterator[int]:
        """Yields the prompt's number whenever its latest result has changed."""
        progress = Progress(self.service.metrics, exchange.arrival_time)
        async for result in stream:
            self.latest[number] = result
            if len(result.metrics.token_times) - progress.tokens > MAX_TOKENS_ON_LOOP:
                await exchange.run(progress.observe, result)
            else:
                progress.observe(result)
            yield number

    async def _merge(self, streams: Sequence[ResultStream], exchange: Exchange) -> AsyncIterator[int]:
        arrivals: asyncio.Queue[int | Exception | None] = asyncio.Queue(1)

        async def forward(number: int, stream: ResultStream) -> None:
            try:
                async for _ in self._follow(number, stream, exchange):
                    await arrivals.put(number)
                await arrivals.put(None)
            except Exception as error:
                await arrivals.put(error)

        for number, stream in enumerate(streams):
            exchange.cleanup.callback(asyncio.create_task(forward(number, stream)).cancel)
            if number % _TASKS_AT_ONCE == _TASKS_AT_ONCE - 1:
                await asyncio.sleep(0)
        for _ in streams:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival

    async def _stream(self, first: int, results: AsyncIterator[int], exchange: Exchange) -> AsyncIterator[bytes]:
        number: int | None = first
        failure = None
        written: list[bytes] = []  # events are numbered, so those before a failure must go out too
        try:
            while number is not None:
                if self.is_slow(number):
                    await exchange.run(written.extend, self.events(number))
                else:
                    written.extend(self.events(number))
                yield b"".join(written)
                written.clear()
                number = await anext(results, None)
        except Exception as error:
            failure = as_api_error(error)
        exchange.last_events = None
        yield b"".join([*written, *self.last_events(failure)])

    def _write_note(self, exchange: Exchange) -> None:
        usage = self.usage()
        exchange.note = f" {self.id} prompt_tokens={usage.prompt} completion_tokens={usage.completion}"
