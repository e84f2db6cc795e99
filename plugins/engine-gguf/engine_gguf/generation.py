"""Where a text ends, and the sampling defaults."""

from collections.abc import Sequence

from core_engine.plugin import GenerationConfig
from gguf import TokenType

from engine_gguf.metadata import Metadata

_ENDINGS = frozenset(
    [
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
        *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<EOT>"),
        *("<|calls|>", "<|flush|>", "[EOS]", "[EOT]"),
        "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
    ]
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def token_id(vocabulary: Metadata, name: str, count: int) -> int | None:
    """Files mark a token that they lack with -1, signed or not. SentencePiece's have usual places."""
    usual = {"unknown": 0, "bos": 1, "eos": 2}.get(name) if vocabulary.text("model", "") == "llama" else None
    stated = vocabulary.size(f"{name}_token_id", usual, least=-1, most=2**32)
    return stated if stated is not None and 0 <= stated < count else None


def end_ids(vocabulary: Metadata, tokens: Sequence[str]) -> list[int]:
    """A file keeps one id where the model had a list, so the others are known by their spelling, as in llama.cpp."""
    types = vocabulary.numbers("token_type", None, count=len(tokens))
    named = {token: index for index, token in enumerate(tokens) if token in _ENDINGS or token == "</s>"}
    if (
        "<|return|>" in named or {"<|calls|>", "<|flush|>"} <= named.keys()
    ):  # Harmony's and Solar's replies go on after each <|end|>
        named.pop("<|end|>", None)
    if "</s>" in named and types and types[named["</s>"]] != TokenType.CONTROL:  # Gemma's is the HTML tag
        del named["</s>"]
    stated = [token_id(vocabulary, name, len(tokens)) for name in ("eos", "eot", "eom")]
    stated += [
        index for index in vocabulary.numbers("eos_token_ids", []) if type(index) is int and 0 <= index < len(tokens)
    ]
    return list(dict.fromkeys([*(index for index in stated if index is not None), *named.values()]))


def generation_config(metadata: Metadata) -> GenerationConfig:
    keys = metadata.under("general.sampling.")
    values = {ours: keys.number(theirs) for theirs, ours in _SAMPLING.items() if theirs in keys}
    if suppressed := metadata.numbers("tokenizer.ggml.suppress_tokens", None):
        values["suppress_tokens"] = suppressed
    window = keys.number("penalty_last_n", -1)
    if window == 0:
        values.pop("repetition_penalty", None)
    idle = {
        "penalty_last_n": window <= 0 or values.get("repetition_penalty", 1) == 1,
        "mirostat": not keys.number("mirostat", 0),
        "xtc_probability": not keys.number("xtc_probability", 0),
    }
    keys.skip("mirostat_tau", "mirostat_eta", "xtc_threshold")
    lacking = (*(key for key, is_idle in idle.items() if not is_idle), *keys.unread())
    return GenerationConfig(place="general.sampling", values=values, unimplemented=lacking)
