"""The keys and tensors that most families share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from gguf import ExpertGatingFuncType
from torch import Tensor

from engine_gguf.translation import Translation
from engine_gguf.views import misshapen

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
PRE_FFN_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
"""Some families' files spell `ffn_norm` in this way."""
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}

_LONGEST = 1 << 24
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def model(t: Translation, *, embedding: str = "embed_tokens", norm: str = "norm") -> None:
    """The sizes that every family has, and the tensors around the layers."""
    keys = t.keys
    vocabulary, width = t.view("token_embd.weight", dimensions=2).shape
    if keys.size("embedding_length") != width:
        raise keys.invalid("embedding_length", f"the {width} that token_embd.weight has")
    t.set(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=t.layers,
        max_position_embeddings=keys.size("context_length", most=_LONGEST),
        tie_word_embeddings="output.weight" not in t.pending,
    )
    t.one("token_embd.weight", f"model.{embedding}.weight")
    t.one("output_norm.weight", f"model.{norm}.weight")
    t.one("output.weight", "lm_head.weight")
    keys.only("attention.causal", True)
    keys.only("pooling_type", 0)
    keys.only("tensor_data_layout", "Meta AI original pth")
    if not t.experts:  # a dense model may state the defaults of a family that has them
        keys.skip(*(key for key in keys.unread() if key.startswith("expert_")))
    keys.skip("vocab_size", "n_deepstack_layers", "deepstack_mapping", "vision.", "audio.", "mm.")


def eps(t: Translation) -> float:
    return float(t.keys.number("attention.layer_norm_rms_epsilon"))


def common(t: Translation, key: str, layers: Iterable[int] | None = None, default: int = 0) -> int:
    """The one size that a key gives to all of these layers that have the part."""
    sizes = t.keys.by_layer(key, t.layers, default)
    found = {sizes[layer] for layer in (range(t.layers) if layers is None else layers)} - {0}
    if len(found) > 1:
        raise t.keys.unsupported(key)
    return found.pop() if found else default


def heads(t: Translation) -> None:
    keys, count = t.keys, common(t, "attention.head_count")
    if not 1 <= count <= t.settings["hidden_size"]:
        raise keys.invalid("attention.head_count", "at least 1, and at most the model's width")
    size = keys.size("attention.key_length", t.settings["hidden_size"] // count)
    keys.only("attention.value_length", size)
    shared = common(t, "attention.head_count_kv", default=count)
    t.set(num_attention_heads=count, num_key_value_heads=shared, head_dim=size)


def attention(t: Translation, name: str = "self_attn", *, output: str = "o_proj", permuted: bool = False) -> None:
    """`permuted` files have each head's rotary halves interleaved in the rows of queries and keys."""
    unfuse(t)
    if permuted:
        for module, count in ("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads"):
            rows = rows_of(t, f"{module}.weight", t.settings[count], 2, t.settings["head_dim"] // 2)
            t.reorder(module, rows.view(t.settings[count], -1, 2).mT.flatten())
    t.set(attention_bias=bool(t.having("attn_q.bias")))
    t.modules({f"attn_{letter}": f"{name}.{letter}_proj" for letter in "qkv"} | {"attn_output": f"{name}.{output}"})


def rows_of(t: Translation, tensor: str, *factors: int) -> Tensor:
    """The numbers of so many rows. The file must have them first, as its keys alone could ask for any amount."""
    count = math.prod(factors)
    views = [t.pending[f"blk.{layer}.{tensor}"] for layer in t.having(tensor)]
    if wrong := next((view for view in views if view.shape[0] != count), None):
        raise misshapen(t.source, wrong.info)
    return torch.arange(count if views else 0)


def unfuse(t: Translation, *, gated: bool = False) -> None:
    """A `gated` family has a gate's row for each query's."""
    for layer in set(t.having("attn_qkv.weight")) & set(t.having("attn_output.weight")):
        queries = t.view(f"blk.{layer}.attn_output.weight", dimensions=2).shape[1] * (1 + gated)
        keys = max(0, t.view(f"blk.{layer}.attn_qkv.weight", dimensions=2).shape[0] - queries) // 2
        t.cut("attn_qkv", runs({"attn_q": queries, "attn_k": keys, "attn_v": keys}), [layer])


def runs(sizes: Mapping[str, int]) -> dict[str, Tensor]:
    """Rows for `cut`, one run after another."""
    spans = pairwise(accumulate(sizes.values(), initial=0))
    return {name: torch.arange(*span) for name, span in zip(sizes, spans, strict=True)}


def mlp(name: str = "mlp", suffix: str = "", projections: tuple[str, ...] = _PROJECTIONS) -> dict[str, str]:
    """The modules of a gated MLP, which `suffix` makes that of the routed or the shared experts."""
    parts = zip(("gate", "up", "down"), projections, strict=True)
    return {f"ffn_{theirs}{suffix}": f"{name}.{ours}" for theirs, ours in parts}


def experts(t: Translation, name: str, *, router: str, projections: tuple[str, ...] = _PROJECTIONS) -> None:
    t.halve_experts("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
    t.modules(mlp(f"{name}.{{}}", "_exps", projections) | {"ffn_gate_inp": router})
    t.set(num_experts_per_tok=t.keys.size("expert_used_count", most=t.experts))


def softmax_routing(t: Translation) -> None:
    t.keys.only("expert_gating_func", ExpertGatingFuncType.SOFTMAX)
    t.keys.only("expert_weights_norm", True)
    for key in "expert_weights_scale", "expert_group_count", "expert_group_used_count":
        t.keys.only(key, 0, 1)  # llama.cpp takes 0 for none


def grouped_routing(t: Translation, bias: str) -> None:
    """DeepSeek-V3's: a sigmoid, with a `bias` for the choice."""
    keys = t.keys
    keys.only("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    t.tensors("exp_probs_b.bias", bias)
    t.set(
        n_routed_experts=t.experts,
        moe_intermediate_size=common(t, "expert_feed_forward_length"),
        n_shared_experts=keys.size("expert_shared_count", 0, least=0),
        n_group=keys.size("expert_group_count", 1, least=0) or 1,
        topk_group=keys.size("expert_group_used_count", 1, least=0) or 1,
        norm_topk_prob=keys.flag("expert_weights_norm", False),
        routed_scaling_factor=float(keys.number("expert_weights_scale", 1) or 1),
    )


def windows(t: Translation, period: int) -> None:
    """Unless the file says otherwise, the last layer of each `period` sees everything."""
    window, key = t.keys.size("attention.sliding_window", 0, least=0, most=_LONGEST), "attention.sliding_window_pattern"
    if t.keys.is_array(key):
        sliding = t.keys.by_layer(key, t.layers)
    else:
        period = t.keys.size(key, period)
        sliding = [(layer + 1) % period for layer in range(t.layers)]
    t.set(sliding_window=window or None, layer_types=[SLIDING if window and one else FULL for one in sliding])


def decoder(t: Translation, *, permuted: bool = False) -> None:
    """Llama's layer, less its norms and its rope."""
    model(t)
    heads(t)
    attention(t, permuted=permuted)
    t.set(rms_norm_eps=eps(t), intermediate_size=common(t, "feed_forward_length"))
    t.modules(mlp())


def lower_norms(t: Translation, but: tuple[str, ...] = ()) -> None:
    """The converter adds the 1 that these families add to a norm's weight."""
    for name, view in t.views.items():
        if name.endswith("norm.weight") and not name.endswith(but):
            t.views[name] = replace(view, change=lambda weight: weight - 1)


def with_channel(weight: Tensor) -> Tensor:
    """A convolution's weight as torch has it."""
    return weight.unsqueeze(-2)


def log_of_rates(stored: Tensor) -> Tensor:
    """`A_log`, which the converter turns into -exp(A_log)."""
    return stored.flatten().neg().log()
