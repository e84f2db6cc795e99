"""All that a plugin imports from core-engine. Importing it does not import torch."""

from core_engine.contracts import features
from core_engine.contracts.attention import NULL_BLOCK, AttentionBackend, AttentionBatch, AttentionSpec
from core_engine.contracts.descriptor import CONTRACT_VERSION, Descriptor
from core_engine.contracts.errors import ConfigError, EngineError, PluginError
from core_engine.contracts.executor import Executor, ExecutorSpec, Runner, WorkerSpec
from core_engine.contracts.hooks import hookimpl
from core_engine.contracts.kernels import Activation, ExpertWeights, Kernels, KernelSpec, Routing
from core_engine.contracts.libraries import Broken, Library, LibraryCall
from core_engine.contracts.local import LocalExecutor
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import (
    CustomLinear,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredLinear,
    WriteJob,
)
from core_engine.contracts.remote.executor import RemoteExecutor, RemoteWorker
from core_engine.contracts.remote.process import WorkerProcess
from core_engine.contracts.step import IntArray, Step, StepResult
from core_engine.contracts.worker import Capture, DeviceSpec, Placement, Worker

__all__ = [
    "CONTRACT_VERSION",
    "NULL_BLOCK",
    "Activation",
    "AttentionBackend",
    "AttentionBatch",
    "AttentionSpec",
    "Broken",
    "Capture",
    "ConfigError",
    "CustomLinear",
    "Descriptor",
    "DeviceSpec",
    "EngineError",
    "Executor",
    "ExecutorSpec",
    "ExpertWeights",
    "IntArray",
    "KernelSpec",
    "Kernels",
    "Library",
    "LibraryCall",
    "LocalExecutor",
    "PackedWeight",
    "Placement",
    "PluginError",
    "QuantizationMethod",
    "QuantizationSpec",
    "QuantizedSample",
    "RemoteExecutor",
    "RemoteWorker",
    "Routing",
    "Runner",
    "Step",
    "StepResult",
    "StoredLinear",
    "Worker",
    "WorkerProcess",
    "WorkerSpec",
    "WriteJob",
    "features",
    "hookimpl",
]
