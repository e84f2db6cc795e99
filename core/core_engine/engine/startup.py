"""Brings the workers up. Everything that can be refused is refused before a weight is read."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from core_engine.collector import importing_libraries
from core_engine.config.args import EngineArgs
from core_engine.config.generation_config import SamplingDefaults, read_sampling_defaults, with_overrides
from core_engine.config.setup import ModelSetup
from core_engine.config.speculation import Speculation, read_speculation
from core_engine.contracts.errors import SelfTestError
from core_engine.contracts.executor import Executor, WorkerSpec
from core_engine.engine.adapters import Adapters, check_ranks
from core_engine.engine.cache import sizing
from core_engine.engine.cache.budget import Blocks, ModelCaches, pool_sizes, requested_blocks
from core_engine.engine.cache.layout import CacheLayout
from core_engine.engine.launcher import WorkerLauncher
from core_engine.loaders.peft import read_adapter
from core_engine.registry import discover
from core_engine.registry.blame import naming_broken_libraries
from core_engine.registry.core_checks import checking_core
from core_engine.registry.description import describe_model
from core_engine.registry.drafts import describe_draft
from core_engine.registry.loaders import load_tokenizer, open_loader
from core_engine.registry.placement import choose_for_workers
from core_engine.runner.host import HostSetup, WorkerHost
from core_engine.runner.self_tests import SKIP_VARIABLE

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class StartedDraft:
    setup: ModelSetup
    layout: CacheLayout
    num_blocks: Blocks


@dataclass(frozen=True, kw_only=True)
class Started:
    setup: ModelSetup
    tokenizer: Any
    sampling_defaults: SamplingDefaults
    adapters: Adapters
    executors: list[Executor]
    launcher: WorkerLauncher
    layout: CacheLayout
    num_blocks: Blocks
    max_model_len: int
    asynchronous: bool
    speculation: Speculation
    draft: StartedDraft | None
    same_bits: bool


def start(args: EngineArgs) -> Started:
    failed: dict[tuple[str, str], str] = {}
    with naming_broken_libraries():
        while (started := _attempt(args, failed)) is None:
            pass
    return started


def _attempt(args: EngineArgs, failed: dict[tuple[str, str], str]) -> Started | None:
    """None if a backend failed its self-test. Its error goes into `failed`, for selection to act on."""
    speculation, registry = read_speculation(args), discover(args.plugin_options)
    # Collections would take a seventh of the time that importing torch and transformers does.
    with checking_core(registry.checker.ranges) as optional_libraries, importing_libraries():
        model = describe_model(args, registry)
        if model.spec.vision:
            optional_libraries.add("PIL")
        loader = open_loader(registry, model.loader, model.loader_spec)
        stated = loader.generation_config()
        stated = with_overrides(stated if args.generation_config == "auto" else None, args.override_generation_config)
        defaults = SamplingDefaults() if model.pooler else read_sampling_defaults(model, stated)
        if own_adapter := read_adapter(model.adapter) if model.adapter else None:
            check_ranks(own_adapter, args.max_lora_rank)
        placed = choose_for_workers(registry, args, model, failed)
        tokenizer = load_tokenizer(model, args.tokenizer, registry)
        chosen = [choices := placed.choices]
        if speculation.draft:
            described = describe_draft(registry, args, speculation.draft, choices)
            chosen.append(choose_for_workers(registry, *described, failed).choices)
    setup = choices.setup
    host, *drafts = (
        HostSetup(
            model=one.setup,
            backends=one.names,
            kernels=one.kernels,
            plugin_options=args.plugin_options,
            self_test=os.environ.get(SKIP_VARIABLE) != "1",
            registry=registry,
        )
        for one in chosen
    )
    launcher = WorkerLauncher(
        executor=registry.load("executor", choices.names["executor"]),
        spec=choices.executor,
        worker=WorkerSpec(device=choices.device, setup=replace(host, draft=drafts[0] if drafts else None)),
        versions=placed.versions,
    )

    with ExitStack() as on_failure:
        executors: list[Executor] = []
        for replica in range(args.data_parallel_size):
            executors.append(launcher.spawn(replica))
            on_failure.callback(executors[-1].close)

        for handshake in _on_every_worker(executors, WorkerHost.handshake):
            launcher.compare_versions(handshake)
        try:
            device = _on_every_worker(executors, WorkerHost.open_device)[0]
        except SelfTestError as error:
            if (error.kind, error.backend) in failed:  # a plugin has raised it for another
                raise
            failed[error.kind, error.backend] = str(error)
            return None
        caches = [ModelCaches(args, one.setup, size) for one, size in zip(chosen, device.bytes_per_block, strict=True)]
        if requested := requested_blocks(args, caches):
            caches[0].fit_length(requested[0])

        load = partial(WorkerHost.load, show_progress=logger.isEnabledFor(logging.INFO))
        for kind, cost in _on_every_worker(executors, load)[0].items():
            logger.warning("the %s '%s' %s", kind, choices.names[kind], cost)
        files = dict(_on_every_worker(executors, WorkerHost.files_read))
        targets = _on_every_worker(executors, WorkerHost.adapter_targets)[0] if setup.adapter_slots else {}
        adapters = Adapters(setup, targets, loader, own=own_adapter, enabled=args.enable_lora, kept=args.max_cpu_loras)
        same_bits = choices.same_bits and _on_every_worker(executors, WorkerHost.runs_only_kernels)[0]
        budget = min(_on_every_worker(executors, WorkerHost.cache_budget))
        all_blocks = pool_sizes(requested, budget, caches)
        layout, num_blocks, max_model_len = caches[0].layout, all_blocks[0], caches[0].fit_length(all_blocks[0])
        _on_every_worker(executors, partial(WorkerHost.allocate, num_blocks=all_blocks))
        on_failure.pop_all()

    if max_model_len < setup.max_model_len:
        logger.warning("max_model_len is lowered from %d to %d to fit the cache", setup.max_model_len, max_model_len)
    if layout.has_state and num_blocks[-1] < sizing.STATES_FOR_A_SEQUENCE:
        logger.warning(
            "the cache holds only %d of this model's states, so few requests run at once and prompts are seldom "
            "reused; give it more memory, or set a lower max_model_len",
            num_blocks[-1],
        )
    if setup.model.dtype != model.dtype:
        logger.warning("the device cannot compute in %s, so the model runs in %s", model.dtype, setup.model.dtype)
    logger.log(
        logging.WARNING if choices.advice else logging.INFO,
        "%s in %s | %s | cache: %s tokens (%s, %.2f GiB) | max_model_len: %d%s",
        f"{model.model_type} to {model.pooler}" if model.pooler else model.model_type,
        setup.model.dtype,
        ", ".join(f"{kind}: {name}" for kind, name in {**choices.names, "kernels": "+".join(choices.kernels)}.items()),
        f"{caches[0].tokens_held(num_blocks, max_model_len):,}",
        caches[0].counted(num_blocks),
        caches[0].total_bytes(num_blocks) / 2**30,
        max_model_len,
        "".join(f" | {advice}" for advice in choices.advice),
    )
    draft = StartedDraft(caches[1].setup, caches[1].layout, all_blocks[1]) if drafts else None
    if draft:
        counted, size = caches[1].counted(draft.num_blocks), caches[1].total_bytes(draft.num_blocks) / 2**30
        logger.info("draft from %s | its cache: %s, %.2f GiB", draft.setup.model.source, counted, size)
    if defaults.values:
        logger.info("sampling defaults from %s: %s (--generation-config vllm takes none)", stated.place, defaults)
    return Started(
        setup=setup,
        tokenizer=tokenizer,
        sampling_defaults=defaults,
        adapters=adapters,
        executors=executors,
        launcher=replace(launcher, num_blocks=all_blocks, files=files),
        layout=layout,
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        asynchronous=device.asynchronous or executors[0].asynchronous(),
        speculation=speculation,
        draft=draft,
        same_bits=same_bits,
    )


def _on_every_worker(executors: list[Executor], call: Callable[[WorkerHost], T]) -> list[T]:
    """The first replica is called from this thread, where Ctrl-C can interrupt it."""
    with ThreadPoolExecutor(len(executors)) as pool:
        others = [pool.submit(executor.broadcast, call=call) for executor in executors[1:]]
        try:
            return executors[0].broadcast(call=call) + [result for other in others for result in other.result()]
        except BaseException:
            for executor in executors[1:]:
                executor.interrupt()
            raise
