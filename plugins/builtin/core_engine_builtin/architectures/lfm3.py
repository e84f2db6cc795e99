"""LFM3: LFM2's convolutions, with windows, a gate for each head and norms after the parts."""

from core_engine.plugin import Attention, Layer, Linear, Norm, Sublayer, usual

from core_engine_builtin.architectures.lfm2 import PROJECTIONS, Lfm2, short_convolution


class Lfm3(Lfm2):
    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        is_convolution = config.layer_types[index] == "conv"
        mixer = short_convolution(config, f"{name}.conv") if is_convolution else self._attention(index)
        mlp = usual.mlp(config, f"{name}.feed_forward", names=PROJECTIONS, activation="silu")

        def norms(part: str) -> tuple[Norm, Norm | None]:
            after = self._norm(f"{name}.post_{part}_norm") if config.use_sandwich_norm else None
            return self._norm(f"{name}.{part}_norm"), after

        return Layer((Sublayer(mixer, *norms("operator")), Sublayer(mlp, *norms("ffn"))))

    def _attention(self, index: int) -> Attention:
        config, name = self.spec.text, f"layers.{index}.self_attn"
        return usual.attention(
            config,
            name,
            bias=config.attention_bias,
            rope=usual.rope(config, config.layer_types[index]),
            window=usual.window(config, index),
            query_norm=usual.norm(config, f"{name}.q_norm"),
            key_norm=usual.norm(config, f"{name}.k_norm"),
            head_gate=Linear(f"{name}.gate_proj") | Linear(f"{name}.g_proj") if config.use_attention_gate else None,
        )

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        return []
