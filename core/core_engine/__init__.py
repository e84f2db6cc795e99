"""An LLM inference engine whose plugins are checked before any weight is read."""

from importlib.metadata import version

from core_engine.config.beam_search import BeamSearchParams
from core_engine.config.lora import LoRARequest
from core_engine.config.pooling import PoolingParams
from core_engine.config.sampling import SamplingParams, StructuredOutputs
from core_engine.contracts.errors import ConfigError, EngineError, PluginError, RequestError
from core_engine.contracts.logits import LogitsContext, LogitsProcessor, LogitsProcRequestState
from core_engine.engine.async_llm import AsyncLLM
from core_engine.engine.llm import LLM
from core_engine.engine.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)

__version__ = version("core-engine")

__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchParams",
    "ClassificationOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EngineError",
    "LoRARequest",
    "LogitsContext",
    "LogitsProcRequestState",
    "LogitsProcessor",
    "Logprob",
    "PluginError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputs",
]
