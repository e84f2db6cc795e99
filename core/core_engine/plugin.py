"""All that a plugin imports from core-engine. Importing it does not import torch."""

from core_engine import layouts, machine, usual
from core_engine.contracts import features
from core_engine.contracts.architecture import Architecture, ArchitectureSpec
from core_engine.contracts.attention import NULL_BLOCK, AttentionBackend, AttentionBatch, AttentionSpec
from core_engine.contracts.descriptor import CONTRACT_VERSION, Descriptor, SeparatePlugin
from core_engine.contracts.errors import ConfigError, EngineError, PluginError, Unsupported
from core_engine.contracts.executor import Executor, ExecutorSpec, Runner, WorkerSpec
from core_engine.contracts.hooks import hookimpl
from core_engine.contracts.kernels import (
    Activation,
    ClampedSwiGLU,
    Expert,
    ExpertActivation,
    ExpertWeights,
    GateFunction,
    Kernels,
    KernelSpec,
    LowRankUpdates,
    Projection,
    Routing,
)
from core_engine.contracts.libraries import Broken, Library, LibraryCall
from core_engine.contracts.loader import Files, GenerationConfig, Loader, LoaderSample, LoaderSpec, StoredTensors
from core_engine.contracts.model.caches import PagedCache
from core_engine.contracts.model.feed_forward import MLP, CustomPart, Experts, LayerEmbedding, LayerEmbeddings
from core_engine.contracts.model.mixers import Attention, GatedDeltaNet, LatentAttention, Mamba2, Rope, ShortConvolution
from core_engine.contracts.model.spec import (
    AddedEmbeddings,
    Classifier,
    Layer,
    ModelSpec,
    MultiTokenPrediction,
    Sublayer,
    TransformersSpec,
)
from core_engine.contracts.model.tensors import Convolution, LayerNorm, Linear, Norm
from core_engine.contracts.model.vision import ProcessedImage, Vision
from core_engine.contracts.options import Option
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.partial_kernels import PartialKernels
from core_engine.contracts.quantization import (
    CustomLinear,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredEmbedding,
    StoredExpert,
    StoredLinear,
    WriteJob,
)
from core_engine.contracts.step import IntArray, Step, StepResult
from core_engine.contracts.worker import Capture, DeviceSpec, IdleDevice, Placement, Worker
from core_engine.executors.local import LocalExecutor
from core_engine.executors.process import WorkerProcess
from core_engine.executors.remote import RemoteExecutor, RemoteWorker
from core_engine.loaders.folder import FolderLoader

__all__ = [
    "CONTRACT_VERSION",
    "MLP",
    "NULL_BLOCK",
    "Activation",
    "AddedEmbeddings",
    "Architecture",
    "ArchitectureSpec",
    "Attention",
    "AttentionBackend",
    "AttentionBatch",
    "AttentionSpec",
    "Broken",
    "Capture",
    "ClampedSwiGLU",
    "Classifier",
    "ConfigError",
    "Convolution",
    "CustomLinear",
    "CustomPart",
    "Descriptor",
    "DeviceSpec",
    "EngineError",
    "Executor",
    "ExecutorSpec",
    "Expert",
    "ExpertActivation",
    "ExpertWeights",
    "Experts",
    "Files",
    "FolderLoader",
    "GateFunction",
    "GatedDeltaNet",
    "GenerationConfig",
    "IdleDevice",
    "IntArray",
    "KernelSpec",
    "Kernels",
    "LatentAttention",
    "Layer",
    "LayerEmbedding",
    "LayerEmbeddings",
    "LayerNorm",
    "Library",
    "LibraryCall",
    "Linear",
    "Loader",
    "LoaderSample",
    "LoaderSpec",
    "LocalExecutor",
    "LowRankUpdates",
    "Mamba2",
    "ModelSpec",
    "MultiTokenPrediction",
    "Norm",
    "Option",
    "PackedWeight",
    "PagedCache",
    "PartialKernels",
    "Placement",
    "PluginError",
    "ProcessedImage",
    "Projection",
    "QuantizationMethod",
    "QuantizationSpec",
    "QuantizedSample",
    "RemoteExecutor",
    "RemoteWorker",
    "Rope",
    "Routing",
    "Runner",
    "SeparatePlugin",
    "ShortConvolution",
    "Step",
    "StepResult",
    "StoredEmbedding",
    "StoredExpert",
    "StoredLinear",
    "StoredTensors",
    "Sublayer",
    "TransformersSpec",
    "Unsupported",
    "Vision",
    "Worker",
    "WorkerProcess",
    "WorkerSpec",
    "WriteJob",
    "features",
    "hookimpl",
    "layouts",
    "machine",
    "usual",
]
