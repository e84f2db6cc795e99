"""Llama, and SmolLM3, which leaves rope out of some layers."""

from dataclasses import replace

from core_engine.plugin import (
    Architecture,
    Layer,
    ModelSpec,
    usual,
)

from core_engine_builtin.architectures.vision import smolvlm


class Llama(Architecture):
    def describe(self) -> ModelSpec:
        layers = map(self._layer, range(self.spec.text.num_hidden_layers))
        return usual.model(self.spec, layers, vision=smolvlm.vision(self.spec))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        attention = usual.attention(config, f"{name}.self_attn", bias=config.attention_bias)
        if config.model_type == "smollm3":  # converted Llama checkpoints carry a window that Llama never reads
            rope = attention.rope if config.no_rope_layers[index] else None
            attention = replace(attention, rope=rope, window=usual.window(config, index))
        return usual.layer(config, name, attention, usual.mlp(config, f"{name}.mlp", bias=config.mlp_bias))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
        return [
            {"model_type": "llama", "rope_parameters": {"rope_type": "llama3", "factor": 8.0, **llama3}},
            {"model_type": "llama", "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
            {"model_type": "smollm3", "no_rope_layers": [1, 1, 1, 0], "layer_types": None},
        ]
