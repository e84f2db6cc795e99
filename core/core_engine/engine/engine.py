"""Puts the parts together: requests are prepared, dispatched to replicas, and kept going by the supervisor."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any

from core_engine.chat.turn import Chat
from core_engine.config.args import EngineArgs
from core_engine.config.speculation import LOOKUP_TOKENS
from core_engine.contracts.errors import EngineError, RequestError
from core_engine.contracts.logits import LogitsProcessor
from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.dispatcher import Dispatcher, Sink
from core_engine.engine.output.text import Detokenizer
from core_engine.engine.outputs import EngineStats
from core_engine.engine.preparation import Preparer
from core_engine.engine.replica import Replica
from core_engine.engine.request import Request
from core_engine.engine.scheduling.batcher import Batcher
from core_engine.engine.scheduling.images import HeldImages
from core_engine.engine.scheduling.scheduler import Scheduler
from core_engine.engine.speculation.draft import DraftModel, PredictionLayers
from core_engine.engine.speculation.lookup import PromptLookup
from core_engine.engine.speculation.source import Source
from core_engine.engine.speculation.speculator import Speculator
from core_engine.engine.startup import Started, start
from core_engine.engine.structured.grammar import GrammarCompiler
from core_engine.engine.structured.stops import StopCheck
from core_engine.engine.supervisor import Supervisor
from core_engine.engine.weights import Weights
from core_engine.runner.sampling.processors import Processors, load_classes


class Engine:
    """Every method may be called from any thread."""

    def __init__(self, args: EngineArgs) -> None:
        classes = load_classes(args.logits_processors or ())
        started = start(args)
        try:
            self.preparer = Preparer(started, args, classes)
            detokenizer = Detokenizer(started.tokenizer)
            batchers = [_batcher(started, args, detokenizer, classes) for _ in started.executors]
        except BaseException:
            for executor in started.executors:
                executor.close()
            raise
        self.model = started.setup.model
        self.tokenizer = started.tokenizer
        self.sampling_defaults = started.sampling_defaults
        self.adapters = started.adapters
        self.max_model_len = started.max_model_len
        self.chat = Chat(self.tokenizer, why_no_images=self.model.why_no_images)
        self.prompts, self.prepare = self.preparer.prompts, self.preparer.prepare
        self.new_group, self.require_generator = self.preparer.new_group, self.preparer.require_generator
        self._pid = os.getpid()
        self._weights = Weights(
            started.setup, started.launcher.num_blocks, self._on_workers, self._forget_what_workers_hold
        )

        self._dispatcher = Dispatcher(len(batchers))
        self.abort, self.cancel = self._dispatcher.abort, self._dispatcher.cancel
        self._supervisor = Supervisor(
            self._dispatcher, started.launcher, replicas=len(batchers), max_restarts=args.max_restarts
        )
        grammars = self._grammars = GrammarCompiler(self.tokenizer, self.model.vocab_size, self.preparer.eos_token_ids)
        self._stop_check = StopCheck(grammars, self._dispatcher.deliver)
        self._replicas = self._dispatcher.replicas
        self._replicas += [
            Replica(
                executor,
                batcher,
                grammars,
                run_ahead=started.asynchronous,
                deliver=self._stop_check,
                on_death=self._supervisor.on_death,
            )
            for executor, batcher in zip(started.executors, batchers, strict=True)
        ]
        for replica in self._replicas:
            replica.start()

    @property
    def failure(self) -> EngineError | None:
        """Why it takes no more requests: it was closed, or the supervisor has given up on every replica."""
        return self._dispatcher.failure

    @property
    def is_ready(self) -> bool:
        """Whether a request would start now. While every replica is restarting it is accepted, and waits."""
        return self._supervisor.is_ready and not self.failure and not self.is_sleeping

    @property
    def is_sleeping(self) -> bool:
        return self._weights.are_asleep

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Queue all of them, or none."""
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive a fork; build it in the process that uses it")
        self._dispatcher.submit(requests, sink)

    @contextmanager
    def paused(self) -> Iterator[Weights]:
        """Waits for the requests that it has, and makes new ones wait, so that none sees two sets of weights."""
        with self._dispatcher.paused(), self._supervisor.changing_weights(self._weights.why_not_as_loaded):
            self._dispatcher.check_running()
            try:
                yield self._weights
            finally:
                self._dispatcher.is_asleep = self.is_sleeping

    def index_vocabulary(self) -> None:
        """Or the first grammar would, and no other thread runs meanwhile."""
        if not self.model.pooler:
            with suppress(RequestError):  # the requests that need it will be told
                self._grammars.indexed_vocabulary()

    def reset_prefix_cache(self) -> None:
        for replica in self._replicas:
            replica.reset_prefix_cache()

    def stats(self) -> EngineStats:
        each = [replica.stats() for replica in self._replicas]
        names = [field.name for field in fields(EngineStats) if field.name != "replicas"]
        total = EngineStats(replicas=self._supervisor.stats())
        for name in names:
            setattr(total, name, sum(getattr(stats, name) for stats in each))
        # Requests still in an inbox, or waiting for their grammar, are waiting too.
        return replace(total, waiting=max(0, self._dispatcher.unfinished - total.running))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._dispatcher.refuse_more(EngineError("it was closed"))
        self._supervisor.close()
        self._stop_check.close()
        self._dispatcher.end_all(EngineError(f"the engine has stopped: {self.failure}"))

    def _forget_what_workers_hold(self) -> None:
        for replica in self._replicas:
            replica.forget_what_workers_hold()

    def _on_workers(self, call: Callable[[Any], object]) -> None:
        for wait in [replica.on_workers(call) for replica in self._replicas]:
            wait()
        self._dispatcher.check_running()


def _batcher(
    started: Started, args: EngineArgs, detokenizer: Detokenizer, classes: Sequence[type[LogitsProcessor]]
) -> Batcher:
    setup, model, length = started.setup, started.setup.model, started.max_model_len
    prefix_caching = args.enable_prefix_caching and not model.takes_inputs_whole
    scheduler = Scheduler(
        CacheManager(started.layout, started.num_blocks, prefix_caching=prefix_caching),
        max_sequences=setup.max_sequences,
        max_tokens=setup.token_budget or setup.max_tokens,
        adapter_slots=setup.adapter_slots,
    )
    config = SimpleNamespace(  # what processors read of vLLM's
        model_config=SimpleNamespace(model=model.source, max_model_len=length, get_vocab_size=lambda: model.vocab_size),
        scheduler_config=SimpleNamespace(max_num_seqs=setup.max_sequences),
        speculative_config=None,
    )
    processors = Processors(classes, config, sequences=setup.max_sequences, length=length, vocab_size=model.vocab_size)
    images = HeldImages(model.spec, model.spec.vision) if model.spec.vision else None
    return Batcher(scheduler, detokenizer, model.dtype, processors, images, _speculator(started, args, scheduler))


def _speculator(started: Started, args: EngineArgs, scheduler: Scheduler) -> Speculator:
    asked = started.speculation
    sources: list[Source] = []
    default = LOOKUP_TOKENS if started.same_bits else 0
    if tokens := default if asked.lookup_tokens is None else asked.lookup_tokens:
        sources.append(PromptLookup(tokens, asked.shortest_match, asked.longest_match))
    if asked.draft and (draft := started.draft):
        cache = CacheManager(draft.layout, draft.num_blocks, prefix_caching=args.enable_prefix_caching)
        kind = PredictionLayers if draft.setup.model.takes_hidden_states else DraftModel
        limits = {"max_tokens": draft.setup.max_tokens, "max_length": draft.setup.max_model_len}
        sources.append(kind(cache, most=asked.draft.tokens, **limits))
    return Speculator(scheduler, sources, adaptive=asked.adaptive)
