"""Granite 3 and 4, and Bamba, which the converter stores as a Granite without multipliers."""

from engine_gguf.families import usual
from engine_gguf.families.mamba import mixer
from engine_gguf.families.rope import rope
from engine_gguf.translation import Translation


def granite(t: Translation) -> str:
    keys, recurrent = t.keys, t.having("ssm_a")
    usual.model(t)
    usual.heads(t)
    usual.attention(t, permuted=True)
    t.set(rms_norm_eps=usual.eps(t), intermediate_size=usual.common(t, "feed_forward_length"))
    t.set(mlp_bias=bool(t.having("ffn_up.bias")))
    has_rope = keys.flag("rope.scaling.finetuned", True)  # the converter's way to say that there is rope at all
    if recurrent:
        _mamba(t)
        if has_rope and not t.experts and "logit_scale" not in keys:
            return _bamba(t, recurrent)
    else:
        keys.skip("ssm.")

    t.modules(usual.NORMS)
    t.set(
        rope_parameters=rope(t),
        attention_multiplier=keys.number("attention.scale", 0) or t.settings["head_dim"] ** -0.5,
        embedding_multiplier=keys.number("embedding_scale", 0) or 1.0,
        residual_multiplier=keys.number("residual_scale", 0) or 1.0,
        logits_scaling=keys.number("logit_scale", 0) or 1.0,
    )
    shared = keys.size("expert_shared_feed_forward_length", 0, least=0)
    if t.experts:
        usual.experts(t, "block_sparse_moe.experts", router="block_sparse_moe.router")
        usual.softmax_routing(t)
    elif has_rope and not recurrent:
        t.modules(usual.mlp())
        t.set(intermediate_size=shared or t.settings["intermediate_size"])
        return "granite"
    t.set(num_local_experts=t.experts)
    if has_rope and not recurrent and not shared:
        return "granitemoe"
    t.modules(usual.mlp("shared_mlp", "_shexp" if t.experts else ""))
    t.set(
        shared_intermediate_size=shared if t.experts else shared or t.settings["intermediate_size"],
        position_embedding_type="rope" if has_rope else "nope",
        layer_types=[usual.LINEAR if layer in recurrent else usual.FULL for layer in range(t.layers)],
    )
    return "granitemoehybrid"


def _mamba(t: Translation) -> None:
    found = mixer(t, "mamba")
    t.set(
        mamba_expand=found.heads * found.head_dim // t.settings["hidden_size"],
        mamba_n_heads=found.heads,
        mamba_d_head=found.head_dim,
        mamba_n_groups=found.groups,
        mamba_d_state=found.state_dim,
        mamba_d_conv=found.taps,
        mamba_proj_bias=found.bias,
        mamba_conv_bias=found.convolution_bias,
    )


def _bamba(t: Translation, recurrent: list[int]) -> str:
    t.views["model.final_layernorm.weight"] = t.views.pop("model.norm.weight")
    t.modules({"attn_norm": "input_layernorm", "ffn_norm": "pre_ff_layernorm"} | usual.mlp("feed_forward"))
    attending = [layer for layer in range(t.layers) if layer not in recurrent]
    t.set(attn_layer_indices=attending, rope_parameters=rope(t, partial=True))
    return "bamba"
