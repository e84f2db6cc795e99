"""LFM2, dense and with experts, and LFM3."""

from gguf import ExpertGatingFuncType

from engine_gguf.families import usual
from engine_gguf.families.rope import rope, ropes_by_layer_type
from engine_gguf.translation import Translation

_PROJECTIONS = ("w1", "w3", "w2")


def _shared(t: Translation) -> list[int]:
    """Returns the layers that are convolutions."""
    convolutions = t.having("shortconv.conv.weight")
    usual.model(t, norm="embedding_norm")
    usual.heads(t)
    t.one("token_embd_norm.weight", "model.embedding_norm.weight")
    t.set(
        norm_eps=usual.eps(t),
        intermediate_size=usual.common(t, "feed_forward_length"),
        conv_L_cache=t.keys.size("shortconv.l_cache"),
        conv_bias=bool(t.having("shortconv.conv.bias")),
    )
    t.modules({"shortconv.conv": "conv.conv"}, usual.with_channel)
    t.modules({"shortconv.in_proj": "conv.in_proj", "shortconv.out_proj": "conv.out_proj"})
    t.modules({"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"} | usual.mlp("feed_forward", "", _PROJECTIONS))
    return convolutions


def lfm2(t: Translation) -> str:
    keys, convolutions = t.keys, _shared(t)
    usual.attention(t, output="out_proj")
    t.modules({"attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm"})
    t.set(layer_types=["conv" if i in convolutions else usual.FULL for i in range(t.layers)], rope_parameters=rope(t))
    if not t.experts:
        t.set(block_auto_adjust_ff_dim=False)
        return "lfm2"
    keys.only("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    usual.experts(t, "feed_forward.experts", router="feed_forward.gate", projections=_PROJECTIONS)
    t.set(
        num_experts=t.experts,
        moe_intermediate_size=usual.common(t, "expert_feed_forward_length"),
        num_dense_layers=keys.size("leading_dense_block_count", 0, least=0),
        use_expert_bias=bool(t.having("exp_probs_b.bias")),
        norm_topk_prob=keys.flag("expert_weights_norm", True),
        routed_scaling_factor=float(keys.number("expert_weights_scale", 1)),
    )
    t.tensors("exp_probs_b.bias", "feed_forward.expert_bias")
    return "lfm2_moe"


def lfm3(t: Translation) -> str:
    convolutions = _shared(t)
    usual.attention(t)
    usual.windows(t, 1)
    ropes_by_layer_type(t)
    t.set(
        layer_types=["conv" if i in convolutions else kind for i, kind in enumerate(t.settings["layer_types"])],
        rms_norm_eps=usual.eps(t),
        use_sandwich_norm=bool(t.having("post_ffw_norm.weight")),
        use_attention_gate=bool(t.having("attn_gate.weight")),
    )
    t.modules({"post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"})
    t.modules(usual.HEAD_NORMS | {"attn_gate": "self_attn.gate_proj"})
    return "lfm3"
