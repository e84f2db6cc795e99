"""Qwen2 and 2.5, and the text of their vision models."""

from core_engine.plugin import Architecture, Layer, Linear, ModelSpec, usual


class Qwen2(Architecture):
    def describe(self) -> ModelSpec:
        return usual.model(self.spec, map(self._layer, range(self.spec.text.num_hidden_layers)))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        output, window = Linear(f"{name}.self_attn.o_proj"), usual.window(config, index)
        attention = usual.attention(config, f"{name}.self_attn", bias=True, output=output, window=window)
        return usual.layer(config, name, attention, usual.mlp(config, f"{name}.mlp"))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        rope = {"mrope_section": [4, 6, 6]}
        return [{"model_type": kind, "rope_parameters": rope} for kind in ("qwen2_vl_text", "qwen2_5_vl_text")]
