"""Checks and tokenizes requests on the caller's thread, and does there whatever grows with their size."""

from __future__ import annotations

import hashlib
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from core_engine.chat.plan import ReplyParams
from core_engine.config.args import EngineArgs
from core_engine.config.lora import LoRARequest
from core_engine.config.sampling import NO_SEED, SamplingParams, checked
from core_engine.contracts.errors import RequestError
from core_engine.contracts.logits import LogitsProcessor
from core_engine.contracts.step import IntArray
from core_engine.engine.adapters import Adapter
from core_engine.engine.bad_words import BadWords
from core_engine.engine.images.placed import PlacedImage
from core_engine.engine.output.stop_strings import StopStrings
from core_engine.engine.prompts import PromptInput, Prompts
from core_engine.engine.request import Request, checked_claim, grammar_of
from core_engine.engine.router import prefix_keys
from core_engine.engine.scheduling.beam_search import worst_case_blocks
from core_engine.engine.startup import Started
from core_engine.engine.structured.grammar import mask_of
from core_engine.runner.sampling.processors import validate


@dataclass(frozen=True, kw_only=True)
class CheckedParams:
    """Sampling parameters and what follows from them alone. The prompts of a call share one."""

    params: SamplingParams
    eos_token_ids: frozenset[int]
    ignored_eos_ids: frozenset[int]
    stops: StopStrings | None
    stop_tokens: Mapping[int, str]
    bad_words: BadWords | None
    allowed: IntArray | None
    grammar_key: bytes


class Preparer:
    def __init__(self, started: Started, args: EngineArgs, processors: Sequence[type[LogitsProcessor]]) -> None:
        self._started, self._args, self._processors = started, args, processors
        self._model, tokenizer = started.setup.model, started.tokenizer
        self.prompts = Prompts(tokenizer, self._model, started.max_model_len, args)
        eos_token_ids = {*self._model.eos_token_ids, tokenizer.eos_token_id}
        self.eos_token_ids = frozenset(id for id in eos_token_ids if id is not None and id < self._model.vocab_size)
        self._special_ids = {one.content: id for id, one in tokenizer.added_tokens_decoder.items() if one.special}
        self._seeds = random.Random(None if args.seed == NO_SEED else args.seed)
        self._numbers = itertools.count()
        self._groups = itertools.count(1)

    def new_request_id(self) -> str:
        return f"auto-{next(self._numbers)}"

    def new_group(self) -> int:
        return next(self._groups)

    def require_generator(self) -> None:
        if pooler := self._model.pooler:
            raise RequestError(f"'{self._model.source}' does not generate text; use {pooler.task} or score")

    def check(self, params: SamplingParams) -> CheckedParams:
        self.require_generator()
        vocab_size = self._model.vocab_size
        params = checked(params, vocab_size)
        if params.extra_args and not self._processors:
            raise RequestError("nothing would read extra_args; start the engine with logits_processors")
        validate(self._processors, params)
        plan = params.plan if isinstance(params, ReplyParams) else None
        if plan is None and params.thinking_token_budget is not None:
            raise RequestError("thinking_token_budget needs a conversation, whose template shows where reasoning ends")
        if plan and plan.grammar and not plan.lazy and (params.ignore_eos or params.min_tokens):
            raise RequestError("a structured output ends when it is complete; leave out ignore_eos and min_tokens")
        if plan and plan.grammar and not params.detokenize:
            raise RequestError("tools and structured output in a chat need the text; set detokenize=True")
        if plan and plan.grammar and params.allowed_token_ids:
            raise RequestError("allowed_token_ids cannot be combined with tools or a structured output; give one")
        encode, grammar = partial(self.prompts.encode, add_special_tokens=False), grammar_of(params)
        endings = self.eos_token_ids.union(plan.end_ids if plan else ())
        result = CheckedParams(
            params=params,
            eos_token_ids=frozenset() if params.ignore_eos else endings,
            ignored_eos_ids=endings if params.ignore_eos else frozenset(),
            stops=StopStrings(params.stop) if params.stop else None,
            stop_tokens={self._special_ids[stop]: stop for stop in params.stop or () if stop in self._special_ids},
            bad_words=BadWords(params.bad_words, encode, vocab_size) if params.bad_words else None,
            allowed=mask_of(params.allowed_token_ids, -(-vocab_size // 32)) if params.allowed_token_ids else None,
            # By its spelling, since the order of a schema's keys counts.
            grammar_key=hashlib.sha256(ascii(grammar).encode()).digest() if any(grammar) else b"",
        )
        if params.allowed_token_ids:
            _check_some_token_is_left(result)
        return result

    def prepare(
        self,
        prompt: PromptInput,
        params: SamplingParams | CheckedParams,
        request_id: str | None = None,
        *,
        stream: bool = False,
        adapter: LoRARequest | Adapter | None = None,
        owner: str = "",
        group: int = 0,
        priority: int = 0,
    ) -> Request:
        """One that passes fits the cache."""
        shared = params if isinstance(params, CheckedParams) else self.check(params)
        params, (owner, priority) = shared.params, checked_claim(owner, priority)
        read = self.prompts.read(prompt, truncating=params.truncate_prompt_tokens is not None)
        ids = self._fitted(read.token_ids, params)
        room = self._started.max_model_len - len(ids)
        images, found = self.prompts.place(ids, read.images), self._started.adapters.find(adapter)
        request = Request(
            **vars(shared),
            id=self.new_request_id() if request_id is None else request_id,
            prompt=read.text,
            prompt_token_ids=ids,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            vocab_size=self._model.vocab_size,
            cache_salt=read.cache_salt,
            adapter=found,
            processed_logprobs=self._args.logprobs_mode == "processed_logprobs",
            stream=stream,
            images=images,
            spans=tuple(image.span for image in images if self._model.spec.longest_span),
            prefix_keys=self.prefix_keys(ids, read.cache_salt, found, images),
            owner=owner,
            group=group,
            priority=priority,
        )
        if params.use_beam_search:
            self._check_beams_fit(request)
        return request

    def prefix_keys(
        self, ids: list[int], salt: str, adapter: Adapter | None = None, images: Sequence[PlacedImage] = ()
    ) -> Sequence[int]:
        return prefix_keys(ids, salt, adapter, images) if self._args.data_parallel_size > 1 else ()

    def _fitted(self, ids: list[int], params: SamplingParams) -> list[int]:
        limit, keep = self._started.max_model_len, params.truncate_prompt_tokens
        least = max(params.min_tokens, params.max_tokens != 0)
        if keep == -1:
            wanted = params.max_tokens if params.max_tokens and params.max_tokens < limit else least
            keep = max(1, limit - wanted)
        if keep is not None:
            ids = ids[-keep:]
        if limit - len(ids) < least:
            raise RequestError(
                f"the prompt has {len(ids)} tokens, and max_model_len is {limit} for it and its output"
                f"{f' of at least {least}' if least > 1 else ''}; shorten it, set truncate_prompt_tokens, or start "
                "the engine with a larger max_model_len and a cache that holds it"
            )
        return ids

    def _check_beams_fit(self, request: Request) -> None:
        layout, num_blocks = self._started.layout, self._started.num_blocks
        if request.width > (most := self._started.setup.max_sequences):
            raise RequestError(
                f"{request.width} beams must run together, and max_num_seqs is {most}; "
                "use fewer beams or raise max_num_seqs"
            )
        if layout.has_state and request.width > num_blocks[-1]:
            raise RequestError(
                f"{request.width} beams need a state each, and the cache holds {num_blocks[-1]}; "
                "use fewer beams or a larger cache"
            )
        for needed, size in zip(worst_case_blocks(request, layout), num_blocks, strict=True):
            if needed > size:
                raise RequestError(
                    f"{request.width} beams of up to {request.max_tokens} tokens may need {needed} cache blocks, and "
                    f"there are {size}; use fewer beams, a lower max_tokens or a larger cache"
                )


def _check_some_token_is_left(shared: CheckedParams) -> None:
    params = shared.params
    banned = {*(shared.bad_words.last_tokens if shared.bad_words else ())}
    banned.update(shared.eos_token_ids.union(params.stop_token_ids or ()) if params.min_tokens else ())
    if banned.issuperset(params.allowed_token_ids or ()):
        raise RequestError("bad_words and min_tokens may ban every one of allowed_token_ids; allow more")
