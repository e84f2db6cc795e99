"""Llama and the families that differ little from it. Each function returns transformers' `model_type`."""

from engine_gguf.families import usual
from engine_gguf.families.rope import rope, ropes_by_layer_type
from engine_gguf.translation import Translation


def _llama_layers(t: Translation) -> None:
    t.set(mlp_bias=bool(t.having("ffn_up.bias")))
    usual.decoder(t, permuted=True)
    t.modules(usual.NORMS)
    t.set(rope_parameters=rope(t))


def llama(t: Translation) -> str:
    """Mistral and Mixtral are stored under this name too."""
    _llama_layers(t)
    t.set(sliding_window=t.keys.size("attention.sliding_window", 0, least=0) or None)
    if not t.experts:
        return "mistral" if t.settings["sliding_window"] else "llama"
    usual.experts(t, "mlp.experts", router="mlp.gate")
    usual.softmax_routing(t)
    t.set(num_local_experts=t.experts)
    return "mixtral"


def smollm3(t: Translation) -> str:
    _llama_layers(t)
    usual_pattern = [int(layer % 4 != 3) for layer in range(t.layers)]
    key = "attention.rope_pattern"
    t.set(no_rope_layers=t.keys.by_layer(key, t.layers) if key in t.keys else usual_pattern)
    return "smollm3"


def mistral3(t: Translation) -> str:
    model_type, parameters = llama(t), t.settings["rope_parameters"]
    if multiplier := t.keys.number("rope.scaling.yarn_log_multiplier", 0):
        parameters |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if not (growth := t.keys.number("attention.temperature_scale", 0)):
        return model_type
    original = t.keys.size("rope.scaling.original_context_length")
    parameters |= {"llama_4_scaling_beta": growth, "original_max_position_embeddings": original}
    return "ministral3"


def phi3(t: Translation) -> str:
    usual.model(t)
    usual.heads(t)
    t.modules({"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"})
    t.modules(usual.NORMS | {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"})
    parameters = rope(t, partial=True)
    t.set(
        rms_norm_eps=usual.eps(t),
        intermediate_size=t.keys.size("feed_forward_length"),
        sliding_window=t.keys.size("attention.sliding_window", 0, least=0) or None,
        rope_parameters=parameters,
        original_max_position_embeddings=parameters.get(
            "original_max_position_embeddings", t.settings["max_position_embeddings"]
        ),
    )
    return "phi3"


def olmo2(t: Translation) -> str:
    usual.decoder(t)
    t.modules({"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"})
    t.modules(usual.HEAD_NORMS)
    if "attention.sliding_window" not in t.keys:
        t.set(rope_parameters=rope(t))
        return "olmo2"
    usual.windows(t, 4)
    ropes_by_layer_type(t)
    return "olmo3"


def gpt_oss(t: Translation) -> str:
    usual.decoder(t)
    usual.windows(t, 2)
    usual.experts(t, "mlp.experts", router="mlp.router")
    usual.softmax_routing(t)
    t.modules(usual.PRE_FFN_NORMS)
    t.tensors("attn_sinks.weight", "self_attn.sinks")
    parameters = rope(t)
    t.keys.only("rope.freq_base_swa", parameters["rope_theta"])
    if parameters["rope_type"] == "yarn":  # the published models say so, and older files leave it out
        parameters.setdefault("truncate", False)
    width = usual.common(t, "expert_feed_forward_length")
    t.set(num_local_experts=t.experts, intermediate_size=width, rope_parameters=parameters)
    return "gpt_oss"
