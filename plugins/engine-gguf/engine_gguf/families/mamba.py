"""Mamba 2, and Nemotron-H, which has it in most layers."""

from typing import NamedTuple

import torch

from engine_gguf.families import usual
from engine_gguf.translation import Translation


class Mixer(NamedTuple):
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    bias: bool
    convolution_bias: bool


def mixer(t: Translation, name: str) -> Mixer:
    keys, heads = t.keys, t.keys.size("ssm.time_step_rank")
    sizes = keys.size("ssm.group_count"), keys.size("ssm.state_size"), keys.size("ssm.conv_kernel")
    biases = bool(t.having("ssm_in.bias")), bool(t.having("ssm_conv1d.bias"))
    t.modules({"ssm_in": f"{name}.in_proj", "ssm_out": f"{name}.out_proj"})
    t.modules({"ssm_conv1d": f"{name}.conv1d"}, usual.with_channel)
    t.modules({"ssm_norm": f"{name}.norm"}, torch.flatten)
    t.tensors("ssm_dt.bias", f"{name}.dt_bias")
    t.tensors("ssm_a", f"{name}.A_log", usual.log_of_rates)
    t.tensors("ssm_d", f"{name}.D", torch.flatten)
    return Mixer(heads, keys.size("ssm.inner_size", least=heads) // heads, *sizes, *biases)


def mamba2(t: Translation) -> str:
    usual.model(t, embedding="embeddings", norm="norm_f")
    t.modules({"attn_norm": "norm"})
    t.keys.skip("feed_forward_length", "attention.head_count")
    found = mixer(t, "mixer")
    t.set(
        layer_norm_epsilon=usual.eps(t),
        expand=found.heads * found.head_dim // t.settings["hidden_size"],
        num_heads=found.heads,
        head_dim=found.head_dim,
        n_groups=found.groups,
        state_size=found.state_dim,
        conv_kernel=found.taps,
        use_bias=found.bias,
        use_conv_bias=found.convolution_bias,
    )
    return "mamba2"


def nemotron_h(t: Translation) -> str:
    keys = t.keys
    signs = {"ssm_a": usual.LINEAR, "attn_output.weight": usual.FULL, "ffn_gate_inp.weight": "moe"}
    kinds = {layer: kind for tensor, kind in signs.items() for layer in t.having(tensor)}
    t.set(layers_block_type=[kinds.get(layer, "mlp") for layer in range(t.layers)])
    t.set(mlp_bias=bool(t.having("ffn_up.bias") or t.having("ffn_up_shexp.bias")))
    usual.model(t, embedding="embeddings", norm="norm_f")
    del t.settings["num_hidden_layers"]  # transformers counts the layers' types
    usual.heads(t)
    usual.attention(t, "mixer")
    t.modules({"attn_norm": "norm"} | usual.mlp("mixer"))
    keys.skip("rope.")  # the converter writes Llama's, and no layer has rope
    found, eps = mixer(t, "mixer"), keys.number("attention.layer_norm_epsilon", None)
    t.set(
        layer_norm_epsilon=usual.eps(t) if eps is None else keys.number("attention.layer_norm_rms_epsilon", eps),
        intermediate_size=usual.common(t, "feed_forward_length"),
        mamba_num_heads=found.heads,
        mamba_head_dim=found.head_dim,
        n_groups=found.groups,
        ssm_state_size=found.state_dim,
        conv_kernel=found.taps,
        use_bias=found.bias,
        use_conv_bias=found.convolution_bias,
    )
    if t.experts:
        usual.experts(t, "mixer.experts", router="mixer.gate")
        usual.grouped_routing(t, "mixer.gate.e_score_correction_bias")
        t.modules({"ffn_latent_down": "mixer.fc1_latent_proj", "ffn_latent_up": "mixer.fc2_latent_proj"})
        t.modules(usual.mlp("mixer.shared_experts", "_shexp"))
        t.set(
            moe_shared_expert_intermediate_size=keys.size("expert_shared_feed_forward_length"),
            moe_latent_size=keys.size("moe_latent_size", 0, least=0) or None,
        )
    return "nemotron_h"
