"""BERT, RoBERTa and XLM-R: encoders with learned positions, and a LayerNorm after each sum."""

from core_engine.plugin import (
    MLP,
    AddedEmbeddings,
    Architecture,
    Attention,
    Classifier,
    Layer,
    LayerNorm,
    Linear,
    ModelSpec,
    Sublayer,
    Unsupported,
    usual,
)


class Bert(Architecture):
    def describe(self) -> ModelSpec:
        config = self.spec.config
        if config.is_decoder:
            raise Unsupported("is_decoder")
        if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise Unsupported(f"the position_embedding_type '{kind}'")
        is_bert = config.model_type == "bert"
        if not is_bert and config.pad_token_id is None:
            raise Unsupported("positions without a pad_token_id to count from")
        added = AddedEmbeddings(
            positions="embeddings.position_embeddings",
            position_count=config.max_position_embeddings,
            types="embeddings.token_type_embeddings",
            type_count=config.type_vocab_size,
            norm=self._norm("embeddings"),
            padding_id=None if is_bert else config.pad_token_id,
        )
        head = ("bert.pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        return ModelSpec(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            max_positions=config.max_position_embeddings - (0 if is_bert else config.pad_token_id + 1),
            layers=tuple(self._layer(f"encoder.layer.{index}") for index in range(config.num_hidden_layers)),
            final_norm=None,
            embedding="embeddings.word_embeddings",
            added_embeddings=added,
            classifier=Classifier(hidden=Linear(head[0], bias=True), output=Linear(head[1], bias=True)),
            encoder=True,
            roots=("", "bert.", "roberta."),
        )

    def _layer(self, name: str) -> Layer:
        config = self.spec.config
        query, key, value = (Linear(f"{name}.attention.self.{part}", bias=True) for part in ("query", "key", "value"))
        attention = Attention(
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=usual.head_dim(config),
            scale=usual.head_dim(config) ** -0.5,
            query=query,
            key=key,
            value=value,
            output=Linear(f"{name}.attention.output.dense", bias=True),
            rope=None,
            bidirectional=True,
        )
        mlp = MLP(
            width=config.intermediate_size,
            gate=None,
            up=Linear(f"{name}.intermediate.dense", bias=True),
            down=Linear(f"{name}.output.dense", bias=True),
            activation=usual.activation(config.hidden_act),
        )
        first, second = self._norm(f"{name}.attention.output"), self._norm(f"{name}.output")
        return Layer((Sublayer(attention, sum_norm=first), Sublayer(mlp, sum_norm=second)))

    def _norm(self, module: str) -> LayerNorm:
        return LayerNorm(f"{module}.LayerNorm", self.spec.config.layer_norm_eps)
