"""GLM-4.5 and later with experts: DeepSeek-V3's feed-forward, and attention with partial rope."""

from dataclasses import replace

from core_engine.plugin import (
    Architecture,
    Layer,
    Linear,
    ModelSpec,
    usual,
)

from core_engine_builtin.architectures.deepseek_v3 import feed_forward, model


class Glm4Moe(Architecture):
    def describe(self) -> ModelSpec:
        return model(self.spec, self._layer)

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        output, rope = Linear(f"{name}.self_attn.o_proj"), usual.rope(config, partial=True)
        attention = usual.attention(config, f"{name}.self_attn", bias=config.attention_bias, output=output, rope=rope)
        if config.model_type == "glm4_moe" and config.use_qk_norm:
            query_norm, key_norm = (usual.norm(config, f"{name}.self_attn.{part}_norm") for part in "qk")
            attention = replace(attention, query_norm=query_norm, key_norm=key_norm)
        return usual.layer(config, name, attention, feed_forward(config, index))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        rope = {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
        return [{"model_type": "glm4v_moe_text", "rope_parameters": rope}]
