"""Gemma 3: a norm on either side of every part, and a rope for each type of layer."""

from core_engine.plugin import Architecture, Layer, ModelSpec, Norm, Sublayer, usual

from core_engine_builtin.architectures.vision import gemma


class Gemma3(Architecture):
    def describe(self) -> ModelSpec:
        config = self.spec.text
        return usual.model(
            self.spec,
            map(self._layer, range(config.num_hidden_layers)),
            final_norm=usual.norm(config, "norm", offset=1),
            embedding_multiplier=config.hidden_size**0.5,
            # transformers leaves the cap out of a model with a vision tower.
            logit_cap=config.final_logit_softcapping if self.spec.config is config else None,
            **gemma.gemma3(self.spec),
        )

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"

        def norm(part: str) -> Norm:
            return usual.norm(config, f"{name}.{part}", offset=1)

        attention = usual.attention(
            config,
            f"{name}.self_attn",
            bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            rope=usual.rope(config, config.layer_types[index]),
            window=usual.window(config, index),
            query_norm=norm("self_attn.q_norm"),
            key_norm=norm("self_attn.k_norm"),
            bidirectional=bool(self.spec.processor),
        )
        mlp = usual.mlp(config, f"{name}.mlp", activation=usual.activation(config.hidden_activation))
        first = Sublayer(attention, norm("input_layernorm"), norm("post_attention_layernorm"))
        return Layer((first, Sublayer(mlp, norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm"))))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        ropes = {
            "sliding_attention": {"rope_type": "default"},
            "full_attention": {"rope_type": "linear", "factor": 8.0},
        }
        return [{"model_type": "gemma3_text", "rope_parameters": ropes, "final_logit_softcapping": 5.0}]
