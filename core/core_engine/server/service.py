"""The served model: what every API needs to get from a request to the engine."""

import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from core_engine.chat.request import ChatRequest
from core_engine.chat.template import ChatPrompt
from core_engine.chat.turn import Chat
from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import RequestError
from core_engine.engine.adapters import Adapter
from core_engine.engine.async_llm import AsyncLLM
from core_engine.engine.prompts import MAX_CHARACTERS_PER_TOKEN, text_of
from core_engine.server import long_text, weights
from core_engine.server.adapters import ServedAdapters
from core_engine.server.budget import Reservation
from core_engine.server.errors import ApiError, busy
from core_engine.server.fields import GenerationRequest, ModelRequest, QueuedRequest, SamplingFields
from core_engine.server.metrics import Metrics
from core_engine.server.settings import LONG_TEXT_CHARACTERS, MAX_SEQUENCES, ServerSettings
from core_engine.server.traffic import Exchange, Traffic
from core_engine.server.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MAX_FIELD_WARNINGS = 100


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.engine = llm.engine
        self.defaults = llm.engine.sampling_defaults
        self.settings = settings
        self.chat = Chat(llm.engine.tokenizer, settings.chat, why_no_images=llm.engine.model.why_no_images)
        self.name = settings.model_names[0]
        self.adapters = ServedAdapters(llm.engine.adapters, settings)
        self.created = int(time.time())
        self.traffic = Traffic(settings)
        self.metrics = Metrics(self.name, self.engine.stats, self.traffic.budget)
        self.vocabulary = Vocabulary(self.engine.tokenizer)
        self._pending: dict[tuple[int, str], int] = {}
        self._unknown_fields: set[str] = set()

    def check_model(self, name: str | None) -> Adapter | None:
        """The adapter of that name, or None for the model itself."""
        adapters = self.adapters.by_name
        if name and name not in self.settings.model_names and name not in adapters:
            served = ", ".join(map(repr, [self.name, *adapters]))
            message = f"the model {name[:200]!r} does not exist; this server has {served}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return adapters.get(name or "")

    def check(self, body: ModelRequest) -> None:
        self.check_model(body.model)
        for name in body.unknown_fields:
            if len(self._unknown_fields) < MAX_FIELD_WARNINGS and name[:100] not in self._unknown_fields:
                self._unknown_fields.add(name[:100])
                logger.warning("requests have a field %r, which this server ignores", name[:100])

    @contextmanager
    def admit(self, body: QueuedRequest, num_prompts: int, key: int) -> Iterator[str]:
        """Holds a place in the queue, and gives the request's id. Each key has ids of its own."""
        self.check(body)
        if (sequences := num_prompts * body.samples) > MAX_SEQUENCES:
            raise RequestError(f"the request asks for {sequences} sequences; the limit is {MAX_SEQUENCES}")
        request_id = body.request_id or uuid.uuid4().hex
        if (key, request_id) in self._pending:
            raise ApiError(400, f"the request id {request_id!r} is in use; choose another", param="request_id")
        self._pending[key, request_id] = self._places_for(num_prompts, key)
        try:
            yield request_id
        finally:
            del self._pending[key, request_id]

    def _places_for(self, num_prompts: int, key: int) -> int:
        """Of --max-pending-requests. With several keys, none takes more than it leaves free, but for the last place."""
        limit, is_shared = self.settings.max_pending_requests, self.traffic.has_several_keys
        if not limit:
            return num_prompts
        if not self._pending:  # however large, or it could never run
            return min(num_prompts, (limit + 1) // 2) if is_shared else num_prompts
        left = limit - sum(self._pending.values()) - num_prompts
        held = sum(places for (owner, _), places in self._pending.items() if owner == key)
        if left < 0:
            raise busy(f"the queue is full: the server holds at most {limit} prompts; try again shortly")
        if is_shared and held + num_prompts > left + 1:
            share = f"this key would have {held + num_prompts} of the queue's {limit} places"
            raise busy(f"{share}, and the others are kept; try again shortly, or send fewer prompts")
        return num_prompts

    def sampling_params(self, body: GenerationRequest, **particular: Any) -> SamplingParams:
        given = {name: getattr(body, name) for name in SamplingFields.model_fields.keys() & body.model_fields_set}
        if body.do_sample is False:
            given["temperature"] = 0
        elif body.do_sample and self.defaults.values.get("temperature") == 0:
            given.setdefault("temperature", 1)
        params = self.defaults.params(**given | particular)
        penalties = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        if penalties and -1 != body.repeat_last_n < self.engine.max_model_len:
            raise RequestError("repeat_last_n is not supported while a penalty is on: penalties count the whole text")
        return params

    def salt(self, body: ModelRequest, key: int) -> str:
        """A cache hit would tell one key what another had sent."""
        return f"{key}:{getattr(body, 'cache_salt', None) or ''}"

    def with_images(self, prompt: ChatPrompt, salt: str, memory: Reservation) -> tuple[ChatPrompt, Sequence[Any]]:
        """As `Prompts.with_images`. They are decoded one at a time, and kept as the files that they came as."""
        if not prompt.images:
            return prompt, []
        pictures = self.engine.prompts.images.within_limits(prompt.images)
        weight = max(picture.width * picture.height for picture in pictures) * weights.DECODED_PIXEL
        with memory.meanwhile(weight, "scale the images down"):
            return self.engine.prompts.with_images(replace(prompt, images=tuple(pictures)), salt)

    def counted_chat(self, request: ChatRequest, body: ModelRequest, exchange: Exchange) -> ChatPrompt:
        """For `encode`, with its images' tokens."""
        return self.with_images(self.chat.render(request), self.salt(body, exchange.key), exchange.memory)[0]

    def encode(
        self, prompt: str | ChatPrompt, memory: Reservation, *, add_special_tokens: bool, must_fit: bool
    ) -> list[int]:
        """Slow for long text: call it off the event loop."""
        tokens, text, prompts = self.engine.max_model_len, text_of(prompt), self.engine.prompts
        limit = max(tokens * MAX_CHARACTERS_PER_TOKEN, 0 if must_fit else LONG_TEXT_CHARACTERS)
        if len(text) > limit:
            message = f"{_context_of(tokens)} {len(text)} characters, and at most {limit} are read; shorten it"
            raise ApiError(400, message, code="context_length_exceeded")
        if must_fit and prompts.is_far_too_long(text):
            message = f"{_context_of(tokens)} far more in its {len(text)} characters; shorten it"
            raise ApiError(400, message, code="context_length_exceeded")

        def weighed(piece: str | ChatPrompt, add_special_tokens: bool = False) -> list[int]:
            with memory.meanwhile(weights.of_tokenizing(text_of(piece)), "shorten the text"):
                ids = prompts.encode(piece, add_special_tokens=add_special_tokens)
            memory.add(len(ids) * weights.PROMPT_TOKEN, "shorten the text")
            return ids

        if not isinstance(prompt, str) or len(prompt) <= 2 * long_text.PIECE_CHARACTERS:
            return weighed(prompt, add_special_tokens)
        pieces = long_text.pieces(prompt, partial(prompts.encode, add_special_tokens=False))
        ids = [id for piece in pieces for id in weighed(piece)]
        return prompts.with_special_tokens(ids) if add_special_tokens else ids

    def tokens_of(
        self,
        prompt: str | ChatPrompt | list[int],
        body: GenerationRequest,
        memory: Reservation,
        *,
        max_tokens: int | None,
        add_special_tokens: bool,
    ) -> list[int]:
        """A prompt's token ids, if the answer fits after them."""
        limit, keep = self.engine.max_model_len, body.truncate_prompt_tokens
        if not isinstance(prompt, list):
            encode = partial(self.encode, add_special_tokens=add_special_tokens, must_fit=keep is None)
            prompt = encode(prompt, memory) if prompt else []
        length = len(prompt) if keep is None else min(len(prompt), max(keep, 0))  # -1 keeps what fits
        if length + (1 if max_tokens is None else max_tokens) > limit:
            sizes = f"{_context_of(limit)} {length} and the answer may have {max_tokens or 1}"
            message = f"{sizes}; shorten it or lower max_tokens"
            raise ApiError(400, message, code="context_length_exceeded")
        return prompt


def _context_of(tokens: int) -> str:
    return f"this model's maximum context length is {tokens} tokens, but the prompt has"
