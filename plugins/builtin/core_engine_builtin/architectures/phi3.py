"""Phi-3 and Phi-4: fused projections, and longrope."""

from core_engine.plugin import Architecture, Layer, Linear, ModelSpec, usual


class Phi3(Architecture):
    def describe(self) -> ModelSpec:
        return usual.model(self.spec, map(self._layer, range(self.spec.text.num_hidden_layers)))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        queries, keys = (
            heads * usual.head_dim(config) for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
        query, key, value = Linear(f"{name}.self_attn.qkv_proj").split(queries, keys, keys)
        rope, window = usual.rope(config, partial=True), usual.window(config)
        attention = usual.attention(
            config, f"{name}.self_attn", query=query, key=key, value=value, rope=rope, window=window
        )
        # Some quantizers take the MLP's pair apart.
        fused = Linear(f"{name}.mlp.gate_up_proj").split(config.intermediate_size, config.intermediate_size)
        gate, up = (half | Linear(f"{name}.mlp.{part}_proj") for half, part in zip(fused, ("gate", "up"), strict=True))
        return usual.layer(config, name, attention, usual.mlp(config, f"{name}.mlp", gate=gate, up=up))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        factors = {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12}
        rope = {"rope_type": "longrope", "partial_rotary_factor": 0.75, **factors}
        return [
            {"model_type": "phi3", "rope_parameters": rope, "original_max_position_embeddings": switch}
            for switch in (256, 16)  # above every sequence, and below
        ]
