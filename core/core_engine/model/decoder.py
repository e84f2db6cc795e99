"""The one decoder behind Llama, Mistral, Mixtral, Qwen2 and Qwen3.

A forward pass only calls kernels and attention on buffers that never move, so a worker can record it.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core_engine.config import model_architecture as architecture
from core_engine.config.setup import ModelSetup
from core_engine.contracts.kernels import Routing
from core_engine.model.layers import Layers, Operation
from core_engine.model.paged import PagedAttention
from core_engine.model.rope import rope_table
from core_engine.model.unread import refuse_unread


@dataclass(frozen=True, kw_only=True)
class _Block:
    attention_norm: Tensor
    qkv: Operation
    query_key_norms: tuple[Tensor, Tensor] | None
    output: Operation
    mlp_norm: Tensor
    mlp: Operation


class Decoder:
    def __init__(self, config: Any, setup: ModelSetup, layers: Layers, attention: PagedAttention) -> None:
        model, width, find = setup.model, config.hidden_size, layers.weights.checkpoint.find
        self._kernels, self._attention, self._eps = layers.kernels, attention, config.rms_norm_eps
        self._head_dim = model.head_dim
        self._queries = layers.ranks.share(model.num_heads, model.head_dim)
        self._keys = layers.ranks.share(model.num_kv_heads, model.head_dim)
        self._cos_sin = rope_table(config, model.head_dim, setup.max_model_len).to(layers.kernels.spec.device)

        self.hidden, self._residual, self._update = (layers.buffer(width) for _ in range(3))
        self._qkv = layers.buffer(len(self._queries) + 2 * len(self._keys))
        self.attended = layers.buffer(len(self._queries))
        self._inner = layers.buffer(len(layers.ranks.share(config.intermediate_size)))

        root = "" if find("model.layers", "layers") == "layers" else "model."
        self._embed, self.logits = layers.vocabulary(
            f"{root}embed_tokens", "lm_head", (model.vocab_size, width), tied=config.tie_word_embeddings
        )
        self._blocks = [self._block(config, layers, f"{root}layers.{i}") for i in range(config.num_hidden_layers)]
        self._final_norm = layers.vector(f"{root}norm.weight", width)
        refuse_unread(layers.weights.checkpoint)
        self.recordable = layers.recordable

    def forward(self, token_ids: Tensor, positions: Tensor) -> None:
        self.begin(token_ids, positions)
        self._conclude(len(token_ids))

    def conclude(self, rows: Tensor) -> None:
        count = len(rows)
        self.attended[:count], self._residual[:count] = self.attended[rows], self._residual[rows]
        self._conclude(count)
        self.hidden[rows] = self.hidden[:count].clone()

    def begin(self, token_ids: Tensor, positions: Tensor) -> None:
        """Up to the last layer's attention."""
        kernels, eps, count = self._kernels, self._eps, len(token_ids)
        x, residual, update = self.hidden[:count], self._residual[:count], self._update[:count]
        qkv, attended = self._qkv[:count], self.attended[:count]
        parts = qkv.split([len(self._queries), len(self._keys), len(self._keys)], dim=1)
        query, key, value, heads = (part.unflatten(1, (-1, self._head_dim)) for part in (*parts, attended))

        self._embed(token_ids, residual)
        for index, block in enumerate(self._blocks):
            if index == 0:
                kernels.rms_norm(x=residual, weight=block.attention_norm, eps=eps, out=x)
            else:
                kernels.add_rms_norm(x=update, residual=residual, weight=block.attention_norm, eps=eps, out=x)
            block.qkv(x, qkv)
            if block.query_key_norms is not None:
                kernels.rms_norm(x=query, weight=block.query_key_norms[0], eps=eps, out=query)
                kernels.rms_norm(x=key, weight=block.query_key_norms[1], eps=eps, out=key)
            kernels.rotary(query=query, key=key, positions=positions, cos_sin=self._cos_sin)
            self._attention.run(index, query, key, value, heads)
            if block is not self._blocks[-1]:
                self._after_attention(block, count)

    def _after_attention(self, block: _Block, count: int) -> None:
        x, residual, update = self.hidden[:count], self._residual[:count], self._update[:count]
        block.output(self.attended[:count], update)
        self._kernels.add_rms_norm(x=update, residual=residual, weight=block.mlp_norm, eps=self._eps, out=x)
        block.mlp(x, update)

    def _conclude(self, count: int) -> None:
        self._after_attention(self._blocks[-1], count)
        x, residual, update = self.hidden[:count], self._residual[:count], self._update[:count]
        self._kernels.add_rms_norm(x=update, residual=residual, weight=self._final_norm, eps=self._eps, out=x)

    def _block(self, config: Any, layers: Layers, name: str) -> _Block:
        read, width, head_dim = layers.weights.linear, config.hidden_size, self._head_dim
        queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
        attention = f"{name}.self_attn"
        output_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
        input_bias = output_bias or config.model_type == "qwen2"
        norms = None
        if config.model_type == "qwen3":
            query_norm, key_norm = (layers.vector(f"{attention}.{part}_norm.weight", head_dim) for part in "qk")
            norms = query_norm, key_norm
        return _Block(
            attention_norm=layers.vector(f"{name}.input_layernorm.weight", width),
            qkv=layers.linear(
                read(f"{attention}.q_proj", (queries, width), bias=input_bias).outputs(self._queries),
                read(f"{attention}.k_proj", (keys, width), bias=input_bias).outputs(self._keys),
                read(f"{attention}.v_proj", (keys, width), bias=input_bias).outputs(self._keys),
            ),
            query_key_norms=norms,
            output=layers.summed_linear(read(f"{attention}.o_proj", (width, queries), bias=output_bias), self._queries),
            mlp_norm=layers.vector(f"{name}.post_attention_layernorm.weight", width),
            mlp=_mixture(config, layers, name) if config.model_type == "mixtral" else self._mlp(config, layers, name),
        )

    def _mlp(self, config: Any, layers: Layers, name: str) -> Operation:
        read, shape = layers.weights.linear, (config.intermediate_size, config.hidden_size)
        bias = config.model_type == "llama" and config.mlp_bias
        share, buffer = layers.ranks.share(config.intermediate_size), self._inner
        gated = layers.gated(
            read(f"{name}.mlp.gate_proj", shape, bias=bias).outputs(share),
            read(f"{name}.mlp.up_proj", shape, bias=bias).outputs(share),
            architecture.activation(config),
        )
        down = layers.summed_linear(read(f"{name}.mlp.down_proj", shape[::-1], bias=bias), share)

        def run(x: Tensor, out: Tensor) -> None:
            inner = buffer[: len(x)]
            gated(x, inner)
            down(inner, out)

        return run


def _mixture(config: Any, layers: Layers, name: str) -> Operation:
    name = layers.weights.checkpoint.find(f"{name}.block_sparse_moe", f"{name}.mlp")
    count, width = config.num_local_experts, config.hidden_size
    routing, buffer = Routing(top_k=config.num_experts_per_tok, renormalize=True), layers.buffer(count)
    route = layers.linear(layers.weights.linear(f"{name}.gate", (count, width), precise=True))
    experts = layers.experts(
        f"{name}.experts",
        count=count,
        width=width,
        inner=config.intermediate_size,
        activation=architecture.activation(config),
    )

    def run(x: Tensor, out: Tensor) -> None:
        logits = buffer[: len(x)]
        route(x, logits)
        experts(x, logits, routing, out)

    return run
