"""Gemma 3 and 4."""

from engine_gguf.families import usual
from engine_gguf.families.rope import ropes_by_layer_type
from engine_gguf.translation import Translation

_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_LAYERS_OF_27B = 62


def _shared(t: Translation) -> None:
    usual.windows(t, 6)
    t.modules(_NORMS | usual.HEAD_NORMS)
    # The dtype is for a GPU, where Gemma's activations overflow float16.
    t.set(final_logit_softcapping=t.keys.number("final_logit_softcapping", 0) or None, dtype="bfloat16")


def gemma3(t: Translation) -> str:
    usual.decoder(t)
    _shared(t)
    usual.lower_norms(t)
    ropes_by_layer_type(t, local_theta=10000)
    # No key holds the scale of attention. One size has its own, and llama.cpp too knows it by its depth.
    width_by_head = t.settings["hidden_size"] // t.settings["num_attention_heads"]
    t.set(query_pre_attn_scalar=width_by_head if t.layers == _LAYERS_OF_27B else t.settings["head_dim"])
    return "gemma3_text"


def gemma4(t: Translation) -> str:
    keys = t.keys
    usual.model(t)
    _shared(t)
    owners = t.layers - keys.size("attention.shared_kv_layers", 0, least=0, most=t.layers - 1)
    _gemma4_attention(t, owners)
    width, later = (usual.common(t, "feed_forward_length", run) for run in (range(owners), range(owners, t.layers)))
    if later not in (0, width, 2 * width):
        raise keys.unsupported("feed_forward_length")
    t.modules(usual.mlp())
    t.tensors("layer_output_scale.weight", "layer_scalar")
    t.set(
        rms_norm_eps=usual.eps(t),
        intermediate_size=width,
        use_double_wide_mlp=later > width,
        num_kv_shared_layers=t.layers - owners,
        hidden_size_per_layer_input=keys.size("embedding_length_per_layer_input", 0, least=0),
    )
    if t.settings["hidden_size_per_layer_input"]:
        _layer_embeddings(t)
    if t.experts:
        _gemma4_experts(t)
    return "gemma4_text"


def _gemma4_attention(t: Translation, owners: int) -> None:
    keys, kinds = t.keys, t.settings["layer_types"]
    sliding, full = ([i for i, kind in enumerate(kinds) if kind == one] for one in (usual.SLIDING, usual.FULL))
    local, wide = keys.size("attention.key_length_swa"), keys.size("attention.key_length")
    for key, size in {"attention.value_length": wide, "attention.value_length_swa": local}.items():
        keys.only(key, size)
    keys.only("rope.dimension_count_swa", local)
    usual.unfuse(t)
    t.set(
        num_attention_heads=keys.size("attention.head_count"),
        num_key_value_heads=usual.common(t, "attention.head_count_kv", sliding),
        num_global_key_value_heads=usual.common(t, "attention.head_count_kv", full),
        head_dim=local,
        global_head_dim=wide,
        attention_k_eq_v=bool({layer for layer in full if layer < owners} - {*t.having("attn_v.weight")}),
    )
    usual.attention(t)
    ropes_by_layer_type(t, local_theta=10000, head_dim=wide)


def _layer_embeddings(t: Translation) -> None:
    t.set(vocab_size_per_layer_input=t.view("per_layer_token_embd.weight", dimensions=2).shape[0])
    t.one("per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight")
    t.one("per_layer_model_proj.weight", "model.per_layer_model_projection.weight")
    t.one("per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight")
    t.modules(
        {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"}
    )


def _gemma4_experts(t: Translation) -> None:
    usual.experts(t, "experts", router="router.proj")
    usual.softmax_routing(t)
    t.tensors("ffn_gate_inp.scale", "router.scale")
    t.tensors("ffn_down_exps.scale", "router.per_expert_scale")
    norms = ("post", 1), ("pre", 2), ("post", 2)
    t.modules({f"{side}_ffw_norm_{number}": f"{side}_feedforward_layernorm_{number}" for side, number in norms})
    t.set(
        enable_moe_block=True,
        num_experts=t.experts,
        top_k_experts=t.settings.pop("num_experts_per_tok"),
        moe_intermediate_size=usual.common(t, "expert_feed_forward_length"),
    )
