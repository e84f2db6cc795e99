"""DeepSeek-V3 and the GLM models that have its experts."""

from functools import partial

import torch
from core_engine.plugin import ConfigError
from torch import Tensor

from engine_gguf.families import usual
from engine_gguf.families.rope import rope
from engine_gguf.translation import Translation
from engine_gguf.views import View, misshapen

_LATENT = {
    "attn_q": "q_proj",
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_kv_b": "kv_b_proj",
    "attn_output": "o_proj",
}


def _experts(t: Translation) -> None:
    t.keys.skip("leading_dense_block_count")
    t.set(first_k_dense_replace=min(t.having("ffn_gate_inp.weight"), default=t.layers))
    if not t.experts:
        return
    if not t.having("exp_probs_b.bias"):
        raise ConfigError(
            f"'{t.source}' routes without a bias, as DeepSeek-V2 does, which engine-gguf does not implement\n"
            "  fix: give the model in transformers' format"
        )
    usual.experts(t, "mlp.experts", router="mlp.gate")
    usual.grouped_routing(t, "mlp.gate.e_score_correction_bias")
    t.modules(usual.mlp("mlp.shared_experts", "_shexp"))


def glm4_moe(t: Translation) -> str:
    usual.decoder(t)
    t.set(use_qk_norm=bool(t.having("attn_q_norm.weight")), rope_parameters=rope(t, partial=True))
    t.modules(usual.PRE_FFN_NORMS | usual.HEAD_NORMS)
    _experts(t)
    return "glm4_moe"


def deepseek2(t: Translation) -> str:
    keys = t.keys
    usual.model(t)
    heads, rotary = keys.size("attention.head_count"), keys.size("rope.dimension_count")
    # Files that keep kv_b_proj in halves state the latent's sizes under the usual keys.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    keys.skip("attention.key_length", "attention.value_length", "attention.head_count_kv")
    parameters = rope(t, head_dim=rotary)
    if multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0):
        parameters |= dict.fromkeys(("mscale", "mscale_all_dim"), multiplier * 10)
    t.set(
        rms_norm_eps=usual.eps(t),
        intermediate_size=usual.common(t, "feed_forward_length"),
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=keys.size("attention.q_lora_rank", 0, least=0) or None,
        kv_lora_rank=keys.size("attention.kv_lora_rank"),
        qk_rope_head_dim=rotary,
        qk_nope_head_dim=keys.size(f"attention.key_length{suffix}", least=rotary) - rotary,
        v_head_dim=keys.size(f"attention.value_length{suffix}"),
        attention_bias=bool(t.having("attn_output.bias")),
        rope_parameters=parameters,
    )
    for layer in t.having("attn_k_b.weight"):
        to_keys, to_values = (t.take(f"blk.{layer}.attn_{letter}_b.weight", dimensions=3) for letter in "kv")
        if to_keys.shape[:2] != to_values.shape[::2]:
            raise misshapen(t.source, to_keys.info)
        t.pending.pop(f"blk.{layer}.attn_kv_b.weight", None)  # some files hold both forms
        t.computed[f"model.layers.{layer}.self_attn.kv_b_proj.weight"] = partial(_joined, to_keys, to_values)
    t.modules({theirs: f"self_attn.{ours}" for theirs, ours in _LATENT.items()} | usual.NORMS | usual.mlp())
    _experts(t)
    return "deepseek_v3"


def _joined(to_keys: View, to_values: View) -> Tensor:
    """Dense, as the keys' blocks run along the other axis. The decoder holds this matrix dense in any case."""
    return torch.cat([to_keys.dense().float().mT, to_values.dense().float()], dim=1).flatten(0, 1)
