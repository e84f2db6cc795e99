"""Nemotron-H: each layer is one part, of Mamba 2, attention without rope, an MLP or experts, with squared ReLU."""

from dataclasses import replace

from core_engine.plugin import (
    MLP,
    Architecture,
    Attention,
    Layer,
    Linear,
    Mamba2,
    ModelSpec,
    Norm,
    Sublayer,
    Unsupported,
    usual,
)

from core_engine_builtin.architectures.deepseek_v3 import routed_experts
from core_engine_builtin.architectures.mamba2 import mixer


class NemotronH(Architecture):
    def describe(self) -> ModelSpec:
        config = self.spec.text
        if config.mlp_hidden_act != "relu2":
            raise Unsupported(f"the activation '{config.mlp_hidden_act}' without a gate")
        layers = (
            Layer((Sublayer(self._part(kind, f"layers.{index}.mixer"), self._norm(f"layers.{index}.norm")),))
            for index, kind in enumerate(config.layers_block_type)
        )
        return usual.model(
            self.spec,
            layers,
            embedding="embeddings",
            final_norm=self._norm("norm_f"),
            roots=("backbone.", "model.", ""),
        )

    def _norm(self, name: str) -> Norm:
        return Norm(f"{name}.weight", self.spec.text.layer_norm_epsilon)

    def _part(self, kind: str, name: str) -> Attention | Mamba2 | MLP | tuple[Sublayer, ...]:
        config = self.spec.text
        if kind in ("full_attention", "attention"):
            return usual.attention(config, name, rope=None)
        if kind == "mlp":
            return self._mlp(name, config.intermediate_size)
        if kind == "moe":
            experts = routed_experts(config, name, gate=None, activation="relu2")
            experts = replace(experts, up=experts.up | Linear(f"{name}.experts.up_proj"))
            if config.moe_latent_size:
                to, back = (Linear(f"{name}.fc{number}_latent_proj", bias=config.mlp_bias) for number in (1, 2))
                experts = replace(experts, latent=(config.moe_latent_size, to, back))
            shared = self._mlp(f"{name}.shared_experts", config.moe_shared_expert_intermediate_size)
            return Sublayer(experts), Sublayer(shared)
        sizes = (
            config.mamba_num_heads,
            config.mamba_head_dim,
            config.n_groups,
            config.ssm_state_size,
            config.conv_kernel,
        )
        return mixer(config, name, *sizes, eps=config.layer_norm_epsilon, act=config.mamba_hidden_act)

    def _mlp(self, name: str, width: int) -> MLP:
        config = self.spec.text
        return usual.mlp(config, name, bias=config.mlp_bias, width=width, gate=None, activation="relu2")

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        return [{"model_type": "nemotron_h"}, {"model_type": "nemotron_h", "moe_latent_size": 64}]
