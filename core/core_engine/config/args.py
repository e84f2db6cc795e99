"""Engine arguments. Each is defined here once, and yields the keyword, the flag and the documentation."""

import math
import os
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args, get_origin

from core_engine.contracts.errors import ConfigError

_DTYPE_SPELLINGS = {"half": "float16", "float": "float32"}


def option(default: Any, help: str, *, choices: tuple[Any, ...] = (), minimum: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "minimum": minimum})


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    model: str
    tokenizer: str | None = option(None, "A hub name, folder or file for the tokenizer, if not the model's own.")
    revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the checkpoint.")
    dtype: str = option(
        "auto",
        "How weights and the cache are stored. auto is the checkpoint's own type; float32 also computes exactly.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    kv_cache_dtype: str = option(
        "auto",
        "Store the cache in 8 bits. auto follows dtype, fp8 is fp8_e4m3, and int8 is the more exact.",
        choices=("auto", "int8", "fp8", "fp8_e4m3"),
    )
    quantization: str | None = option(
        None, "Must agree with the checkpoint. A dense one is quantized while loading, if the method can do that."
    )
    quantize_head: int | None = option(None, "Quantize a dense output head to this many bits.", choices=(4, 8))
    load_format: str = option(
        "auto",
        "The loader plugin, or which weight files to read: safetensors or pt. A method's name sets quantization.",
    )
    model_impl: str = option(
        "auto", "The architecture plugin. transformers runs the model through that library's modules."
    )
    max_model_len: int | None = option(
        None, "The most tokens in a prompt and its output. Default: the model's limit, or what fits.", minimum=2
    )
    generation_config: str = option(
        "auto",
        "auto takes sampling defaults from the checkpoint's generation_config.json, and vllm takes none.",
        choices=("auto", "vllm"),
    )
    logits_processors: list[Any] | None = option(
        None, "LogitsProcessor classes, or each as module:Class. They see every request."
    )
    seed: int | None = option(None, "Seeds the requests that bring no seed of their own. Default, or -1: at random.")
    device: str = option("auto", "The worker plugin: cpu, cuda or another installed one.")
    attention_backend: str = option("auto", "The attention plugin.")
    kernel_backend: str = option("auto", "The kernels plugin.")
    block_size: int | None = option(None, "Tokens in a cache block. Default: the attention backend's.", minimum=1)
    max_num_seqs: int = option(256, "The most sequences that run at once.", minimum=1)
    max_num_batched_tokens: int | None = option(
        None, "The most tokens in one step. Default: 512 on a CPU, 4096 elsewhere.", minimum=1
    )
    enable_prefix_caching: bool = option(True, "Reuse the cache of prompts that begin alike.")
    prompt_lookup_tokens: int = option(
        0, "Guess up to this many tokens a step from text that repeats. The output stays the same.", minimum=0
    )
    gpu_memory_utilization: float = option(0.9, "The share of the device's memory that the engine may fill.")
    kv_cache_memory_bytes: int | None = option(None, "The cache's size on each worker.", minimum=1)
    num_gpu_blocks_override: int | None = option(
        None, "The usable blocks of each paged pool, on any device. States get as many bytes.", minimum=1
    )
    enforce_eager: bool = option(False, "Never record and replay steps.")
    tensor_parallel_size: int = option(1, "How many workers share each layer.", minimum=1)
    data_parallel_size: int = option(1, "How many replicas of the model serve requests.", minimum=1)
    distributed_executor_backend: str | None = option(None, "The executor plugin: uni, mp, ray or another.")
    worker_timeout: float = option(300.0, "Seconds after which a worker that owes a step counts as hung.", minimum=0.1)
    plugin_options: dict[str, Any] | None = option(
        None, "The plugins' own options, each of which is also a keyword and a flag."
    )

    def __post_init__(self) -> None:
        for argument in fields(self):
            if (value := getattr(self, argument.name)) is not None:
                object.__setattr__(self, argument.name, _checked(argument, value))
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}"
            )


def value_type(argument: Field[Any]) -> Any:
    """The argument's type, less None."""
    kind = (get_args(argument.type) or [argument.type])[0]
    return get_origin(kind) or kind


def _checked(argument: Field[Any], value: Any) -> Any:
    limits = argument.metadata.get("choices"), argument.metadata.get("minimum")
    return checked_value(argument.name, value, value_type(argument), *limits)


def checked_value(name: str, value: Any, kind: Any, choices: tuple[Any, ...] | None, minimum: float | None) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "dtype":
        value = str(value).removeprefix("torch.")
        value = _DTYPE_SPELLINGS.get(value, value)
    accepted: Any = {int: Integral, float: Real, list: list | tuple}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise ConfigError(f"{name} must be of type {kind.__name__}, not {value!r}")
    if choices and value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
    if minimum is not None and not minimum <= value < math.inf:
        raise ConfigError(f"{name} must be at least {minimum} and finite, not {value}")
    return kind(value)
