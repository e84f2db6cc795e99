"""Brings the workers up. Everything that can be refused is refused before a weight is read."""

import logging
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from core_engine.collector import importing_libraries
from core_engine.config.args import EngineArgs
from core_engine.config.generation_config import SamplingDefaults, read_sampling_defaults
from core_engine.config.model import describe_model
from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError, PluginError
from core_engine.contracts.executor import Executor, WorkerSpec
from core_engine.engine.capacity import CacheLayout
from core_engine.engine.tokenizer import load_tokenizer
from core_engine.engine.worker_host import Handshake, HostSetup, WorkerHost
from core_engine.registry import choose_backends, discover

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_SLOTS = 2**31 - 1
_FEWEST_SEQUENCES_CACHED = 16


@dataclass(frozen=True, kw_only=True)
class Started:
    setup: ModelSetup
    tokenizer: Any
    sampling_defaults: SamplingDefaults
    executors: list[Executor]
    layout: CacheLayout
    num_blocks: int
    max_model_len: int
    asynchronous: bool


def start(args: EngineArgs) -> Started:
    with importing_libraries():  # collections would take a seventh of the time that torch and transformers do
        model = describe_model(args)
        defaults = read_sampling_defaults(model) if args.generation_config == "auto" else SamplingDefaults()
        registry = discover()
        choices = choose_backends(registry, args, model)
        tokenizer = load_tokenizer(model, args.tokenizer)
    setup = choices.setup
    layout = CacheLayout(block_size=setup.block_size, windows=tuple(group.window for group in model.cache_groups))
    worker = WorkerSpec(device=choices.device, setup=HostSetup(model=setup, backends=choices.names, registry=registry))

    with ExitStack() as on_failure:
        executors: list[Executor] = []
        for replica in range(args.data_parallel_size):
            spec = replace(choices.executor, replica=replica)
            executors.append(registry.load("executor", choices.names["executor"])(spec=spec))
            on_failure.callback(executors[-1].close)
            executors[-1].start(worker=worker, build=WorkerHost)

        for handshake in _on_every_worker(executors, WorkerHost.handshake):
            _compare_versions(registry.versions(choices.names), handshake)
        device = _on_every_worker(executors, WorkerHost.open_device)[0]
        requested = _requested_blocks(args, device.bytes_per_block)
        if requested is not None:
            _fit_length(args, setup, layout, requested)

        _on_every_worker(executors, partial(WorkerHost.load, show_progress=logger.isEnabledFor(logging.INFO)))
        affordable = min(_on_every_worker(executors, WorkerHost.cache_budget)) // device.bytes_per_block - 1
        num_blocks = _pool_size(requested, affordable, setup, layout)
        max_model_len = _fit_length(args, setup, layout, num_blocks)
        _on_every_worker(executors, partial(WorkerHost.allocate, num_blocks=num_blocks))
        on_failure.pop_all()

    if max_model_len < setup.max_model_len:
        logger.warning("max_model_len is lowered from %d to %d to fit the cache", setup.max_model_len, max_model_len)
    logger.info(
        "%s in %s | %s | cache: %s tokens (%s blocks of %d, %.2f GiB) | max_model_len: %d",
        model.architecture,
        model.dtype,
        ", ".join(f"{kind}: {name}" for kind, name in choices.names.items()),
        f"{num_blocks * layout.block_size // len(layout.windows):,}",
        f"{num_blocks:,}",
        layout.block_size,
        num_blocks * device.bytes_per_block / 2**30,
        max_model_len,
    )
    if defaults.values:
        logger.info("sampling defaults from generation_config.json: %s (--generation-config vllm takes none)", defaults)
    return Started(
        setup=setup,
        tokenizer=tokenizer,
        sampling_defaults=defaults,
        executors=executors,
        layout=layout,
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        asynchronous=device.asynchronous or executors[0].asynchronous(),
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


def _compare_versions(ours: Mapping[str, str], worker: Handshake) -> None:
    differences = [
        f"\n  {name}: {worker.versions.get(name, 'not installed')} there, {ours.get(name, 'not installed')} here"
        for name in sorted({*ours, *worker.versions})
        if ours.get(name) != worker.versions.get(name)
    ]
    if differences:
        raise PluginError(
            f"the worker on host {worker.host} has other versions than the driver on {socket.gethostname()}"
            f"{''.join(differences)}\n  fix: install the driver's versions on {worker.host}"
        )


def _requested_blocks(args: EngineArgs, bytes_per_block: int) -> int | None:
    if args.num_gpu_blocks_override is None and args.kv_cache_memory_bytes is not None:
        return args.kv_cache_memory_bytes // bytes_per_block
    return args.num_gpu_blocks_override


def _pool_size(requested: int | None, affordable: int, setup: ModelSetup, layout: CacheLayout) -> int:
    if requested is None:
        longest = layout.blocks(setup.max_model_len) * len(layout.windows)
        requested = max(0, min(affordable, longest * max(setup.max_sequences, _FEWEST_SEQUENCES_CACHED)))
    elif requested > affordable:
        logger.warning("a cache of %d blocks was asked for, and free memory allows about %d", requested, affordable)
    return min(requested, _MAX_SLOTS // layout.block_size - 1)


def _fit_length(args: EngineArgs, setup: ModelSetup, layout: CacheLayout, num_blocks: int) -> int:
    fits = layout.longest_sequence(num_blocks, setup.max_model_len)
    if fits >= (args.max_model_len or 2):
        return fits
    shorten = f"set max_model_len to {fits} or less, or " if fits >= 2 else ""
    raise ConfigError(
        f"the cache holds a sequence of {fits} tokens ({num_blocks} blocks of {layout.block_size}), and "
        f"max_model_len is {setup.max_model_len}\n  fix: {shorten}make room for "
        f"{layout.blocks_needed(setup.max_model_len)} blocks with gpu_memory_utilization, kv_cache_memory_bytes or "
        "num_gpu_blocks_override"
    )
