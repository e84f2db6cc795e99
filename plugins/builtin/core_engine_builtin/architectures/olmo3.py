"""OLMo 2 and 3: norms after the parts, and across all the heads of queries and keys."""

from core_engine.plugin import Architecture, Layer, ModelSpec, Sublayer, usual


class Olmo3(Architecture):
    def describe(self) -> ModelSpec:
        return usual.model(self.spec, map(self._layer, range(self.spec.text.num_hidden_layers)))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        by_type = config.model_type == "olmo3"
        attention = usual.attention(
            config,
            f"{name}.self_attn",
            bias=config.attention_bias,
            rope=usual.rope(config, config.layer_types[index] if by_type else None),
            window=usual.window(config, index) if by_type else None,
            query_norm=usual.norm(config, f"{name}.self_attn.q_norm"),
            key_norm=usual.norm(config, f"{name}.self_attn.k_norm"),
            norms_span_heads=True,
        )
        first, second = (usual.norm(config, f"{name}.post_{part}_layernorm") for part in ("attention", "feedforward"))
        return Layer((Sublayer(attention, None, first), Sublayer(usual.mlp(config, f"{name}.mlp"), None, second)))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
        ropes = {"sliding_attention": {"rope_type": "default"}, "full_attention": yarn}
        return [{"model_type": "olmo3", "rope_parameters": ropes}]
