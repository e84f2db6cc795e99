"""Qwen3, dense and with experts, and Qwen3-VL."""

from typing import Any

from core_engine.plugin import Architecture, Experts, Layer, ModelSpec, Routing, usual

from core_engine_builtin.architectures.vision import qwen


class Qwen3(Architecture):
    def describe(self) -> ModelSpec:
        layers = map(self._layer, range(self.spec.text.num_hidden_layers))
        return usual.model(self.spec, layers, vision=qwen.vision(self.spec))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        is_moe = "moe" in config.model_type
        attention = usual.attention(
            config,
            f"{name}.self_attn",
            bias=config.attention_bias,
            rope=qwen.with_axes(usual.rope(config), self.spec),
            window=None if "_vl" in config.model_type else usual.window(config, None if is_moe else index),
            query_norm=usual.norm(config, f"{name}.self_attn.q_norm"),
            key_norm=usual.norm(config, f"{name}.self_attn.k_norm"),
        )
        if not is_moe or not has_experts(config, index):
            return usual.layer(config, name, attention, usual.mlp(config, f"{name}.mlp"))
        renormalize = config.model_type != "qwen3_moe" or config.norm_topk_prob
        return usual.layer(config, name, attention, experts(config, f"{name}.mlp", renormalize=renormalize))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        rope = {"mrope_section": [4, 6, 6]}
        return [
            {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
            {"model_type": "qwen3_vl_text", "rope_parameters": rope},
            {"model_type": "qwen3_vl_moe_text", "rope_parameters": rope},
        ]


def has_experts(config: Any, index: int) -> bool:
    return (
        index not in config.mlp_only_layers and config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    )


def experts(config: Any, name: str, *, renormalize: bool) -> Experts:
    routing = Routing(top_k=config.num_experts_per_tok, renormalize=renormalize)
    return usual.experts(config, name, count=config.num_experts, width=config.moe_intermediate_size, routing=routing)
