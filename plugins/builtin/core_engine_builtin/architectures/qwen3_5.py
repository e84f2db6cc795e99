"""Qwen3.5, dense and with experts, and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the rest."""

from core_engine.plugin import (
    MLP,
    Architecture,
    Attention,
    Convolution,
    GatedDeltaNet,
    Layer,
    Linear,
    ModelSpec,
    MultiTokenPrediction,
    Sublayer,
    Unsupported,
    usual,
)

from core_engine_builtin.architectures.qwen3 import experts, has_experts
from core_engine_builtin.architectures.vision import qwen


class Qwen3_5(Architecture):
    def describe(self) -> ModelSpec:
        config = self.spec.text
        layers = map(self._layer, range(config.num_hidden_layers))
        final_norm = usual.norm(config, "norm", offset=1)
        return usual.model(self.spec, layers, final_norm=final_norm, vision=qwen.vision(self.spec), mtp=self._mtp())

    def _mtp(self) -> MultiTokenPrediction:
        config, name = self.spec.text, "mtp.layers.0"
        parts = self._attention(f"{name}.self_attn"), self._feed_forward(0, f"{name}.mlp")
        return MultiTokenPrediction(
            embedding_norm=usual.norm(config, "mtp.pre_fc_norm_embedding", offset=1),
            hidden_norm=usual.norm(config, "mtp.pre_fc_norm_hidden", offset=1),
            projection=Linear("mtp.fc"),
            layer=usual.layer(config, name, *parts, offset=1),
            final_norm=usual.norm(config, "mtp.norm", offset=1),
        )

    def _layer(self, index: int) -> Layer:
        config, name = self.spec.text, f"layers.{index}"
        is_linear = config.layer_types[index] == "linear_attention"
        mixer = self._delta_net(f"{name}.linear_attn") if is_linear else self._attention(f"{name}.self_attn")
        return usual.layer(config, name, mixer, self._feed_forward(index, f"{name}.mlp"), offset=1)

    def _attention(self, name: str) -> Attention:
        config = self.spec.text
        fused = Linear(f"{name}.q_proj", bias=config.attention_bias)
        query, gate = fused.split(config.head_dim, config.head_dim, repeat=config.num_attention_heads)
        query_norm, key_norm = (usual.norm(config, f"{name}.{part}_norm", offset=1) for part in "qk")
        return usual.attention(
            config,
            name,
            bias=config.attention_bias,
            rope=qwen.with_axes(usual.rope(config, partial=True), self.spec),
            query=query,
            gate=gate,
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def _delta_net(self, name: str) -> GatedDeltaNet:
        config = self.spec.text
        if usual.activation(config.hidden_act) != "silu":
            raise Unsupported(f"a convolution with the activation '{config.hidden_act}'")
        groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        if config.model_type == "qwen3_next":  # its projections take turns, key head by key head
            each = heads // groups
            sizes = key_dim, key_dim, each * value_dim, each * value_dim
            query, key, value, gate = Linear(f"{name}.in_proj_qkvz").split(*sizes, repeat=groups)
            beta, dt = Linear(f"{name}.in_proj_ba").split(each, each, repeat=groups)
        else:
            query, key, value = Linear(f"{name}.in_proj_qkv").split(
                groups * key_dim, groups * key_dim, heads * value_dim
            )
            gate, beta, dt = (Linear(f"{name}.in_proj_{part}") for part in "zba")
        return GatedDeltaNet(
            key_heads=groups,
            value_heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            query=query,
            key=key,
            value=value,
            convolution=Convolution(f"{name}.conv1d", config.linear_conv_kernel_dim),
            beta=beta,
            dt=dt,
            dt_bias=f"{name}.dt_bias",
            a_log=f"{name}.A_log",
            norm=usual.norm(config, f"{name}.norm"),
            gate=gate,
            output=Linear(f"{name}.out_proj"),
        )

    def _feed_forward(self, index: int, name: str) -> MLP | tuple[Sublayer, ...]:
        config = self.spec.text
        is_next = config.model_type == "qwen3_next"
        if not (has_experts(config, index) if is_next else "moe" in config.model_type):
            return usual.mlp(config, name)
        routed = experts(config, name, renormalize=not is_next or config.norm_topk_prob)
        width, output_gate = config.shared_expert_intermediate_size, Linear(f"{name}.shared_expert_gate")
        return Sublayer(routed), Sublayer(
            usual.mlp(config, f"{name}.shared_expert", width=width, output_gate=output_gate)
        )
