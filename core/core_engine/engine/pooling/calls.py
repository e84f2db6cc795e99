"""`embed`, `classify` and `score`, each as requests to run and a way to read their outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from core_engine.config.pooler import Pooler
from core_engine.config.pooling import PoolingParams, settled
from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import RequestError
from core_engine.engine.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from core_engine.engine.pooling.inputs import Pair, PoolingInputs
from core_engine.engine.pooling.task import PoolingTask
from core_engine.engine.prompts import PromptInput
from core_engine.engine.request import Request, checked_claim

if TYPE_CHECKING:
    from core_engine.engine.engine import Engine

T = TypeVar("T")

Inputs = PromptInput | Iterable[PromptInput]
Params = PoolingParams | Sequence[PoolingParams] | None

_NO_TOKENS = SamplingParams(max_tokens=0, detokenize=False)


@dataclass(frozen=True)
class Call(Generic[T]):
    requests: list[Request]
    make: Callable[..., T]
    """One result's `outputs`, from the numbers of its requests."""
    pairs: list[tuple[int, int]] | None = None
    """Where a result comes of two requests, which they are."""

    def results(self, outputs: Sequence[RequestOutput | None]) -> list[Any]:
        """None for each result that lacks an output."""
        groups: Iterable[Sequence[int]] = self.pairs or ([index] for index in range(len(outputs)))
        return [self._result([outputs[index] for index in group]) for group in groups]

    def _result(self, outputs: Sequence[RequestOutput | None]) -> PoolingRequestOutput[T] | None:
        whole = [output for output in outputs if output is not None and output.pooled is not None]
        if len(whole) < len(outputs):
            return None
        return PoolingRequestOutput(
            request_id="_".join(output.request_id for output in whole),
            outputs=self.make(*(output.pooled for output in whole)),
            prompt_token_ids=[token for output in whole for token in output.prompt_token_ids],
            num_cached_tokens=sum(output.num_cached_tokens for output in whole),
        )


class PoolingCalls:
    """Each method checks and tokenizes all its inputs, on the caller's thread."""

    def __init__(self, engine: Engine, method: str, *, owner: str = "", priority: int = 0) -> None:
        if (pooler := engine.model.pooler) is None:
            raise RequestError(
                f"'{engine.model.source}' generates text, and cannot {method}; use an embedding model or a classifier, "
                'or start this one with runner="pooling" (--runner pooling) to embed with it'
            )
        self._engine, self.pooler = engine, pooler
        self._owner, self._priority = checked_claim(owner, priority)
        self._group = engine.new_group()
        self._inputs = PoolingInputs(engine.model, pooler, engine.prompts, engine.chat, engine.max_model_len)

    def embed(self, inputs: Inputs, params: Params) -> Call[EmbeddingOutput]:
        if self.pooler.task != "embed":
            raise RequestError(
                "this model is a classifier or a reranker; use classify or score (/classify or /v1/rerank), or start "
                'it with convert="embed" (--convert embed) to leave its head out'
            )
        return Call(self._requests(_listed(inputs), params), EmbeddingOutput)

    def classify(self, inputs: Inputs, params: Params) -> Call[ClassificationOutput]:
        if self.pooler.task != "classify":
            raise RequestError("this is an embedding model, which has no classes; use embed or score (/v1/embeddings)")
        return Call(self._requests(_listed(inputs), params), ClassificationOutput)

    def score(
        self, queries: Inputs, documents: Inputs, params: PoolingParams | None, chat_template: str | None = None
    ) -> Call[ScoringOutput]:
        """One query with each document, or as many of both, pair by pair."""
        first, second = _listed(queries), _listed(documents)
        if len(first) not in (1, len(second)):
            raise RequestError(f"there are {len(first)} queries and {len(second)} documents; give one, or one for each")
        places = [(index % len(first), index) for index in range(len(second))]
        if self.pooler.task == "embed":
            if chat_template is not None:
                raise RequestError("an embedding model reads each text alone; leave chat_template out")
            return self._cosines(first, second, places, params)
        if self.pooler.width != 1:
            raise RequestError(f"this model has {self.pooler.width} labels, and a score takes one; use classify")
        pairs = [self._pair(first[query], second[document], chat_template) for query, document in places]
        return Call(self._requests(pairs, params, "documents"), lambda scores: ScoringOutput(scores[0]))

    def _cosines(
        self, queries: list[Any], documents: list[Any], places: list[tuple[int, int]], params: PoolingParams | None
    ) -> Call[ScoringOutput]:
        """Each side gets the checkpoint's prompt for it, if there is one."""
        checked, stated = settled(params, self.pooler, self._engine.max_model_len), self.pooler.text.prompts
        asked = params.prompt_name if params else None

        def side(name: str, texts: list[Any], *prompts: str | None) -> list[Request]:
            prompt = next((one for one in prompts if one in stated), None)
            return self._requests(texts, replace(checked, normalize=True, prompt_name=prompt), name)

        requests = side("queries", queries if places else [], asked, "query")
        requests += side("documents", documents, "document", "passage", "corpus")
        return Call(requests, _cosine, [(query, len(queries) + document) for query, document in places])

    def _pair(self, query: Any, document: Any, chat_template: str | None) -> Pair:
        sides = [self._engine.prompts.fields(side) for side in (query, document)]
        texts = [text for text, ids, _ in sides if text is not None and ids is None]
        if len(texts) < 2:
            raise RequestError("a cross-encoder scores texts; give a pair's own token ids to classify instead")
        return Pair(texts[0], texts[1], chat_template, sides[0][2] or sides[1][2])

    def _requests(self, inputs: Sequence[Any], params: Params, name: str = "inputs") -> list[Request]:
        limit = self._engine.max_model_len
        if not isinstance(params, list | tuple):
            each = [settled(params, self.pooler, limit)] * len(inputs)  # type: ignore[arg-type]
        elif len(each := [settled(own, self.pooler, limit) for own in params]) != len(inputs):
            raise RequestError(
                f"there are {len(inputs)} inputs and {len(each)} PoolingParams; give one, or one for each"
            )
        requests = []
        for index, (given, own) in enumerate(zip(inputs, each, strict=True)):
            try:
                requests.append(self._request(given, own))
            except RequestError as error:
                raise RequestError(f"{name}[{index}]: {error}" if len(inputs) > 1 else str(error)) from None
        return requests

    def _request(self, given: PromptInput | Pair, params: PoolingParams) -> Request:
        read = self._inputs.read(given, params)
        task = PoolingTask(
            positions=_pooled_positions(self.pooler, range(read.unpooled, len(read.token_ids))),
            token_types=read.token_types,
            dimensions=params.dimensions,
            normalize=bool(params.normalize),
            function="identity" if params.use_activation is False else self.pooler.function,
        )
        return Request(
            id=self._engine.preparer.new_request_id(),
            prompt=read.text,
            prompt_token_ids=read.token_ids,
            params=_NO_TOKENS,
            max_tokens=0,
            seed=0,
            eos_token_ids=frozenset(),
            vocab_size=self._engine.model.vocab_size,
            cache_salt=read.cache_salt,
            prefix_keys=self._engine.preparer.prefix_keys(read.token_ids, read.cache_salt),
            spans=(range(len(read.token_ids)),) if self._engine.model.takes_inputs_whole else (),
            pooling=task,
            owner=self._owner,
            group=self._group,
            priority=self._priority,
        )


def _listed(inputs: Inputs) -> list[Any]:
    return [inputs] if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable) else list(inputs)


def _pooled_positions(pooler: Pooler, positions: range) -> range:
    """Where it is one token, the last layer is finished for that token alone."""
    return (
        positions[:1] if pooler.modes == ("cls",) else positions[-1:] if pooler.modes == ("lasttoken",) else positions
    )


def _cosine(first: list[float], second: list[float]) -> ScoringOutput:
    return ScoringOutput(math.fsum(a * b for a, b in zip(first, second, strict=True)))
