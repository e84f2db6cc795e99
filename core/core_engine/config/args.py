"""Engine arguments. Each is defined here once, and yields the keyword, the flag and the documentation."""

import json
import math
import os
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args, get_origin

from core_engine.contracts.errors import ConfigError

_DTYPE_SPELLINGS = {"half": "float16", "float": "float32"}
_IMAGES_IN_A_REQUEST = 32


def option(default: Any, help: str, *, choices: tuple[Any, ...] = (), minimum: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "minimum": minimum})


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    model: str
    tokenizer: str | None = option(None, "A hub name, folder or file for the tokenizer, if not the model's own.")
    revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    download_dir: str | None = option(None, "The folder that hub models are cached in. Default: the hub's cache.")
    hf_overrides: dict[str, Any] | None = option(None, "Settings that replace those of config.json.")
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
    runner: str = option(
        "auto", "pooling embeds with a model that would generate text.", choices=("auto", "generate", "pooling")
    )
    convert: str = option(
        "auto", "embed leaves out a checkpoint's head.", choices=("auto", "none", "embed", "classify")
    )
    pooler_config: dict[str, Any] | None = option(
        None, "In place of the checkpoint's: pooling_type (CLS, MEAN or LAST), normalize and use_activation."
    )
    max_model_len: int | None = option(
        None,
        "The most tokens in a prompt and its output. Default, auto or -1: the model's limit, or what fits.",
        minimum=2,
    )
    generation_config: str = option(
        "auto",
        "auto takes sampling defaults from the checkpoint's generation_config.json, and vllm takes none.",
        choices=("auto", "vllm"),
    )
    override_generation_config: dict[str, Any] | None = option(
        None, "Sampling defaults that replace the checkpoint's, named as in generation_config.json."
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
    prompt_lookup_tokens: int | None = option(
        None,
        "The most tokens to guess at once from text that repeats; 0 is off. Default: 8 where that changes no bit.",
        minimum=0,
    )
    speculative_config: dict[str, Any] | None = option(
        None, "Where guesses come from: method (ngram, draft_model or mtp), model and num_speculative_tokens."
    )
    enable_lora: bool = option(False, "Let requests choose LoRA adapters.")
    max_loras: int = option(4, "The most adapters in one step. Requests for others wait their turn.", minimum=1)
    max_lora_rank: int = option(64, "The highest rank of an adapter.", minimum=1)
    max_cpu_loras: int = option(32, "How many adapters are kept in the host's memory.", minimum=1)
    enable_sleep_mode: bool = option(False, "Allow sleep(). A copy of the weights is kept in a temporary file.")
    logprobs_mode: str = option(
        "raw_logprobs",
        "processed_logprobs reports generated tokens' logprobs after penalties, masks, temperature and filters.",
        choices=("raw_logprobs", "processed_logprobs"),
    )
    language_model_only: bool = option(False, "Leave a vision tower unread, and refuse images.")
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, f'The most images in a request. Default: {{"image": {_IMAGES_IN_A_REQUEST}}}.'
    )
    max_image_pixels: int = option(
        64_000_000, "The most pixels in an image. A request's images may have four times as many.", minimum=1
    )
    mm_processor_kwargs: dict[str, Any] | None = option(None, "Settings that replace those of the image processor.")
    mm_processor_cache_gb: float = option(1.0, "GiB of memory for images that have been resized.", minimum=0)
    gpu_memory_utilization: float = option(0.9, "The share of the device's memory that the engine may fill.")
    kv_cache_memory_bytes: int | None = option(None, "The cache's size on each worker.", minimum=1)
    num_gpu_blocks_override: int | None = option(
        None, "The usable blocks of each paged pool, on any device. States get as many bytes.", minimum=1
    )
    enforce_eager: bool = option(False, "Never record and replay steps.")
    tensor_parallel_size: int = option(1, "How many workers share each layer.", minimum=1)
    data_parallel_size: int = option(1, "How many replicas of the model serve requests.", minimum=1)
    distributed_executor_backend: str | None = option(None, "The executor plugin: uni, mp, ray or another.")
    isolate_workers: bool = option(
        False, "Keep even one worker in a process of its own. serve does on Linux, unless an executor is named."
    )
    worker_timeout: float = option(300.0, "Seconds after which a worker that owes a step counts as hung.", minimum=0.1)
    max_restarts: int = option(
        5, "How often in a row a replica whose workers die is restarted before it is given up.", minimum=0
    )
    plugin_options: dict[str, Any] | None = option(
        None, "The plugins' own options, each of which is also a keyword and a flag."
    )

    def __post_init__(self) -> None:
        if self.max_model_len in (-1, "auto"):
            object.__setattr__(self, "max_model_len", None)
        if self.model_impl == "vllm":  # its word for an engine's own code
            object.__setattr__(self, "model_impl", "auto")
        for argument in fields(self):
            if (value := getattr(self, argument.name)) is not None:
                object.__setattr__(self, argument.name, _checked(argument, value))
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}"
            )
        for kind, limit in self._media_limits().items():
            if kind not in ("image", "video", "audio") or type(limit) is not int or limit < 0:
                raise ConfigError(f'limit_mm_per_prompt must be like {{"image": 4}}, not {self.limit_mm_per_prompt}')

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else self._media_limits().get("image", _IMAGES_IN_A_REQUEST)

    def _media_limits(self) -> dict[str, Any]:
        """vLLM also takes {"count": 4}, with sizes that only guide its measuring of memory."""
        limits = self.limit_mm_per_prompt or {}
        return {kind: one.get("count") if isinstance(one, dict) else one for kind, one in limits.items()}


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
    if kind is dict:
        try:
            return json.loads(json.dumps(value, default=os.fspath)) or None
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"{name} must hold only what JSON can: {error}") from None
    return kind(value)
