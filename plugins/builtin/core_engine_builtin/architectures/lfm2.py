"""LFM2, dense and with experts: a short convolution in most layers."""

from typing import Any

from core_engine.plugin import (
    MLP,
    Architecture,
    Attention,
    Convolution,
    Experts,
    Layer,
    Linear,
    ModelSpec,
    Norm,
    Routing,
    ShortConvolution,
    Sublayer,
    usual,
)

PROJECTIONS = ("w1", "w3", "w2")


class Lfm2(Architecture):
    def describe(self) -> ModelSpec:
        layers = map(self._layer, range(self.spec.text.num_hidden_layers))
        return usual.model(self.spec, layers, final_norm=self._norm("embedding_norm"))

    def _norm(self, name: str) -> Norm:
        return Norm(f"{name}.weight", self.spec.text.norm_eps)

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        mixer: Attention | ShortConvolution
        if config.layer_types[index] == "conv":
            mixer = short_convolution(config, f"{name}.conv")
        else:
            mixer = usual.attention(
                config,
                f"{name}.self_attn",
                output=Linear(f"{name}.self_attn.out_proj"),
                query_norm=self._norm(f"{name}.self_attn.q_layernorm"),
                key_norm=self._norm(f"{name}.self_attn.k_layernorm"),
            )
        feed_forward = Sublayer(self._feed_forward(index, f"{name}.feed_forward"), self._norm(f"{name}.ffn_norm"))
        return Layer((Sublayer(mixer, self._norm(f"{name}.operator_norm")), feed_forward))

    def _feed_forward(self, index: int, name: str) -> MLP | Experts:
        config = self.spec.text
        if config.model_type == "lfm2_moe" and index >= config.num_dense_layers:
            return usual.experts(
                config,
                name,
                count=config.num_experts,
                width=config.moe_intermediate_size,
                names=PROJECTIONS,
                activation="silu",
                routing=Routing(top_k=config.num_experts_per_tok, renormalize=config.norm_topk_prob, score="sigmoid"),
                router_bias=f"{name}.expert_bias" if config.use_expert_bias else None,
                multiplier=config.routed_scaling_factor,
            )
        width = config.intermediate_size
        if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if config.block_ffn_dim_multiplier is not None:
                width = int(config.block_ffn_dim_multiplier * width)
                width += -width % config.block_multiple_of
        return usual.mlp(config, name, width=width, names=PROJECTIONS, activation="silu")

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        return [{"model_type": kind, "layer_types": ["conv", "full_attention"] * 2} for kind in ("lfm2", "lfm2_moe")]


def short_convolution(config: Any, name: str) -> ShortConvolution:
    return ShortConvolution(
        channels=config.hidden_size,
        input=Linear(f"{name}.in_proj", bias=config.conv_bias),
        convolution=Convolution(f"{name}.conv", config.conv_L_cache, bias=config.conv_bias),
        output=Linear(f"{name}.out_proj", bias=config.conv_bias),
    )
