"""Request fields of OpenAI, vLLM and llama.cpp that this server does not implement."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    remedy: str
    neutral: tuple[Any, ...] = ("", [], {})
    """Values at which it changes nothing."""


_OTHER_SAMPLER = "use temperature, top_k, top_p and min_p"
_REPETITION = "use repetition_penalty, which counts the whole text"
_SAMPLERS = ["penalties", "temperature", "min_p", "top_k", "top_p"]
_BESIDE = Unsupported("send its fields beside the others")
_STRUCTURE = Unsupported("use structured_outputs")
_SYSTEM = Unsupported("put it in a system message")
_ADAPTER = Unsupported("name an adapter of --lora-modules as the model")
_BUDGET = Unsupported("use thinking_token_budget", (-1,))
_NO_TRANSFER = Unsupported("this server exchanges no cache with others")

UNSUPPORTED: Mapping[str, Unsupported] = {
    # OpenAI
    "audio": Unsupported("this server writes only text"),
    "function_call": Unsupported("use tool_choice", ("none", "auto")),
    "functions": Unsupported("use tools"),
    "modalities": Unsupported("this server writes only text", (["text"],)),
    "moderation": Unsupported("this server has no moderation model"),
    "suffix": Unsupported("write the model's fill-in-the-middle tokens into the prompt"),
    "verbosity": Unsupported("ask for the length in a message", ("medium",)),
    "web_search_options": Unsupported("this server fetches nothing", ()),
    # vLLM
    "chat_template": Unsupported("a request cannot supply a template; start the server with --chat-template"),
    "detokenize": Unsupported("use return_token_ids", (True,)),
    "documents": Unsupported("put them in a message"),
    "ec_transfer_params": _NO_TRANSFER,
    "guided_decoding": _STRUCTURE,
    "guided_whitespace_pattern": Unsupported("set x-guidance in the schema"),
    "kv_transfer_params": _NO_TRANSFER,
    "logits_processors": Unsupported("a request cannot name code to run"),
    "logprob_token_ids": Unsupported("use logprobs"),
    "lora_request": _ADAPTER,
    "prompt_embeds": Unsupported("send text or token ids"),
    "repetition_detection": Unsupported("use repetition_penalty and max_tokens"),
    "return_prompt_text": Unsupported("use return_token_ids and /detokenize", (False,)),
    "return_token_offsets": Unsupported("use echo and logprobs, which give text_offset", (False,)),
    "return_weight_versions": Unsupported("the weights never change", (False,)),
    "structural_tag": Unsupported("use structured_outputs or tool_choice"),
    "truncation_side": Unsupported("truncate_prompt_tokens always keeps the end of the prompt", ("left",)),
    "vllm_xargs": Unsupported("this server has no extensions to take them"),
    "watermarking": Unsupported("this server makes no watermark", (False,)),
    # llama.cpp
    "adaptive_target": Unsupported(_OTHER_SAMPLER, (-1,)),
    "dry_multiplier": Unsupported(_REPETITION, (0,)),
    "dynatemp_range": Unsupported(_OTHER_SAMPLER, (0,)),
    "generation_prompt": Unsupported("end the prompt with it, or use continue_final_message"),
    "grammar_lazy": Unsupported("a grammar rules from the first token", (False,)),
    "grammar_triggers": Unsupported("a grammar rules from the first token"),
    **dict.fromkeys(("image_data", "images", "multi_modal_data"), Unsupported("put images into a message's content")),
    "mm_processor_kwargs": Unsupported("start the server with --mm-processor-kwargs"),
    "media_io_kwargs": Unsupported("what is transparent in an image is read as white; flatten it first"),
    "lora": _ADAPTER,
    "min_keep": Unsupported(_OTHER_SAMPLER, (0, 1)),
    "mirostat": Unsupported(_OTHER_SAMPLER, (0,)),
    "n_cmpl": Unsupported("use n", (1,)),
    "n_indent": Unsupported("use stop", (0,)),
    "n_probs": Unsupported("use logprobs", (0,)),
    "post_sampling_probs": Unsupported("logprobs are the model's own, before any setting", (False,)),
    "preserved_tokens": Unsupported("set skip_special_tokens to false"),
    "reasoning_budget_tokens": _BUDGET,
    "reasoning_control": Unsupported("reasoning cannot be ended from outside", (False,)),
    "reasoning_format": Unsupported("reasoning always comes apart from the content", ("auto", "deepseek")),
    "response_fields": Unsupported("the whole answer is always sent"),
    "return_tokens": Unsupported("use return_token_ids", (False,)),
    "samplers": Unsupported(f"the order is fixed: {', '.join(_SAMPLERS)}", ("", [], _SAMPLERS)),
    "t_max_predict_ms": Unsupported("use max_tokens", (-1, 0)),
    "tfs_z": Unsupported(_OTHER_SAMPLER, (1,)),
    "thinking_budget_tokens": _BUDGET,
    "top_n_sigma": Unsupported(_OTHER_SAMPLER, (-1, 0)),
    "typical_p": Unsupported(_OTHER_SAMPLER, (1,)),
    "xtc_probability": Unsupported(_OTHER_SAMPLER, (0,)),
    # What other libraries call our fields.
    **dict.fromkeys(("extra_body", "generation_config", "options", "parameters", "sampling_params"), _BESIDE),
    **dict.fromkeys(("choice", "ebnf", "format", "regex", "schema"), _STRUCTURE),
    **dict.fromkeys(("instructions", "system", "system_prompt"), _SYSTEM),
    "bad_words_ids": Unsupported("use bad_words"),
    "eos_token_id": Unsupported("use stop_token_ids"),
    "lora_path": _ADAPTER,
    "max_length": Unsupported("use max_tokens"),
    "no_repeat_ngram_size": Unsupported(_REPETITION, (0,)),
    "num_beams": Unsupported("use use_beam_search and best_of", (1,)),
    "num_return_sequences": Unsupported("use n", (1,)),
    "top_a": Unsupported(_OTHER_SAMPLER, (0,)),
    "typ_p": Unsupported(_OTHER_SAMPLER, (1,)),
}

OTHER_NAMES = {
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}

UNSUPPORTED_IN_TOOLS: Mapping[str, Unsupported] = {
    "parameters": Unsupported("put it inside function"),
    "strict": Unsupported("put it inside function", (False,)),
}

UNSUPPORTED_IN_FUNCTIONS: Mapping[str, Unsupported] = {"input_schema": Unsupported("use parameters")}

HARMLESS = frozenset(
    [
        # Bookkeeping, caching and transport.
        *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("safety_identifier", "service_tier", "store", "session_id", "stream_interval"),
        *("guided_decoding_backend", "backend_sampling", "cache_prompt", "id_slot", "n_cache_reuse"),
        *("return_progress", "sse_ping_interval", "timings_per_token", "verbose", "spaces_between_special_tokens"),
        *("speculative.n_max", "speculative.n_min", "speculative.p_min", "speculative.type"),
        *("speculative.ngram_min_hits", "speculative.ngram_size_m", "speculative.ngram_size_n"),
        # Details of something that is refused, or that never happens here.
        *("mm_payload", "return_mm_kwargs", "routed_experts_prompt_start"),
        *("adaptive_decay", "dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold", "n_discard", "n_keep"),
        *("reasoning_budget_end_tag", "reasoning_budget_end_tags", "reasoning_budget_message"),
        "reasoning_budget_start_tag",
    ]
)
"""They leave the answer as it is."""


def refuse_unsupported(given: Mapping[str, Any], table: Mapping[str, Unsupported]) -> None:
    for name, value in given.items():
        if (field := table.get(name)) and value is not None and value not in field.neutral:
            raise ValueError(f"{name} is not supported: {field.remedy}")


def under_our_names(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(given)
    for theirs, ours in OTHER_NAMES.items():
        value, own = fields.pop(theirs, None), fields.get(ours)
        if value is not None and own in (None, []):
            fields[ours] = value
        elif value not in (None, [], own, [own]):
            raise ValueError(f"{theirs} contradicts {ours}; give one of them")
    return fields


def is_thinking_switch(name: str, value: Any) -> bool:
    """Under these names, other text is a client's or a data set's own."""
    is_setting = isinstance(value, dict | bool) or value in ("none", "minimal", "low", "medium", "high")
    return name in ("reasoning", "think", "thinking") and is_setting and value != {}
