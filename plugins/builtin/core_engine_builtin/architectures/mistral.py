"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from core_engine.plugin import (
    Architecture,
    Experts,
    Layer,
    ModelSpec,
    Routing,
    usual,
)

from core_engine_builtin.architectures.vision import mistral3


class Mistral(Architecture):
    def describe(self) -> ModelSpec:
        layers = map(self._layer, range(self.spec.text.num_hidden_layers))
        return usual.model(self.spec, layers, vision=mistral3.vision(self.spec))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        growth, parameters = None, config.rope_parameters
        if config.model_type == "ministral3":
            growth = parameters["llama_4_scaling_beta"], parameters["original_max_position_embeddings"]
        rope = usual.rope(config, query_growth=growth)
        window = usual.window(config, index if config.model_type == "ministral" else None)
        attention = usual.attention(config, f"{name}.self_attn", rope=rope, window=window)
        feed_forward = self._experts(name) if config.model_type == "mixtral" else usual.mlp(config, f"{name}.mlp")
        return usual.layer(config, name, attention, feed_forward)

    def _experts(self, name: str) -> Experts:
        config = self.spec.text
        routing = Routing(top_k=config.num_experts_per_tok, renormalize=True)
        shape = {"count": config.num_local_experts, "width": config.intermediate_size, "routing": routing}
        published, other = (  # transformers 5 has its own spelling
            usual.experts(config, f"{name}.{module}", names=("w1", "w3", "w2"), **shape)
            for module in ("block_sparse_moe", "mlp")
        )
        parts = ("gate", "up", "down", "router")
        return replace(published, **{part: getattr(published, part) | getattr(other, part) for part in parts})

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
        return [
            {"model_type": "ministral", "layer_types": ["sliding_attention", "full_attention"] * 2},
            {"model_type": "ministral3", "rope_parameters": yarn | {"llama_4_scaling_beta": 0.3}},
        ]
