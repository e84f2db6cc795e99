"""Any other decoder that uses transformers' attention interface. Loading finds what a configuration hides."""

import inspect
from typing import Any

from core_engine.plugin import Architecture, ConfigError, PagedCache, TransformersSpec, Unsupported, usual
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_MASKED_LM_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# What cannot be done, the settings that ask for it, and the model types that use it without saying so.
_LACKING = (
    ("ALiBi", ("alibi", "use_alibi"), ("bloom", "mpt")),
    ("state-space layers", ("state_size", "mamba_d_state", "ssm_state_size"), ()),
    ("recurrent layers", (), ("rwkv", "xlstm", "recurrent_gemma")),
    ("chunked attention", ("attention_chunk_size",), ()),
    ("sparse attention", ("index_topk", "indexer_budget"), ()),
    ("a cache shared between layers", ("num_kv_shared_layers",), ()),
    ("experts that pass a token through", ("zero_expert_num",), ()),
    ("cross-attention layers", ("cross_attention_layers", "add_cross_attention"), ()),
)
_ATTENTION = ("full_attention", "sliding_attention")


class Transformers(Architecture):
    def describe(self) -> TransformersSpec:
        source, config = self._source(), self.spec.text
        layers = list(getattr(config, "per_layer_config", None) or [config] * getattr(config, "num_hidden_layers", 0))
        first = layers[0] if layers else config
        if getattr(first, "is_causal", True) is False or getattr(first, "use_bidirectional_attention", None) is True:
            raise Unsupported("bidirectional attention")
        for need, settings, model_types in _LACKING:
            if config.model_type in model_types or any(getattr(first, setting, None) for setting in settings):
                raise Unsupported(need)
        if others := set(getattr(config, "layer_types", None) or ()) - set(_ATTENTION):
            raise Unsupported(f"layers of type {', '.join(sorted(others))}")
        if source is not None and "ALL_ATTENTION_FUNCTIONS" not in source:
            raise Unsupported("attention code of its own, outside transformers' attention interface")
        for name in ("vocab_size", "hidden_size", "num_attention_heads", "max_position_embeddings"):
            if not hasattr(first, name):
                raise Unsupported(f"its own name for {name}")
            if not isinstance(size := getattr(first, name), int) or size < 1:
                raise ConfigError(f"config.json of '{config.model_type}' needs a positive {name}, and has {size}")
        caches = (_cache(layer, index, sinks="s_aux=" in (source or "")) for index, layer in enumerate(layers))
        return TransformersSpec(
            vocab_size=config.vocab_size, max_positions=_max_positions(config), caches=tuple(caches)
        )

    def _source(self) -> str | None:
        """Of the text model's module, unless the checkpoint brings its own."""
        config, kind = self.spec.config, type(self.spec.config)
        if self.spec.remote_code:
            return None
        mappings = [one for one in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING) if kind in one]
        if not mappings and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
            raise ConfigError(
                f"the architecture '{config.model_type}' needs trust_remote_code=True (--trust-remote-code)"
            )
        is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if not mappings or config.is_encoder_decoder or is_encoder:
            raise ConfigError(
                f"the architecture '{config.model_type}' is not a decoder-only language model, "
                "the one kind that runs here"
            )
        text = type(self.spec.text)
        model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[text] if text in MODEL_FOR_CAUSAL_LM_MAPPING else mappings[0][kind]
        return inspect.getsource(inspect.getmodule(model) or model)

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        return [{"model_type": kind} for kind in ("gpt2", "gemma2", "olmoe", "deepseek_v2", "aya_vision")]


def _cache(config: Any, index: int, *, sinks: bool) -> PagedCache:
    by_layer = getattr(config, "num_attention_heads_per_layer", None)
    heads = by_layer[index] if by_layer else config.num_attention_heads
    kv_heads, head_dim = getattr(config, "num_key_value_heads", None) or heads, usual.head_dim(config)
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        kv_heads = 1
    if config.model_type == "mimo_v2_flash" and usual.window(config, index):
        kv_heads *= 2
    if getattr(config, "kv_lora_rank", None):  # transformers expands the latents before it attends
        kv_heads, head_dim = heads, config.qk_nope_head_dim + config.qk_rope_head_dim
    return PagedCache(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=max(head_dim, getattr(config, "v_head_dim", None) or 0),
        scale=head_dim**-0.5,
        window=None if config.model_type == "llama" else usual.window(config, index),
        soft_cap=getattr(config, "attn_logit_softcapping", None),
        sinks=sinks,
    )


def _max_positions(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope["full_attention"] if isinstance(rope.get("full_attention"), dict) else rope
    if (kind := rope.get("rope_type")) not in (None, "default", *ROPE_INIT_FUNCTIONS):
        raise Unsupported(f"rope scaling of type '{kind}'")
    # Past that, transformers changes the frequencies with the length of a batch.
    return int(rope["original_max_position_embeddings"]) if kind == "longrope" else usual.max_positions(config)
