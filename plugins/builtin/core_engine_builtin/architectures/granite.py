"""Granite 3 and 4: multipliers, and any of experts, a shared MLP and Mamba 2."""

from dataclasses import replace
from typing import Any

from core_engine.plugin import (
    MLP,
    Architecture,
    Attention,
    Layer,
    Linear,
    Mamba2,
    ModelSpec,
    Routing,
    Sublayer,
    usual,
)

from core_engine_builtin.architectures.mamba2 import prefixed_mixer


class Granite(Architecture):
    def describe(self) -> ModelSpec:
        config = self.spec.text
        return usual.model(
            self.spec,
            map(self._layer, range(config.num_hidden_layers)),
            embedding_multiplier=config.embedding_multiplier,
            logit_multiplier=1 / config.logits_scaling,
        )

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        is_hybrid = config.model_type == "granitemoehybrid"
        mixer: Attention | Mamba2
        if is_hybrid and config.layers_block_type[index] in ("linear_attention", "mamba"):
            mixer = prefixed_mixer(config, f"{name}.mamba")
        else:
            rope = None if is_hybrid and config.position_embedding_type != "rope" else usual.rope(config)
            mixer = usual.attention(
                config, f"{name}.self_attn", bias=config.attention_bias, scale=config.attention_multiplier, rope=rope
            )
        return usual.layer(config, name, mixer, self._feed_forward(name), multiplier=config.residual_multiplier)

    def _feed_forward(self, name: str) -> MLP | tuple[Sublayer, ...]:
        config, parts = self.spec.text, []
        if config.model_type == "granite":
            return usual.mlp(config, f"{name}.mlp", bias=config.mlp_bias)
        if config.num_local_experts:
            module, width = f"{name}.block_sparse_moe", config.intermediate_size
            routing = Routing(top_k=config.num_experts_per_tok, renormalize=True)
            experts = usual.experts(config, module, count=config.num_local_experts, width=width, routing=routing)
            spellings = {part: fused | getattr(experts, part) for part, fused in _fused(module, width).items()}
            router = Linear(f"{module}.router.layer") | Linear(f"{module}.router")
            parts.append(Sublayer(replace(experts, router=router, **spellings)))
        if width := getattr(config, "shared_intermediate_size", 0):
            apart = usual.mlp(config, module := f"{name}.shared_mlp", width=width)
            spellings = {part: fused | getattr(apart, part) for part, fused in _fused(module, width).items()}
            parts.append(Sublayer(replace(apart, **spellings)))
        return tuple(parts)

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        hybrid = {"model_type": "granitemoehybrid"}
        return [
            hybrid | {"layer_types": ["linear_attention", "full_attention"] * 2},
            hybrid | {"layer_types": ["full_attention"] * 4, "position_embedding_type": "rope", "num_local_experts": 0},
        ]


def _fused(name: str, width: int) -> dict[str, Any]:
    gate, up = Linear(f"{name}.input_linear").split(width, width)
    return {"gate": gate, "up": up, "down": Linear(f"{name}.output_linear")}
