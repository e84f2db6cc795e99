"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from core_engine.plugin import Architecture, ClampedSwiGLU, Experts, Layer, Linear, ModelSpec, Routing, usual


class GptOss(Architecture):
    def describe(self) -> ModelSpec:
        return usual.model(self.spec, map(self._layer, range(self.spec.text.num_hidden_layers)))

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        attention = usual.attention(
            config,
            f"{name}.self_attn",
            bias=config.attention_bias,
            window=usual.window(config, index),
            sinks=f"{name}.self_attn.sinks",
        )

        def stack(part: str) -> Linear:
            return Linear(f"{name}.mlp.experts.{part}", bias=True, transposed=True)

        def single(part: str) -> Linear:
            return Linear(f"{name}.mlp.experts.{{}}.{part}", bias=True)

        gate, up = stack("gate_up_proj").split(1, 1, repeat=config.intermediate_size)
        experts = Experts(
            count=config.num_local_experts,
            width=config.intermediate_size,
            gate=gate | single("gate_proj"),
            up=up | single("up_proj"),
            down=stack("down_proj") | single("down_proj"),
            activation=ClampedSwiGLU(
                limit=getattr(config, "swiglu_limit", 7.0), alpha=getattr(config, "swiglu_alpha", 1.702)
            ),
            router=Linear(f"{name}.mlp.router", bias=True),
            routing=Routing(top_k=config.num_experts_per_tok, renormalize=True),
        )
        return usual.layer(config, name, attention, experts)
