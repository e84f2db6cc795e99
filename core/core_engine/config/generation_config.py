"""The sampling defaults that a checkpoint states in generation_config.json."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from core_engine.config.model import ModelDescription
from core_engine.config.sampling import SamplingParams, checked
from core_engine.contracts.errors import ConfigError, RequestError
from core_engine.contracts.loader import GenerationConfig
from core_engine.spelling import misspelt

logger = logging.getLogger(__name__)

_RANDOMNESS = ("temperature", "top_k", "top_p", "min_p")
_ENDINGS = ("min_tokens", "stop", "stop_token_ids")
_SAME_NAME = (*_RANDOMNESS, "repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens")
_OUR_NAMES = {
    **{name: name for name in _SAME_NAME},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_ALSO_READ = {"repeat_penalty": "repetition_penalty"} | {
    n: n for n in ("max_tokens", "min_tokens", "stop", "stop_token_ids")
}
"""What people write in generation_config.json by hand."""
_NOT_IMPLEMENTED: Mapping[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
"""Each with the value at which it changes nothing."""
_ONLY_WHEN_SAMPLING = ("epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")
_SUPPRESSED = -1e9
_REMEDY = 'pass generation_config="vllm" (--generation-config vllm) to run without the checkpoint\'s sampling defaults'


@dataclass(frozen=True)
class SamplingDefaults:
    values: Mapping[str, Any] = field(default_factory=dict)

    def params(self, /, **given: Any) -> SamplingParams:
        """What was given, and the defaults for the rest. None counts as not given, but for `max_tokens`."""
        stated = {name: value for name, value in given.items() if value is not None}
        unset = {name: None for name in given if name not in stated}
        values: dict[str, Any] = unset | {name: copy(value) for name, value in self.values.items()} | stated
        # A default gives way where it would make the request contradict itself.
        if stated.get("use_beam_search"):
            values = {name: value for name, value in values.items() if name in stated or name not in _RANDOMNESS}
        limit = values.get("max_tokens", SamplingParams.max_tokens)
        if "structured_outputs" in stated:
            values = {name: value for name, value in values.items() if name in stated or name not in _ENDINGS}
        elif "min_tokens" in self.values and "min_tokens" not in stated and isinstance(limit, int):
            values["min_tokens"] = min(values["min_tokens"], limit)
        if stated.get("detokenize") is False and "stop" not in stated:
            values.pop("stop", None)
        if "logit_bias" in self.values and isinstance(bias := stated.get("logit_bias", {}), Mapping):
            values["logit_bias"] = {**self.values["logit_bias"], **bias}
        return SamplingParams(**values)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r:.60}" for name, value in self.values.items())


def with_overrides(stated: GenerationConfig | None, overrides: Mapping[str, Any] | None) -> GenerationConfig:
    stated = stated or GenerationConfig()
    if not overrides:
        return stated
    names = _ALSO_READ | _OUR_NAMES
    for name in overrides:
        if name not in (known := [*names, "do_sample", "suppress_tokens"]) and name not in _NOT_IMPLEMENTED:
            raise ConfigError(f"override_generation_config has no setting {name!r}; it takes {', '.join(known)}")
    replaced = {names.get(name, name) for name in overrides} | ({"do_sample"} if "temperature" in overrides else set())
    kept = {name: value for name, value in stated.values.items() if names.get(name, name) not in replaced}
    if stated.place == "config.json":
        kept = {
            name: kept[name]
            for name in kept
            if name in (*_OUR_NAMES, *_NOT_IMPLEMENTED, "do_sample", "suppress_tokens")
        }
    return replace(stated, place=f"{stated.place} with its overrides", values=kept | dict(overrides))


def read_sampling_defaults(model: ModelDescription, stated: GenerationConfig) -> SamplingDefaults:
    file = stated.place
    names = _OUR_NAMES if file == "config.json" else _ALSO_READ | _OUR_NAMES
    stored = {name: value for name, value in stated.values.items() if value is not None}
    place = f"{file} of '{model.source}'"

    values = {ours: stored[theirs] for theirs, ours in names.items() if theirs in stored}
    if stored.get("do_sample") is False:
        values["temperature"] = 0
    lacking = list(stated.unimplemented)
    for name, neutral in _NOT_IMPLEMENTED.items():
        value, is_greedy = stored.get(name, neutral), values.get("temperature") == 0
        # min_length counts the prompt, which has a token.
        is_idle = (name in _ONLY_WHEN_SAMPLING and is_greedy) or (name, value) == ("min_length", 1)
        if value != neutral and not is_idle:
            lacking.append(name)
    if lacking:
        raise ConfigError(f"{place} sets {lacking[0]}, which core-engine does not implement\n  fix: {_REMEDY}")
    try:
        if file != "config.json":
            _check_what_was_typed(stored, [*names, "do_sample"])
        if suppressed := stored.get("suppress_tokens"):
            values["logit_bias"] = dict.fromkeys(suppressed, _SUPPRESSED)
        checked(SamplingDefaults(values).params(max_tokens=None), model.vocab_size)
    except (RequestError, TypeError) as error:
        raise ConfigError(f"cannot use {place}: {error}\n  fix: correct it, or {_REMEDY}") from error

    if values and file == "config.json":
        logger.info("'%s' has no generation_config.json, so its config.json stands in for it", model.source)
    if (
        "max_tokens" not in values
        and isinstance(length := stored.get("max_length"), int)
        and length < model.max_positions
    ):
        logger.warning("max_length=%d in %s limits nothing; use max_model_len or max_tokens", length, place)
    return SamplingDefaults(values)


def _check_what_was_typed(stored: Mapping[str, Any], known: list[str]) -> None:
    for name in stored:
        if name not in known and (meant := misspelt(name, known)):
            raise RequestError(f"there is no setting {name!r}; did you mean {meant!r}?")
    if not isinstance(stored.get("do_sample", True), bool):
        raise RequestError(f"do_sample must be true or false, not {stored['do_sample']!r:.60}")
    ends = stored.get("eos_token_id", [])
    if not all(type(end) is int for end in (ends if isinstance(ends, list) else [ends])):
        raise RequestError(f"eos_token_id must be a token id or a list of them, not {ends!r:.60}")
