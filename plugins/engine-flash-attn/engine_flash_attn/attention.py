"""Steps of one token a sequence use the decoding kernel, which splits long sequences; others the ragged one."""

from typing import Any

import numpy as np
import torch
from core_engine.plugin import AttentionBackend, AttentionBatch, AttentionSpec, IntArray, LibraryCall
from torch import Tensor

attend_ragged = LibraryCall(
    "flash_attn:flash_attn_varlen_func",
    keywords=(
        "q",
        "k",
        "v",
        "cu_seqlens_q",
        "cu_seqlens_k",
        "max_seqlen_q",
        "max_seqlen_k",
        "block_table",
        "softmax_scale",
        "causal",
        "window_size",
        "softcap",
        "return_attn_probs",
    ),
)
attend_decoding = LibraryCall(
    "flash_attn:flash_attn_with_kvcache",
    keywords=(
        "q",
        "k_cache",
        "v_cache",
        "cache_seqlens",
        "block_table",
        "softmax_scale",
        "causal",
        "window_size",
        "softcap",
        "return_softmax_lse",
    ),
)

PAGE = 256


class FlashAttention(AttentionBackend):
    def __init__(self, *, spec: AttentionSpec) -> None:
        super().__init__(spec=spec)
        width = -(-spec.max_sequence_length // spec.block_size)
        self._slots = torch.zeros(spec.max_tokens, dtype=torch.int64, device=spec.device)
        self._lengths = torch.zeros(spec.max_sequences, dtype=torch.int32, device=spec.device)
        self._tables = torch.zeros(spec.max_sequences, width, dtype=torch.int32, device=spec.device)
        self._settings = {
            "softmax_scale": spec.scale,
            "causal": True,
            "window_size": (-1, -1) if spec.sliding_window is None else (spec.sliding_window - 1, 0),
            "softcap": spec.soft_cap or 0.0,
        }

    @classmethod
    def unsupported(cls, *, spec: AttentionSpec) -> list[str]:
        reasons = []
        if spec.dtype == "float32" or spec.activation_dtype != spec.dtype:
            reasons.append(f"it needs bfloat16 or float16 throughout, not {spec.activation_dtype} activations")
        if spec.head_dim % 8 or spec.head_dim > 256:
            reasons.append(f"it needs a head size that is a multiple of 8 and at most 256, not {spec.head_dim}")
        if spec.block_size % PAGE:
            reasons.append(f"it needs a block size that is a multiple of {PAGE}, not {spec.block_size}")
        if torch.cuda.is_available() and (found := torch.cuda.get_device_capability(spec.device)) < (8, 0):
            reasons.append(f"it needs compute capability 8.0 (Ampere) or later, and the card has {found[0]}.{found[1]}")
        return reasons

    @classmethod
    def default_block_size(cls) -> int:
        return PAGE

    def allocate_cache(self, *, num_blocks: int) -> Tensor:
        spec = self.spec
        shape = (2, num_blocks, spec.block_size, spec.num_kv_heads, spec.head_dim)
        return torch.empty(shape, dtype=getattr(torch, spec.dtype), device=spec.device)

    def copy_blocks(self, *, cache: Tensor, sources: IntArray, targets: IntArray) -> None:
        source, target = self._upload(np.stack([sources, targets]))
        cache[:, target] = cache[:, source]

    def plan(self, *, batch: AttentionBatch) -> None:
        lengths, longest = batch.sequence_lengths, int(batch.sequence_lengths.max())
        sequences, width = len(lengths), -(-longest // self.spec.block_size)
        self._slots[: len(batch.slots)] = self._upload(batch.slots)
        self._lengths[:sequences] = self._upload(lengths)
        self._tables[:sequences, :width] = self._upload(batch.block_tables[:, :width])
        # The library divides the table's width among its splits, so only a recorded step gets the full one.
        self._table = self._tables[:sequences] if batch.captured else self._tables[:sequences, :width]
        self._ragged: dict[str, Any] = {}
        if len(batch.slots) > sequences:
            self._ragged = {
                "cu_seqlens_q": self._upload(batch.query_starts),
                "cu_seqlens_k": self._upload(np.append(0, np.cumsum(lengths)).astype(np.int32)),
                "max_seqlen_q": int(np.diff(batch.query_starts).max()),
                "max_seqlen_k": longest,
            }

    def run(
        self, *, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        tokens, (keys, values) = len(query), cache
        keys.flatten(0, 1).index_copy_(0, self._slots[:tokens], key)
        values.flatten(0, 1).index_copy_(0, self._slots[:tokens], value)
        result, log_sums = self._attend(query.contiguous(), keys, values)
        if sinks is None:
            out.copy_(result)
        else:  # a sink takes its share of the softmax, and the keys keep the rest
            torch.mul(result, (log_sums - sinks).sigmoid_()[..., None], out=out)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the logarithms of the softmax's sums as [tokens, heads]. The library computes both anyway."""
        settings = {"block_table": self._table, **self._ragged, **self._settings}
        if self._ragged:
            result, log_sums, _ = attend_ragged(q=query, k=keys, v=values, return_attn_probs=True, **settings)
            return result, log_sums.T
        lengths = self._lengths[: len(query)]
        result, log_sums = attend_decoding(
            q=query[:, None], k_cache=keys, v_cache=values, cache_seqlens=lengths, return_softmax_lse=True, **settings
        )
        return result[:, 0], log_sums[..., 0]

    def _upload(self, array: IntArray) -> Tensor:
        """torch reuses pinned memory only after the copy that reads it, so this is safe beside a running step."""
        return torch.from_numpy(array).contiguous().pin_memory().to(self.spec.device, non_blocking=True)
