"""Qwen2 to Qwen3.5, and the text of their vision models."""

from dataclasses import replace

import torch
from torch import Tensor

from engine_gguf.families import usual
from engine_gguf.families.rope import rope
from engine_gguf.translation import Translation
from engine_gguf.views import misshapen


def qwen2(t: Translation) -> str:
    usual.decoder(t)
    t.modules(usual.NORMS)
    t.set(rope_parameters=rope(t))
    return "qwen2"


def qwen3(t: Translation) -> str:
    qwen2(t)
    t.modules(usual.HEAD_NORMS)
    if not t.experts:
        return "qwen3"
    _experts(t)
    t.keys.only("expert_shared_feed_forward_length", 0)
    t.set(norm_topk_prob=True)
    return "qwen3_moe"


def _experts(t: Translation) -> None:
    usual.experts(t, "mlp.experts", router="mlp.gate")
    usual.softmax_routing(t)
    t.set(num_experts=t.experts, moe_intermediate_size=usual.common(t, "expert_feed_forward_length"))


def qwen3_5(t: Translation) -> str:
    _linear_sizes(t)
    _separate_merged(t)
    _group_values(t)
    return _hybrid(t)


def qwen3_next(t: Translation) -> str:
    """As Qwen3.5, which differs only in keeping apart the projections that the converter has taken apart."""
    _linear_sizes(t)
    groups, each, key_dim, value_dim = _sizes(t)
    beta, dt = usual.rows_of(t, "ssm_ba.weight", groups, 2, each).view(groups, 2, -1).unbind(1)
    t.cut("ssm_ba", {"ssm_beta": beta.flatten(), "ssm_alpha": dt.flatten()})
    if t.having("ssm_in.weight"):  # older files keep it as it was published
        sizes = [key_dim, key_dim, each * value_dim, each * value_dim]
        *mixed, gate = usual.rows_of(t, "ssm_in.weight", groups, sum(sizes)).view(groups, -1).split(sizes, 1)
        t.cut("ssm_in", {"attn_qkv": torch.cat([rows.flatten() for rows in mixed]), "attn_gate": gate.flatten()})
    return _hybrid(t)


def _linear_sizes(t: Translation) -> None:
    keys, linear = t.keys, t.having("ssm_a")
    heads = keys.size("ssm.time_step_rank")
    t.set(
        layer_types=[usual.LINEAR if layer in linear else usual.FULL for layer in range(t.layers)],
        linear_conv_kernel_dim=keys.size("ssm.conv_kernel"),
        linear_key_head_dim=keys.size("ssm.state_size"),
        linear_num_key_heads=keys.size("ssm.group_count", most=heads),
        linear_num_value_heads=heads,
        linear_value_head_dim=keys.size("ssm.inner_size", least=heads) // heads,
    )
    keys.skip("full_attention_interval", "attention.recurrent_layers")  # the tensors say the same
    usual.unfuse(t, gated=True)


def _sizes(t: Translation) -> tuple[int, int, int, int]:
    """The key heads, the value heads for each, and the sizes of both."""
    groups, heads = t.settings["linear_num_key_heads"], t.settings["linear_num_value_heads"]
    if heads % groups:
        raise t.keys.invalid("ssm.time_step_rank", f"a multiple of {groups}")
    return groups, heads // groups, t.settings["linear_key_head_dim"], t.settings["linear_value_head_dim"]


def _separate_merged(t: Translation) -> None:
    groups, each, key_dim, value_dim = _sizes(t)
    values = groups * each * value_dim
    rows = usual.rows_of(t, "attn_qkv_gate.weight", 2, groups * key_dim + values)
    t.cut("attn_qkv_gate", {"attn_qkv": rows[:-values], "attn_gate": rows[-values:]})
    t.cut("ssm_beta_alpha", usual.runs({"ssm_beta": groups * each, "ssm_alpha": groups * each}))


def _group_values(t: Translation) -> None:
    """The file has the first value head of every key head, then the second. transformers keeps them together."""
    groups, each, key_dim, value_dim = _sizes(t)
    channels = usual.rows_of(t, "ssm_conv1d.weight", groups, 2 * key_dim + each * value_dim)
    if each == 1 or not len(channels):
        return

    def grouped(size: int) -> Tensor:
        return torch.arange(groups * each * size).view(each, groups, size).transpose(0, 1).flatten()

    values, first = grouped(value_dim), 2 * groups * key_dim
    for module in "attn_qkv", "ssm_conv1d":
        t.reorder(module, torch.cat([channels[:first], first + values]))
    t.reorder("attn_gate", values)
    for module in "ssm_beta", "ssm_alpha", "ssm_dt":
        t.reorder(module, grouped(1))
    for layer in t.having("ssm_a"):
        rates, output = f"blk.{layer}.ssm_a", f"blk.{layer}.ssm_out.weight"
        t.pending[rates] = t.pending[rates].select(grouped(1), t.source)
        if (view := t.view(output, dimensions=2)).shape[1] != len(values):
            raise misshapen(t.source, view.info)
        t.pending[output] = replace(view, columns=values)


def _hybrid(t: Translation) -> str:
    usual.decoder(t)
    t.modules(usual.PRE_FFN_NORMS | usual.HEAD_NORMS)
    inputs = {"attn_qkv": "qkv", "attn_gate": "z", "ssm_beta": "b", "ssm_alpha": "a"}
    t.modules({theirs: f"linear_attn.in_proj_{ours}" for theirs, ours in inputs.items()})
    t.modules({"ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj"})
    t.modules({"ssm_conv1d": "linear_attn.conv1d"}, usual.with_channel)
    t.tensors("ssm_a", "linear_attn.A_log", usual.log_of_rates)
    t.tensors("ssm_dt.bias", "linear_attn.dt_bias")
    usual.lower_norms(t, but=("linear_attn.norm.weight",))
    t.set(rope_parameters=rope(t, partial=True))
    if not t.experts:
        return "qwen3_5_text"
    _experts(t)
    t.modules(usual.mlp("mlp.shared_expert", "_shexp"))
    t.modules({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}, torch.atleast_2d)
    t.set(shared_expert_intermediate_size=t.keys.size("expert_shared_feed_forward_length"))
    return "qwen3_5_moe_text"
