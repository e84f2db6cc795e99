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
from core_engine.contracts.errors import ConfigError, SelfTestError
from core_engine.contracts.executor import Executor, WorkerSpec
from core_engine.engine.adapters import Adapters, check_ranks
from core_engine.engine.cache import sizing
from core_engine.engine.cache.layout import CacheLayout, Group
from core_engine.engine.launcher import WorkerLauncher
from core_engine.loaders.peft import read_adapter
from core_engine.registry import discover
from core_engine.registry.blame import naming_broken_libraries
from core_engine.registry.core_checks import checking_core
from core_engine.registry.description import describe_model
from core_engine.registry.loaders import load_tokenizer, open_loader
from core_engine.registry.placement import choose_for_workers
from core_engine.runner.host import HostSetup, WorkerHost
from core_engine.runner.self_tests import SKIP_VARIABLE

logger = logging.getLogger(__name__)

T = TypeVar("T")

Blocks = tuple[int, ...]
"""A number for each pool."""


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
    choices = placed.choices
    setup = choices.setup
    layout, demand = _layout_of(setup), _demand(args, setup)
    host = HostSetup(
        model=setup,
        backends=choices.names,
        kernels=choices.kernels,
        plugin_options=args.plugin_options,
        self_test=os.environ.get(SKIP_VARIABLE) != "1",
        registry=registry,
    )
    launcher = WorkerLauncher(
        executor=registry.load("executor", choices.names["executor"]),
        spec=choices.executor,
        worker=WorkerSpec(device=choices.device, setup=host),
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
        requested = _requested_blocks(args, demand, layout, device.bytes_per_block)
        if requested is not None:
            _fit_length(args, setup, layout, requested, device.bytes_per_block)

        load = partial(WorkerHost.load, show_progress=logger.isEnabledFor(logging.INFO))
        for kind, cost in _on_every_worker(executors, load)[0].items():
            logger.warning("the %s '%s' %s", kind, choices.names[kind], cost)
        files = dict(_on_every_worker(executors, WorkerHost.files_read))
        targets = _on_every_worker(executors, WorkerHost.adapter_targets)[0] if setup.adapter_slots else {}
        adapters = Adapters(setup, targets, loader, own=own_adapter, enabled=args.enable_lora, kept=args.max_cpu_loras)
        same_bits = choices.same_bits and _on_every_worker(executors, WorkerHost.runs_only_kernels)[0]
        budget = min(_on_every_worker(executors, WorkerHost.cache_budget))
        num_blocks = _pool_sizes(requested, budget, demand, layout, device.bytes_per_block)
        max_model_len = _fit_length(args, setup, layout, num_blocks, device.bytes_per_block)
        _on_every_worker(executors, partial(WorkerHost.allocate, num_blocks=num_blocks))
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
        f"{_tokens_held(layout, num_blocks, max_model_len):,}",
        _counted(layout, num_blocks),
        sizing.total_bytes(num_blocks, device.bytes_per_block) / 2**30,
        max_model_len,
        "".join(f" | {advice}" for advice in choices.advice),
    )
    if defaults.values:
        logger.info("sampling defaults from %s: %s (--generation-config vllm takes none)", stated.place, defaults)
    return Started(
        setup=setup,
        tokenizer=tokenizer,
        sampling_defaults=defaults,
        adapters=adapters,
        executors=executors,
        launcher=replace(launcher, num_blocks=num_blocks, files=files),
        layout=layout,
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        asynchronous=device.asynchronous or executors[0].asynchronous(),
        speculation=speculation,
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


def _layout_of(setup: ModelSetup) -> CacheLayout:
    model = setup.model
    return CacheLayout(
        block_size=setup.block_size,
        groups=tuple(Group(group.cache.window, group.pool) for group in model.cache_groups),
        has_state=model.has_state,
        rope_switch=model.spec.rope_switch,
        longest_span=model.spec.longest_span,
    )


def _demand(args: EngineArgs, setup: ModelSetup) -> sizing.Demand:
    return sizing.Demand(
        length=setup.max_model_len,
        sequences=setup.max_sequences,
        step_tokens=setup.max_tokens,
        is_length_stated=args.max_model_len is not None,
        is_budget_stated=args.kv_cache_memory_bytes is not None,
    )


def _requested_blocks(args: EngineArgs, demand: sizing.Demand, layout: CacheLayout, sizes: Blocks) -> Blocks | None:
    if args.num_gpu_blocks_override is not None:
        return sizing.blocks_as_stated(args.num_gpu_blocks_override, sizes, layout)
    if args.kv_cache_memory_bytes is not None:
        return sizing.blocks_within(args.kv_cache_memory_bytes, sizes, layout, demand)
    return None


def _pool_sizes(
    requested: Blocks | None, budget: int, demand: sizing.Demand, layout: CacheLayout, sizes: Blocks
) -> Blocks:
    budget -= sum(sizes)  # for the null blocks
    if requested is None:
        return sizing.blocks_within(budget, sizes, layout, demand)
    if (wanted := sizing.total_bytes(requested, sizes)) > budget:
        logger.warning("a cache of %d bytes was asked for, and free memory allows about %d", wanted, budget)
    return requested


def _fit_length(args: EngineArgs, setup: ModelSetup, layout: CacheLayout, num_blocks: Blocks, sizes: Blocks) -> int:
    fits = layout.longest_sequence(num_blocks, setup.max_model_len)
    if fits >= (args.max_model_len or 2):
        return fits
    needed = layout.blocks_needed(args.max_model_len or 2)
    shorten = f"set max_model_len to {fits} or less, or " if fits >= 2 else ""
    raise ConfigError(
        f"the cache holds a sequence of {fits} tokens ({_counted(layout, num_blocks)}), and "
        f"max_model_len is {setup.max_model_len}\n  fix: {shorten}make room for "
        f"{_counted(layout, needed)} ({sizing.total_bytes(needed, sizes):,} bytes) or more with "
        "gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override"
    )


def _counted(layout: CacheLayout, num_blocks: Blocks) -> str:
    paged = " + ".join(f"{count:,}" for count in num_blocks[: len(layout.groups_by_pool)])
    parts = [f"{paged} blocks of {layout.block_size}"] * bool(paged) + [f"{num_blocks[-1]:,} states"] * layout.has_state
    return " and ".join(parts)


def _tokens_held(layout: CacheLayout, num_blocks: Blocks, max_model_len: int) -> int:
    """By the pools that grow with a sequence, if there are any."""
    growing = layout.growing_pools or range(len(layout.groups_by_pool))
    held = (num_blocks[pool] * layout.block_size // layout.groups_by_pool[pool] for pool in growing)
    return min(held, default=num_blocks[-1] * max_model_len)
