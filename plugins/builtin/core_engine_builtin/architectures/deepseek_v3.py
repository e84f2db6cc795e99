"""DeepSeek-V3 and its kin: latent attention, and experts chosen in groups by a sigmoid, beside shared ones."""

import math
from collections.abc import Callable
from typing import Any

from core_engine.plugin import (
    MLP,
    Architecture,
    ArchitectureSpec,
    Experts,
    LatentAttention,
    Layer,
    Linear,
    ModelSpec,
    MultiTokenPrediction,
    Norm,
    Routing,
    Sublayer,
    usual,
)

_LATENT_EPS = 1e-6


class DeepseekV3(Architecture):
    def describe(self) -> ModelSpec:
        return model(self.spec, self._layer)

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        return usual.layer(config, name, self._attention(f"{name}.self_attn"), feed_forward(config, index))

    def _attention(self, name: str) -> LatentAttention:
        config, parameters = self.spec.text, self.spec.text.rope_parameters
        scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
        if parameters["rope_type"] != "default" and parameters.get("mscale_all_dim") and parameters["factor"] > 1:
            scale *= (0.1 * parameters["mscale_all_dim"] * math.log(parameters["factor"]) + 1) ** 2
        query_latent = None
        if config.q_lora_rank:
            down = Linear(f"{name}.q_a_proj", bias=config.attention_bias)
            query_latent = config.q_lora_rank, down, Norm(f"{name}.q_a_layernorm.weight", _LATENT_EPS)
        return LatentAttention(
            heads=config.num_attention_heads,
            rank=config.kv_lora_rank,
            nope_dim=config.qk_nope_head_dim,
            value_dim=config.v_head_dim,
            scale=scale,
            rope=usual.rope(config, interleaved=config.rope_interleave),
            query_latent=query_latent,
            query=Linear(f"{name}.q_b_proj" if query_latent else f"{name}.q_proj"),
            compress=Linear(f"{name}.kv_a_proj_with_mqa", bias=config.attention_bias),
            norm=Norm(f"{name}.kv_a_layernorm.weight", _LATENT_EPS),
            expand=Linear(f"{name}.kv_b_proj"),
            output=Linear(f"{name}.o_proj", bias=config.attention_bias),
        )

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
        return [
            {"model_type": "deepseek_v3", "rope_parameters": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}},
            {"model_type": "deepseek_v3", "q_lora_rank": None},
        ]


def model(spec: ArchitectureSpec, layer: Callable[[int], Layer]) -> ModelSpec:
    """The layer for multi-token prediction is stored as one more after the last."""
    config, count = spec.text, spec.text.num_hidden_layers
    mtp = MultiTokenPrediction(
        embedding_norm=usual.norm(config, f"layers.{count}.enorm"),
        hidden_norm=usual.norm(config, f"layers.{count}.hnorm"),
        projection=Linear(f"layers.{count}.eh_proj"),
        layer=layer(count),
        final_norm=usual.norm(config, f"layers.{count}.shared_head.norm"),
    )
    return usual.model(spec, map(layer, range(count)), mtp=mtp)


def feed_forward(config: Any, index: int) -> MLP | tuple[Sublayer, ...]:
    name, kinds = f"layers.{index}.mlp", getattr(config, "mlp_layer_types", None)
    if kinds[min(index, len(kinds) - 1)] == "dense" if kinds else index < config.first_k_dense_replace:
        return usual.mlp(config, name)
    parts = [Sublayer(routed_experts(config, name))]
    if width := config.moe_intermediate_size * config.n_shared_experts:
        parts.append(Sublayer(usual.mlp(config, f"{name}.shared_experts", width=width)))
    return tuple(parts)


def routed_experts(config: Any, name: str, **fields: Any) -> Experts:
    routing = Routing(
        top_k=config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        score="sigmoid",
        groups=config.n_group,
        top_groups=config.topk_group,
    )
    return usual.experts(
        config,
        name,
        count=config.n_routed_experts,
        width=config.moe_intermediate_size,
        routing=routing,
        router_bias=f"{name}.gate.e_score_correction_bias",
        multiplier=config.routed_scaling_factor,
        **fields,
    )
