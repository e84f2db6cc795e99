"""Gemma 4: heads that differ by layer, shared caches, an embedding for each layer, and experts beside the MLP."""

from dataclasses import replace

from core_engine.plugin import (
    Architecture,
    Layer,
    LayerEmbedding,
    LayerEmbeddings,
    Linear,
    ModelSpec,
    Norm,
    Routing,
    Sublayer,
    Unsupported,
    usual,
)

from core_engine_builtin.architectures.vision import gemma


class Gemma4(Architecture):
    def describe(self) -> ModelSpec:
        config, embeddings = self.spec.text, None
        if width := getattr(config, "hidden_size_per_layer_input", 0):
            projection, norm = Linear("per_layer_model_projection"), usual.norm(config, "per_layer_projection_norm")
            if (size := config.vocab_size_per_layer_input) < config.vocab_size:
                raise Unsupported("embeddings for each layer that leave out some tokens")
            table = "embed_tokens_per_layer"
            embeddings = LayerEmbeddings(width=width, vocab_size=size, table=table, projection=projection, norm=norm)
        sharing = range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers)
        return usual.model(
            self.spec,
            map(self._layer, range(config.num_hidden_layers)),
            embedding_multiplier=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping,
            layer_embeddings=embeddings,
            unused=tuple(f"layers.{i}.self_attn.{part}" for i in sharing for part in ("k_proj", "v_proj", "k_norm")),
            **gemma.gemma4(self.spec),
        )

    def _keys_from(self, index: int) -> int | None:
        """The last layers use the cache of the last one before them that is of their type."""
        config = self.spec.text
        owners = config.num_hidden_layers - config.num_kv_shared_layers
        alike = [owner for owner in range(owners) if config.layer_types[owner] == config.layer_types[index]]
        if not alike:
            raise Unsupported("the cache of another model")
        return alike[-1] if index >= owners else None

    def _layer(self, index: int) -> Layer:
        config, name, keys_from = self.spec.text, f"layers.{index}", self._keys_from(index)
        own, kind = config.per_layer_config[index], config.layer_types[index]
        activation = usual.activation(config.hidden_activation)

        def norm(part: str) -> Norm:
            return usual.norm(config, f"{name}.{part}")

        rope, window = usual.rope(own, kind), usual.window(config, index)
        attention = usual.attention(own, f"{name}.self_attn", bias=config.attention_bias, rope=rope, window=window)
        attention = replace(attention, query_norm=norm("self_attn.q_norm"), key_norm=norm("self_attn.k_norm"))
        attention = replace(attention, scale=1.0, value_norm=Norm(None, config.rms_norm_eps), keys_from=keys_from)
        attention = replace(attention, bidirectional=gemma.gemma4_sees_ahead(self.spec, kind))
        if config.attention_k_eq_v and kind == "full_attention":
            attention = replace(attention, value=attention.key)

        width = config.intermediate_size * (2 if config.use_double_wide_mlp and keys_from is not None else 1)
        mlp = usual.mlp(config, f"{name}.mlp", width=width, activation=activation)
        feed_forward = Sublayer(mlp, norm("pre_feedforward_layernorm"))
        if getattr(config, "enable_moe_block", False):
            experts = usual.experts(
                config,
                name,
                count=config.num_experts,
                width=config.moe_intermediate_size,
                activation=activation,
                routing=Routing(top_k=config.top_k_experts, renormalize=True),
                router=Linear(f"{name}.router.proj"),
                router_norm=Norm(f"{name}.router.scale", config.rms_norm_eps, multiplier=config.hidden_size**-0.5),
                scales=f"{name}.router.per_expert_scale",
                norm=norm("pre_feedforward_layernorm_2"),
            )
            dense = replace(feed_forward, post_norm=norm("post_feedforward_layernorm_1"))
            feed_forward = Sublayer((dense, Sublayer(experts, None, norm("post_feedforward_layernorm_2"))))
        sublayers = [
            Sublayer(attention, norm("input_layernorm"), norm("post_attention_layernorm")),
            replace(feed_forward, post_norm=norm("post_feedforward_layernorm")),
        ]
        if getattr(config, "hidden_size_per_layer_input", 0):
            gate, output = Linear(f"{name}.per_layer_input_gate"), Linear(f"{name}.per_layer_projection")
            embedding = LayerEmbedding(gate=gate, output=output, activation=activation)
            sublayers.append(Sublayer(embedding, None, norm("post_per_layer_input_norm")))
        return Layer(tuple(sublayers), scale=f"{name}.layer_scalar")

    @classmethod
    def samples(cls) -> list[dict[str, object]]:
        both = {"model_type": "gemma4_text", "global_head_dim": 64, "final_logit_softcapping": 5.0}
        large = both | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        edge = both | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "vocab_size_per_layer_input": 600}
        moe = large | {"enable_moe_block": True, "hidden_size_per_layer_input": 0}
        return [edge, moe, large | {"model_type": "gemma4_unified_text"}]
