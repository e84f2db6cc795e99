"""The `AttentionBackend` contract on the native module."""

import numpy as np
from core_engine.plugin import AttentionBackend, AttentionBatch, AttentionSpec, IntArray
from torch import Tensor
from torch.utils.dlpack import to_dlpack as lend

from core_engine_builtin.cpu import _native
from core_engine_builtin.cpu.isa import choose_isa
from core_engine_builtin.cpu.recording import submit


class CpuAttention(AttentionBackend):
    def __init__(self, *, spec: AttentionSpec) -> None:
        super().__init__(spec=spec)
        self._attention = _native.Attention(
            isa=choose_isa(),
            type=_native.Type[spec.byte_cache or spec.dtype],
            heads=spec.num_heads,
            kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            block_size=spec.block_size,
            window=spec.sliding_window or 0,
            scale=spec.scale,
            cap=spec.soft_cap or 0.0,
        )

    @classmethod
    def unsupported(cls, *, spec: AttentionSpec) -> list[str]:
        reasons = []
        if spec.activation_dtype != "float32":
            reasons.append(f"takes float32 activations, not {spec.activation_dtype}")
        if spec.head_dim > _native.MAX_HEAD_DIM:
            reasons.append(f"takes a head_dim of at most {_native.MAX_HEAD_DIM}, not {spec.head_dim}")
        return reasons

    def bytes_per_block(self) -> int:
        return self._attention.bytes_per_block()

    def allocate_cache(self, *, num_blocks: int) -> _native.KvCache:
        # Loading is over, and steps may come from another thread. OpenMP keeps a pool for each, and once there are
        # more pooled threads than cores it lets them sleep between calls, which costs a small model dearly.
        _native.release_threads()
        return self._attention.allocate(num_blocks)

    def copy_blocks(self, *, cache: _native.KvCache, sources: IntArray, targets: IntArray) -> None:
        cache.copy_blocks(np.ascontiguousarray(sources), np.ascontiguousarray(targets))

    def plan(self, *, batch: AttentionBatch) -> None:
        starts, lengths, slots = map(np.ascontiguousarray, (batch.query_starts, batch.sequence_lengths, batch.slots))
        last_visible = None if batch.last_visible is None else np.ascontiguousarray(batch.last_visible)
        self._attention.plan(starts, lengths, batch.block_tables, slots, last_visible)

    def run(
        self,
        *,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: _native.KvCache,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        tensors = lend(query), lend(key), lend(value), lend(out), None if sinks is None else lend(sinks)
        submit(_native.attend(self._attention, cache, *tensors))
