"""What a transformers configuration says about a decoder, and whether we can run it."""

from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.kernels import Activation

_OWN_DECODER = frozenset({"llama", "mistral", "mixtral", "qwen2", "qwen3"})
_ACTIVATIONS: tuple[tuple[Activation, tuple[str, ...]], ...] = (
    ("silu", ("silu", "swish")),
    ("gelu", ("gelu",)),
    ("gelu_tanh", ("gelu_new", "gelu_pytorch_tanh")),
)
# What we lack, the settings that ask for it, and the model types that use it without saying so.
_LACKING = (
    ("attention sinks", (), ("gpt_oss",)),
    ("ALiBi", ("alibi", "use_alibi"), ("bloom", "mpt")),
    ("multi-head latent attention (MLA)", ("kv_lora_rank",), ()),
    ("state-space layers", ("state_size", "mamba_d_state", "ssm_state_size"), ()),
    ("chunked attention", ("attention_chunk_size",), ()),
    ("a cache shared between layers", ("num_kv_shared_layers",), ()),
)


def lacking(config: Any, need: str) -> ConfigError:
    return ConfigError(f"the architecture '{config.model_type}' needs {need}, which core-engine does not implement")


def activation(config: Any) -> Activation:
    """The kernels' name for the model's activation."""
    name = getattr(config, "hidden_act", None)
    for ours, theirs in _ACTIVATIONS:
        if name in theirs:
            return ours
    raise lacking(config, f"experts with the activation '{name}'")


def has_remote_code(config: Any) -> bool:
    return "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})


def fits_own_decoder(config: Any) -> bool:
    return (
        config.model_type in _OWN_DECODER
        and any(config.hidden_act in theirs for _, theirs in _ACTIVATIONS)
        and config.rope_parameters.get("partial_rotary_factor", 1.0) == 1.0
        and _is_causal(config)
    )


def _is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", True) is not False and not getattr(config, "use_bidirectional_attention", False)


def require_supported(config: Any, *, remote_code: bool) -> None:
    """Refuse what the configuration alone shows that transformers' modules cannot do on our attention."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    kind = type(config)
    if has_remote_code(config) and not remote_code and kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError(f"the architecture '{config.model_type}' needs trust_remote_code=True (--trust-remote-code)")
    generates = remote_code or kind in MODEL_FOR_CAUSAL_LM_MAPPING
    if not generates or config.is_encoder_decoder or kind in MODEL_FOR_MASKED_LM_MAPPING:
        raise ConfigError(
            f"the architecture '{config.model_type}' is not a decoder-only language model, the one kind that runs here"
        )
    text = config.get_text_config()
    if not _is_causal(text):
        raise lacking(config, "bidirectional attention")
    for need, settings, model_types in _LACKING:
        if text.model_type in model_types or any(getattr(text, setting, None) for setting in settings):
            raise lacking(config, need)
    if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise lacking(config, f"layers of type {', '.join(sorted(others))}")
    model_class: Any = None if remote_code else MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    if model_class is not None and not model_class._can_set_attn_implementation():
        raise lacking(config, "attention code of its own, outside transformers' attention interface")


def num_kv_heads(config: Any) -> int:
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        return 1
    return int(getattr(config, "num_key_value_heads", None) or config.num_attention_heads)


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window."""
    window = getattr(config, "sliding_window", None) or None
    if config.model_type == "llama":  # converted checkpoints carry a window that Llama never reads
        window = None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds[: config.num_hidden_layers]]


def position_limit(config: Any, wanted: int | None) -> int:
    """How many positions the model has. `wanted` is the user's max_model_len."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    limit = int(config.max_position_embeddings)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = isinstance(rope.get("full_attention"), dict)
    rope = rope["full_attention"] if by_layer_type else rope
    kind = rope.get("rope_type")
    if kind not in (None, "default", *ROPE_INIT_FUNCTIONS):
        raise lacking(config, f"rope scaling of type '{kind}'")
    if kind == "linear" and not by_layer_type:  # Gemma 3 states the length after scaling
        limit = int(limit * rope["factor"])
    elif kind == "yarn":
        limit = max(limit, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    elif kind == "longrope":
        limit = int(rope["original_max_position_embeddings"])
    if wanted is not None and wanted > limit:
        # Past the limit these two change their frequencies with the text's length, which makes cached keys stale.
        why = f" ('{kind}' rope scaling past it is not implemented)" if kind in ("dynamic", "longrope") else ""
        raise ConfigError(
            f"max_model_len={wanted} is above the model's limit of {limit} tokens{why}; use {limit} or less"
        )
    return limit
