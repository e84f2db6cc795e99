"""Accepts requests from any thread, hands them to replicas, and passes their outputs back."""

import itertools
import logging
import os
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from core_engine.chat.plan import ReplyParams
from core_engine.chat.turn import Chat
from core_engine.config.args import EngineArgs
from core_engine.config.lora import LoRARequest
from core_engine.config.sampling import NO_SEED, SamplingParams, checked
from core_engine.contracts.errors import EngineError, RequestError
from core_engine.contracts.logits import LogitsProcessor
from core_engine.engine.adapters import Adapter
from core_engine.engine.bad_words import BadWords
from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.output.text import Detokenizer
from core_engine.engine.outputs import EngineStats, ReplicaStats, is_last
from core_engine.engine.prompts import PromptInput, Prompts
from core_engine.engine.replica import Replica
from core_engine.engine.request import Request, checked_claim
from core_engine.engine.router import Router
from core_engine.engine.scheduling.batcher import Batcher, Delivery
from core_engine.engine.scheduling.beam_search import worst_case_blocks
from core_engine.engine.scheduling.images import HeldImages
from core_engine.engine.scheduling.scheduler import Scheduler
from core_engine.engine.startup import Started, start
from core_engine.engine.structured.grammar import GrammarCompiler
from core_engine.engine.structured.stops import StopCheck
from core_engine.engine.weights import Weights
from core_engine.runner.sampling.processors import Processors, load_classes, validate

logger = logging.getLogger(__name__)

Sink = Callable[[list[Delivery]], None]
"""Called on an engine thread with one step's outputs. It must not block or raise."""


@dataclass
class _Ticket:
    sink: Sink
    has_sent: bool = False


def _processors_for_each_replica(classes: Sequence[type[LogitsProcessor]], started: Started) -> list[Processors]:
    model, sequences, length = started.setup.model, started.setup.max_sequences, started.max_model_len
    config = SimpleNamespace(  # what processors read of vLLM's
        model_config=SimpleNamespace(model=model.source, max_model_len=length, get_vocab_size=lambda: model.vocab_size),
        scheduler_config=SimpleNamespace(max_num_seqs=sequences),
        speculative_config=None,
    )
    try:
        sizes = {"sequences": sequences, "length": length, "vocab_size": model.vocab_size}
        return [Processors(classes, config, **sizes) for _ in started.executors]
    except BaseException:
        for executor in started.executors:
            executor.close()
        raise


class Engine:
    def __init__(self, args: EngineArgs) -> None:
        self._processor_classes = load_classes(args.logits_processors or ())
        started = start(args)
        processors = _processors_for_each_replica(self._processor_classes, started)
        self.model = started.setup.model
        self.tokenizer = started.tokenizer
        self.sampling_defaults = started.sampling_defaults
        self.adapters = started.adapters
        self.max_model_len = started.max_model_len
        self.prompts = Prompts(self.tokenizer, self.model, self.max_model_len, args)
        self.chat = Chat(self.tokenizer, why_no_images=self.model.why_no_images)
        self.failure: EngineError | None = None
        self._layout, self._num_blocks = started.layout, started.num_blocks
        self._max_sequences = started.setup.max_sequences
        eos_token_ids = {*self.model.eos_token_ids, self.tokenizer.eos_token_id}
        self._eos_token_ids = frozenset(id for id in eos_token_ids if id is not None and id < self.model.vocab_size)
        self._special_ids = {one.content: id for id, one in self.tokenizer.added_tokens_decoder.items() if one.special}
        self._pid = os.getpid()
        self._seeds = random.Random(None if args.seed == NO_SEED else args.seed)
        self._numbers = itertools.count()
        self._groups = itertools.count(1)

        # Reentrant, because the garbage collector may close an engine on a thread that holds it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._is_paused = False
        self._weights = Weights(started.setup, started.num_blocks, self._on_workers)
        self._reports_processed_logprobs = args.logprobs_mode == "processed_logprobs"
        self._tickets: dict[Request, _Ticket] = {}
        self._by_id: dict[str, Request] = {}
        self._router = Router(len(started.executors))
        detokenizer = Detokenizer(self.tokenizer)
        grammars = GrammarCompiler(self.tokenizer, self.model.vocab_size, self._eos_token_ids)
        self._stop_check = StopCheck(grammars, self._deliver)
        self._replicas: list[Replica] = []
        prefix_caching = args.enable_prefix_caching and not self.model.takes_inputs_whole
        spec = self.model.spec
        for executor, its_processors in zip(started.executors, processors, strict=True):
            scheduler = Scheduler(
                CacheManager(started.layout, started.num_blocks, prefix_caching=prefix_caching),
                max_sequences=started.setup.max_sequences,
                max_tokens=started.setup.token_budget or started.setup.max_tokens,
                max_drafts=args.prompt_lookup_tokens,
                adapter_slots=started.setup.adapter_slots,
            )
            images = HeldImages(spec, spec.vision) if spec.vision else None
            self._replicas.append(
                Replica(
                    executor,
                    Batcher(scheduler, detokenizer, self.model.dtype, its_processors, images),
                    grammars,
                    run_ahead=started.asynchronous,
                    deliver=self._stop_check,
                    on_failure=self._replace,
                )
            )

    def prepare(
        self,
        prompt: PromptInput,
        params: SamplingParams,
        request_id: str | None = None,
        *,
        stream: bool = False,
        adapter: LoRARequest | Adapter | None = None,
        owner: str = "",
        group: int = 0,
        priority: int = 0,
    ) -> Request:
        """Check and tokenize a request. One that passes fits the cache."""
        self.require_generator()
        owner, priority = checked_claim(owner, priority)
        params = checked(params, self.model.vocab_size)
        if params.extra_args and not self._processor_classes:
            raise RequestError("nothing would read extra_args; start the engine with logits_processors")
        validate(self._processor_classes, params)
        plan = params.plan if isinstance(params, ReplyParams) else None
        if plan is None and params.thinking_token_budget is not None:
            raise RequestError("thinking_token_budget needs a conversation, whose template shows where reasoning ends")
        if plan and plan.grammar and not plan.lazy and (params.ignore_eos or params.min_tokens):
            raise RequestError("a structured output ends when it is complete; leave out ignore_eos and min_tokens")
        if plan and plan.grammar and not params.detokenize:
            raise RequestError("tools and structured output in a chat need the text; set detokenize=True")
        if plan and plan.grammar and params.allowed_token_ids:
            raise RequestError("allowed_token_ids cannot be combined with tools or a structured output; give one")
        keep = params.truncate_prompt_tokens
        read = self.prompts.read(prompt, truncating=keep is not None)
        ids = read.token_ids
        least = max(params.min_tokens, params.max_tokens != 0)
        if keep == -1:
            wanted = params.max_tokens if params.max_tokens and params.max_tokens < self.max_model_len else least
            keep = max(1, self.max_model_len - wanted)
        if keep is not None:
            ids = ids[-keep:]
        room = self.max_model_len - len(ids)
        if room < least:
            raise RequestError(
                f"the prompt has {len(ids)} tokens, and max_model_len is {self.max_model_len} for it and its output"
                f"{f' of at least {least}' if least > 1 else ''}; shorten it, set truncate_prompt_tokens, or start "
                "the engine with a larger max_model_len and a cache that holds it"
            )
        encode = partial(self.prompts.encode, add_special_tokens=False)
        images = self.prompts.place(ids, read.images)
        request = Request(
            id=self.new_request_id() if request_id is None else request_id,
            prompt=read.text,
            prompt_token_ids=ids,
            params=params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            vocab_size=self.model.vocab_size,
            eos_token_ids=frozenset() if params.ignore_eos else self._eos_token_ids.union(plan.end_ids if plan else ()),
            stop_tokens={self._special_ids[stop]: stop for stop in params.stop or () if stop in self._special_ids},
            bad_words=BadWords(params.bad_words, encode, self.model.vocab_size) if params.bad_words else None,
            cache_salt=read.cache_salt,
            adapter=self.adapters.find(adapter),
            processed_logprobs=self._reports_processed_logprobs,
            stream=stream,
            images=images,
            spans=tuple(image.span for image in images if self.model.spec.longest_span),
            owner=owner,
            group=group,
            priority=priority,
        )
        if params.allowed_token_ids:
            _check_some_token_is_left(request)
        if params.use_beam_search:
            self._check_beams_fit(request)
        return request

    def require_generator(self) -> None:
        if pooler := self.model.pooler:
            raise RequestError(f"'{self.model.source}' does not generate text; use {pooler.task} or score")

    def new_request_id(self) -> str:
        return f"auto-{next(self._numbers)}"

    def new_group(self) -> int:
        return next(self._groups)

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Queue all of them, or none."""
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive a fork; build it in the process that uses it")
        with self._lock:
            self._changed.wait_for(lambda: not self._is_paused)
            self._check_running()
            if self.is_sleeping:
                raise RequestError("the engine is asleep; call wake_up() first")
            for request in requests:
                if request.id in self._by_id:
                    raise RequestError(f"request id {request.id!r} is in use; give each request its own")
            for request in requests:
                self._tickets[request], self._by_id[request.id] = _Ticket(sink), request
            self._route(requests)

    def abort(self, request_id: str) -> None:
        """Its last output follows, with the finish reason "abort". An id that is not running is ignored."""
        with self._lock:
            if request := self._by_id.pop(request_id, None):
                self._tickets[request].has_sent = True  # so that no other replica takes it over
                self._replicas[self._router.replica_of(request)].abort(request)

    def cancel(self, request: Request) -> None:
        """Abort this very request, and not a later one that has taken its id."""
        with self._lock:
            if self._by_id.get(request.id) is request:
                self.abort(request.id)

    @contextmanager
    def paused(self) -> Iterator[Weights]:
        """Waits for the requests that it has, and makes new ones wait, so that none sees two sets of weights."""
        with self._lock:
            self._changed.wait_for(lambda: not self._is_paused)
            self._is_paused = True
        try:
            with self._lock:
                self._changed.wait_for(lambda: not self._tickets)
                self._check_running()
            yield self._weights
        finally:
            with self._lock:
                self._is_paused = False
                self._changed.notify_all()

    @property
    def is_sleeping(self) -> bool:
        return self._weights.are_asleep

    @property
    def is_ready(self) -> bool:
        """Whether a request would start now. While every replica is restarting it is accepted, and waits."""
        return not self.failure and not self.is_sleeping

    def reset_prefix_cache(self) -> None:
        for replica in self._replicas:
            replica.reset_prefix_cache()

    def stats(self) -> EngineStats:
        each = [replica.stats() for replica in self._replicas]
        names = [field.name for field in fields(EngineStats) if field.name != "replicas"]
        total = EngineStats(**{name: sum(getattr(stats, name) for stats in each) for name in names})
        total.replicas = tuple(ReplicaStats("ready" if stats.blocks_total else "failed", 0) for stats in each)
        # Requests still in an inbox, or waiting for their grammar, are waiting too.
        return replace(total, waiting=max(0, len(self._tickets) - total.running))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            failure = self.failure = self.failure or EngineError("it was closed")
        for replica in self._replicas:
            replica.close()
        self._stop_check.close()
        self._deliver([(request, EngineError(f"the engine has stopped: {failure}")) for request in list(self._tickets)])

    def _check_running(self) -> None:
        if self.failure:
            raise EngineError(f"the engine has stopped: {self.failure}")

    def _on_workers(self, call: Callable[[Any], object]) -> None:
        for wait in [replica.on_workers(call) for replica in self._replicas]:
            wait()
        self._check_running()

    def _check_beams_fit(self, request: Request) -> None:
        if request.width > self._max_sequences:
            raise RequestError(
                f"{request.width} beams must run together, and max_num_seqs is {self._max_sequences}; "
                "use fewer beams or raise max_num_seqs"
            )
        if self._layout.has_state and request.width > self._num_blocks[-1]:
            raise RequestError(
                f"{request.width} beams need a state each, and the cache holds {self._num_blocks[-1]}; "
                "use fewer beams or a larger cache"
            )
        for needed, size in zip(worst_case_blocks(request, self._layout), self._num_blocks, strict=True):
            if needed > size:
                raise RequestError(
                    f"{request.width} beams of up to {request.max_tokens} tokens may need {needed} cache blocks, and "
                    f"there are {size}; use fewer beams, a lower max_tokens or a larger cache"
                )

    def _route(self, requests: Sequence[Request]) -> None:
        by_replica = defaultdict(list)
        for request in requests:
            by_replica[self._router.assign(request)].append(request)
        for replica, share in by_replica.items():
            self._replicas[replica].add(share)

    def _deliver(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        by_sink = defaultdict(list)
        with self._lock:
            for request, outcome in deliveries:
                if (ticket := self._tickets.get(request)) is None:
                    continue
                ticket.has_sent = True
                by_sink[ticket.sink].append((request, outcome))
                if is_last(outcome):
                    del self._tickets[request]
                    self._router.finished(request)
                    if self._by_id.get(request.id) is request:
                        del self._by_id[request.id]
            if self._is_paused:
                self._changed.notify_all()
        for sink, share in by_sink.items():
            sink(share)

    def _replace(self, replica: Replica, error: EngineError) -> None:
        """The other replicas take over a failed one's requests, but for those that have already sent something."""
        with self._lock:
            orphans = self._router.retire(self._replicas.index(replica))
            if self._router.replicas_left:
                logger.error("a replica failed, and %d go on: %s", self._router.replicas_left, error)
                unsent = [request for request in orphans if not self._tickets[request].has_sent]
                orphans = [request for request in orphans if self._tickets[request].has_sent]
                for request in unsent:
                    self._router.finished(request)
                self._route(unsent)
            else:
                self.failure = self.failure or error
        self._deliver([(request, error) for request in orphans])


def _check_some_token_is_left(request: Request) -> None:
    banned = {*(request.bad_words.last_tokens if request.bad_words else ())}
    banned.update(request.stop_ids if request.params.min_tokens else ())
    if banned.issuperset(request.params.allowed_token_ids or ()):
        raise RequestError("bad_words and min_tokens may ban every one of allowed_token_ids; allow more")
