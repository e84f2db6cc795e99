"""Mamba 2 alone, and Bamba, which has attention in a few layers and an MLP in all."""

from typing import Any

from core_engine.plugin import (
    Architecture,
    Convolution,
    Layer,
    Linear,
    Mamba2,
    ModelSpec,
    Norm,
    Sublayer,
    Unsupported,
    usual,
)

_MAX_POSITIONS = 2**20
"""Mamba has no positions, and so no limit of its own."""


class Mamba(Architecture):
    def describe(self) -> ModelSpec:
        config = self.spec.text
        names = [f"layers.{index}" for index in range(config.num_hidden_layers)]
        if config.model_type == "bamba":
            layers = map(self._bamba_layer, names, config.layers_block_type)
            return usual.model(self.spec, layers, final_norm=usual.norm(config, "final_layernorm"))
        eps = config.layer_norm_epsilon
        sizes = config.num_heads, config.head_dim, config.n_groups, config.state_size, config.conv_kernel
        mixers = (mixer(config, f"{name}.mixer", *sizes, eps=eps, act=config.hidden_act) for name in names)
        return ModelSpec(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            max_positions=_MAX_POSITIONS,
            layers=tuple(
                Layer((Sublayer(one, Norm(f"{n}.norm.weight", eps)),)) for n, one in zip(names, mixers, strict=True)
            ),
            final_norm=Norm("norm_f.weight", eps),
            embedding="embeddings",
            tied=config.tie_word_embeddings,
            roots=("backbone.", "model.", ""),
        )

    def _bamba_layer(self, name: str, kind: str) -> Layer:
        config = self.spec.text
        first = (
            prefixed_mixer(config, f"{name}.mamba")
            if kind in ("linear_attention", "mamba")
            else usual.attention(
                config, f"{name}.self_attn", bias=config.attention_bias, rope=usual.rope(config, partial=True)
            )
        )
        second = usual.mlp(config, f"{name}.feed_forward", bias=config.mlp_bias)
        before, between = (usual.norm(config, f"{name}.{part}_layernorm") for part in ("input", "pre_ff"))
        return Layer((Sublayer(first, before), Sublayer(second, between)))

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        return [
            {"model_type": "mamba2", "num_heads": 8, "n_groups": 1},  # older transformers norms all groups as one
            {"model_type": "bamba", "attn_layer_indices": [1, 3]},
        ]


def prefixed_mixer(config: Any, name: str) -> Mamba2:
    """From settings that begin with `mamba_`."""
    sizes = config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_conv
    biases = config.mamba_proj_bias, config.mamba_conv_bias
    return mixer(config, name, *sizes, eps=config.rms_norm_eps, act=config.hidden_act, biases=biases)


def mixer(
    config: Any, name: str, heads: int, head_dim: int, groups: int, state_dim: int, taps: int,
    *, eps: float, act: str, biases: tuple[bool, bool] | None = None,
) -> Mamba2:  # fmt: skip
    if usual.activation(act) != "silu":
        raise Unsupported(f"a convolution with the activation '{act}'")
    bias, convolution_bias = biases or (config.use_bias, config.use_conv_bias)
    lowest, highest = getattr(config, "time_step_limit", None) or Mamba2.dt_limits
    return Mamba2(
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_dim=state_dim,
        input=Linear(f"{name}.in_proj", bias=bias),
        convolution=Convolution(f"{name}.conv1d", taps, bias=convolution_bias),
        dt_bias=f"{name}.dt_bias",
        dt_limits=(lowest, highest),
        a_log=f"{name}.A_log",
        skip=f"{name}.D",
        norm=Norm(f"{name}.norm.weight", eps),
        output=Linear(f"{name}.out_proj", bias=bias),
    )
