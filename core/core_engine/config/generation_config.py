"""The sampling defaults that a checkpoint states in generation_config.json."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from core_engine.config.model import ModelDescription
from core_engine.config.sampling import SamplingParams, checked
from core_engine.contracts.errors import ConfigError, RequestError

_RANDOMNESS = ("temperature", "top_k", "top_p", "min_p")
_SAME_NAME = (*_RANDOMNESS, "repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens")
_OUR_NAMES = {
    **{name: name for name in _SAME_NAME},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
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
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
"""Each with the value at which it changes nothing."""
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
        if "min_tokens" in self.values and "min_tokens" not in stated:
            limit = values.get("max_tokens", SamplingParams.max_tokens)
            if "structured_outputs" in stated:
                del values["min_tokens"]
            elif isinstance(limit, int):
                values["min_tokens"] = min(values["min_tokens"], limit)
        if "logit_bias" in self.values and isinstance(bias := stated.get("logit_bias", {}), Mapping):
            values["logit_bias"] = {**self.values["logit_bias"], **bias}
        return SamplingParams(**values)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r:.60}" for name, value in self.values.items())


def read_sampling_defaults(model: ModelDescription) -> SamplingDefaults:
    stored = model.files.json("generation_config.json") or {}
    stored = {name: value for name, value in stored.items() if value is not None}
    place = f"generation_config.json of '{model.source}'"
    for name, neutral in _NOT_IMPLEMENTED.items():
        if stored.get(name, neutral) != neutral:
            raise ConfigError(f"{place} sets {name}, which core-engine does not implement\n  fix: {_REMEDY}")

    values = {ours: stored[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in stored}
    if stored.get("do_sample") is False:
        values["temperature"] = 0
    try:
        if suppressed := stored.get("suppress_tokens"):
            values["logit_bias"] = dict.fromkeys(suppressed, _SUPPRESSED)
        checked(SamplingDefaults(values).params(max_tokens=None), model.vocab_size)
    except (RequestError, TypeError) as error:
        raise ConfigError(f"cannot use {place}: {error}\n  fix: correct it, or {_REMEDY}") from error
    return SamplingDefaults(values)
