"""The hook specifications, one for each kind of plugin. They run once, at start-up."""

from collections.abc import Iterable
from typing import Literal

import pluggy

from core_engine.contracts.architecture import Architecture
from core_engine.contracts.attention import AttentionBackend
from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.executor import Executor
from core_engine.contracts.kernels import Kernels
from core_engine.contracts.loader import Loader
from core_engine.contracts.quantization import QuantizationMethod
from core_engine.contracts.worker import Worker

PROJECT = "core_engine"
ENTRY_POINT_GROUP = "core_engine.plugins"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

Kind = Literal["loader", "architecture", "attention", "kernels", "quantization", "worker", "executor"]

CONTRACTS: dict[Kind, type] = {
    "loader": Loader,
    "architecture": Architecture,
    "attention": AttentionBackend,
    "kernels": Kernels,
    "quantization": QuantizationMethod,
    "worker": Worker,
    "executor": Executor,
}


@hookspec
def core_engine_loader() -> Iterable[Descriptor]:
    """Describe implementations of `Loader`, each with its `weight_files`."""
    return ()


@hookspec
def core_engine_architecture() -> Iterable[Descriptor]:
    """Describe implementations of `Architecture`, each with its `model_types`."""
    return ()


@hookspec
def core_engine_attention() -> Iterable[Descriptor]:
    """Describe implementations of `AttentionBackend`."""
    return ()


@hookspec
def core_engine_kernels() -> Iterable[Descriptor]:
    """Describe implementations of `Kernels`."""
    return ()


@hookspec
def core_engine_quantization() -> Iterable[Descriptor]:
    """Describe implementations of `QuantizationMethod`, each named as checkpoints name it in `quant_method`."""
    return ()


@hookspec
def core_engine_worker() -> Iterable[Descriptor]:
    """Describe implementations of `Worker`."""
    return ()


@hookspec
def core_engine_executor() -> Iterable[Descriptor]:
    """Describe implementations of `Executor`."""
    return ()
