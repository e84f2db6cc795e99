"""A pooling request's way through the engine, and the shape of its answer on each route."""

import asyncio
import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

import numpy as np
from fastapi import Response

from core_engine.config.pooling import PoolingParams
from core_engine.contracts.errors import RequestError
from core_engine.engine.pooling.calls import Call, PoolingCalls
from core_engine.engine.request import Request
from core_engine.server import weights
from core_engine.server.answer import Json, QueuedAnswer
from core_engine.server.apis.pooling.request import (
    EmbeddingRequest,
    InputRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from core_engine.server.bodies import json_response
from core_engine.server.metrics import Progress
from core_engine.server.service import Service
from core_engine.server.settings import LONG_TEXT_CHARACTERS, MAX_BODY_BYTES
from core_engine.server.traffic import Exchange

_REMEDY = "send fewer or shorter inputs"


class PoolingAnswer(QueuedAnswer, ABC):
    """As `Answer`, for a request that generates nothing and so is never streamed."""

    _request: PoolingRequest

    @abstractmethod
    def call(self, params: PoolingParams) -> Call[Any]: ...

    @abstractmethod
    def content(self, outputs: list[Any]) -> Json: ...

    async def respond(self, exchange: Exchange) -> Response:
        self.admit(exchange.cleanup, exchange.key)
        self.memory = exchange.memory
        streams = self.service.llm.submit(await exchange.run(self.requests))
        for stream in streams:
            exchange.cleanup.callback(stream.abort)
        for number, stream in enumerate(streams):
            self.latest[number] = await anext(stream)
            Progress(self.service.metrics, exchange.arrival_time).observe(self.latest[number])
            await asyncio.sleep(0)  # thousands may have ended behind one that was slow
        exchange.note = f" {self.id} prompt_tokens={self._tokens()}"
        return await exchange.run(lambda: json_response(self.whole()))

    def requests(self) -> list[Request]:
        given = self._request.model_dump(include={field.name for field in fields(PoolingParams)})
        with ExitStack() as self._tokenizing:
            self._call = self.call(PoolingParams(**given))
        tokens = sum(len(request.prompt_token_ids) for request in self._call.requests)
        self.memory.add(tokens * weights.PROMPT_TOKEN, _REMEDY)
        return self._call.requests

    def whole(self) -> Json:
        results = self._call.results([self.latest[number] for number in range(len(self.latest))])
        content = self.content([result.outputs for result in results])
        usage = {"prompt_tokens": self._tokens(), "total_tokens": self._tokens()}
        head = {"id": self.id, "object": "list", "created": self.created, "model": self.service.name}
        return head | content | {"usage": usage}

    def calls(self, method: str) -> PoolingCalls:
        return PoolingCalls(self.service.engine, method, owner=str(self.key), priority=self._request.priority)

    def prompts(self, inputs: list[Any], repeats: int = 1) -> list[Json]:
        """Each is tokenized `repeats` times, and with truncation nothing else bounds that work."""
        lengths = [len(one) for one in inputs if isinstance(one, str)]
        if (longest := max(lengths, default=0)) > LONG_TEXT_CHARACTERS:
            raise RequestError(f"a text has {longest} characters, and the limit is {LONG_TEXT_CHARACTERS}; shorten it")
        if sum(lengths) * repeats > MAX_BODY_BYTES:
            raise RequestError(f"the pairs have over {MAX_BODY_BYTES} characters; shorten the query, or send fewer")
        pooler = self.service.engine.model.pooler
        assert pooler
        self.memory.add(len(inputs) * (weights.SEQUENCE + pooler.width * weights.POOLED_NUMBER), _REMEDY)
        # Texts are tokenized one at a time, and until then their tokens can only be guessed.
        guessed = sum(min(length // 3, self.service.engine.max_model_len) for length in lengths) * repeats
        working = max((weights.of_tokenizing(one) for one in inputs if isinstance(one, str)), default=0)
        self._tokenizing.enter_context(self.memory.meanwhile(working + guessed * weights.PROMPT_TOKEN, _REMEDY))
        salt = self.service.salt(self._request, self.key)
        return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one, "cache_salt": salt} for one in inputs]

    def score(self, queries: list[str], documents: list[str], params: PoolingParams) -> Call[Any]:
        engine = self.service.engine
        is_paired = engine.model.pooler is not None and engine.model.pooler.task == "classify"
        return self.calls("score").score(
            self.prompts(queries, len(documents) if is_paired and len(queries) == 1 else 1),
            self.prompts(documents),
            params,
            self.service.settings.chat.chat_template if is_paired else None,
        )

    def _tokens(self) -> int:
        return sum(len(result.prompt_token_ids) for result in self.latest.values())


class EmbeddingAnswer(PoolingAnswer):
    id_prefix = "embd-"

    def __init__(self, service: Service, body: EmbeddingRequest) -> None:
        self._inputs, self._in_base64 = _listed(body.input), body.encoding_format == "base64"
        super().__init__(service, body, len(self._inputs))

    def call(self, params: PoolingParams) -> Call[Any]:
        return self.calls("embed").embed(self.prompts(self._inputs), params)

    def content(self, outputs: list[Any]) -> Json:
        vectors = [output.embedding for output in outputs]
        if self._in_base64:
            vectors = [base64.b64encode(np.array(vector, "<f4").tobytes()).decode() for vector in vectors]
        return {"data": [{"index": i, "object": "embedding", "embedding": one} for i, one in enumerate(vectors)]}


class ClassifyAnswer(PoolingAnswer):
    id_prefix = "classify-"

    def __init__(self, service: Service, body: InputRequest) -> None:
        self._inputs = _listed(body.input)
        super().__init__(service, body, len(self._inputs))

    def call(self, params: PoolingParams) -> Call[Any]:
        calls = self.calls("classify")
        self._labels = calls.pooler.labels
        return calls.classify(self.prompts(self._inputs), params)

    def content(self, outputs: list[Any]) -> Json:
        def entry(index: int, probs: list[float]) -> Json:
            label = self._labels[probs.index(max(probs))]
            return {"index": index, "label": label, "probs": probs, "num_classes": len(probs)}

        return {"data": [entry(index, output.probs) for index, output in enumerate(outputs)]}


class ScoreAnswer(PoolingAnswer):
    id_prefix = "score-"

    def __init__(self, service: Service, body: ScoreRequest) -> None:
        self._queries, self._documents = _listed(body.queries), _listed(body.documents)
        super().__init__(service, body, len(self._documents))

    def call(self, params: PoolingParams) -> Call[Any]:
        return self.score(self._queries, self._documents, params)

    def content(self, outputs: list[Any]) -> Json:
        return {"data": [{"index": i, "object": "score", "score": one.score} for i, one in enumerate(outputs)]}


class RerankAnswer(PoolingAnswer):
    id_prefix = "rerank-"

    def __init__(self, service: Service, body: RerankRequest) -> None:
        self.body, self._documents = body, [one if isinstance(one, str) else one.text for one in body.documents]
        super().__init__(service, body, len(self._documents))

    def call(self, params: PoolingParams) -> Call[Any]:
        return self.score([self.body.query], self._documents, params)

    def content(self, outputs: list[Any]) -> Json:
        def entry(index: int) -> Json:
            document = {"document": {"text": self._documents[index]}} if self.body.return_documents else {}
            return {"index": index, **document, "relevance_score": outputs[index].score}

        best_first = sorted(range(len(outputs)), key=lambda index: -outputs[index].score)
        return {"results": list(map(entry, best_first[: self.body.top_n or None]))}


POOLING_ROUTES: Mapping[str, tuple[type[PoolingRequest], Callable[[Service, Any], PoolingAnswer]]] = {
    "/v1/embeddings": (EmbeddingRequest, EmbeddingAnswer),
    "/classify": (InputRequest, ClassifyAnswer),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreRequest, ScoreAnswer)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (RerankRequest, RerankAnswer)),
}
"""Each one's body and answer."""


def _listed(given: str | list[Any]) -> list[Any]:
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given
