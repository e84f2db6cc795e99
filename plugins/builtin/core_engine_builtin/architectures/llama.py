"""Llama, and SmolLM3, which leaves rope out of some layers."""

from dataclasses import replace

from core_engine.plugin import (
    Architecture,
    Layer,
    ModelSpec,
    usual,
)


class Llama(Architecture):
    def describe(self) -> ModelSpec:
        return usual.model(self.spec, map(self._layer, range(self.spec.text.num_hidden_layers)))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        attention = usual.attention(config, f"{name}.self_attn", bias=config.attention_bias)
        if config.model_type == "smollm3":  # converted Llama checkpoints carry a window that Llama never reads
            rope = attention.rope if config.no_rope_layers[index] else None
            attention = replace(attention, rope=rope, window=usual.window(config, index))
        return usual.layer(config, name, attention, usual.mlp(config, f"{name}.mlp", bias=config.mlp_bias))
