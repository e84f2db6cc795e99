"""vLLM's arguments that change nothing here, so that its scripts and command lines carry over."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from core_engine.config.args import EngineArgs
from core_engine.contracts.errors import ConfigError, EngineError
from core_engine.spelling import nearest


@dataclass(frozen=True)
class Alias:
    advice: str
    only: tuple[Any, ...] | None = None
    """The values that change nothing, where any other would."""
    flag_type: type = bool
    is_secret: bool = False


_NO_EFFECT = "it has no effect here"
_OWN_CAPTURE = "the engine chooses which steps it records; enforce_eager turns that off"

ALIASES: Mapping[str, Mapping[str, Alias]] = {
    "LLM": {
        "disable_log_stats": Alias(_NO_EFFECT),
        "disable_custom_all_reduce": Alias(_NO_EFFECT),
        "enable_chunked_prefill": Alias("prompts are always read in chunks of max_num_batched_tokens"),
        "pipeline_parallel_size": Alias("use tensor_parallel_size to split a model", only=(1,), flag_type=int),
        "tokenizer_mode": Alias("the checkpoint's own tokenizer is always used", only=("auto",), flag_type=str),
        "tokenizer_revision": Alias("the tokenizer follows `revision`", only=(), flag_type=str),
        "async_scheduling": Alias("steps overlap wherever the device allows it"),
        "stream_interval": Alias("tokens are sent as soon as the client can take them", flag_type=int),
        "max_logprobs": Alias("the limit is 1,024, and 20 on the server", flag_type=int),
        "enable_expert_parallel": Alias("experts are always split as tensor_parallel_size splits the rest"),
        "compilation_config": Alias(_OWN_CAPTURE, flag_type=dict),
        "max_cudagraph_capture_size": Alias(_OWN_CAPTURE, flag_type=int),
        "mm_encoder_tp_mode": Alias("every worker runs the whole vision tower", flag_type=str),
        "mm_processor_cache_type": Alias(_NO_EFFECT, flag_type=str),
        "config_format": Alias("config.json is read; leave it out", only=("auto", "hf"), flag_type=str),
        "hf_token": Alias("set HF_TOKEN", only=(True,), flag_type=str, is_secret=True),
        "kv_transfer_config": Alias("the engine exchanges no cache with others", only=(), flag_type=dict),
    },
    "generate": {},
    "beam_search": {
        "concurrency_limit": Alias("as many searches run at once as fit the cache"),
    },
    "pooling": {
        "lora_request": Alias("a pooling model takes no adapter; merge it into the checkpoint", only=()),
        "tokenization_kwargs": Alias("use truncate_prompt_tokens", only=({},)),
    },
    "SamplingParams": {
        "spaces_between_special_tokens": Alias("special tokens are decoded as the tokenizer decodes them"),
        "skip_clone": Alias(_NO_EFFECT),
        "stream_interval": Alias("tokens are sent as soon as the caller can take them"),
        "logprob_token_ids": Alias("use logprobs", only=()),
        "repetition_detection": Alias("use repetition_penalty and max_tokens", only=()),
        "skip_reading_prefix_cache": Alias("set enable_prefix_caching or cache_salt", only=(False,)),
        "flat_logprobs": Alias("logprobs are a list of dicts", only=(False,)),
    },
    "StructuredOutputs": {
        "disable_any_whitespace": Alias("set x-guidance in the schema", only=(False,)),
        "disable_additional_properties": Alias("set additionalProperties in the schema", only=(False,)),
    },
}


def current_names(
    caller: str, given: Mapping[str, Any], known: Collection[str], error: type[EngineError]
) -> dict[str, Any]:
    """The `known` part of `given`. The rest must be aliases, and one that is None counts as not given."""
    aliases = ALIASES[caller]
    result = {name: value for name, value in given.items() if name in known}
    for name, value in given.items():
        if name in known or (name in aliases and value is None):
            continue
        if name not in aliases:
            meant = nearest(name, [*known, *aliases])
            remedy = f"did you mean {meant!r}?" if meant else f"it takes {', '.join(known)}"
            raise error(f"{caller} has no argument {name!r}; {remedy}")
        alias = aliases[name]
        if alias.only is not None and value not in alias.only:
            raise error(f"{name}={'...' if alias.is_secret else repr(value)} is not supported: {alias.advice}")
        # Attributed to this line, so that Python shows it once however many places use the name.
        warnings.warn(f"{name} is accepted for compatibility: {alias.advice}", FutureWarning, stacklevel=1)
    return result


def engine_args(**options: Any) -> EngineArgs:
    """Checked arguments from a caller's keywords. None stands for the default."""
    current = current_names("LLM", options, [field.name for field in fields(EngineArgs)], ConfigError)
    if current.get("model") is None:
        raise ConfigError("no model was given; name a Hugging Face model or a folder")
    return EngineArgs(**{name: value for name, value in current.items() if value is not None})
