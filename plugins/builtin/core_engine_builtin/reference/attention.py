"""Paged attention, one sequence at a time, in float32."""

import torch
from core_engine.plugin import AttentionBackend, AttentionBatch, IntArray
from torch import Tensor


class ReferenceAttention(AttentionBackend):
    def allocate_cache(self, *, num_blocks: int) -> Tensor:
        spec = self.spec
        shape = (2, num_blocks, spec.block_size, spec.num_kv_heads, spec.head_dim)
        return torch.empty(shape, dtype=getattr(torch, spec.dtype), device=spec.device)

    def copy_blocks(self, *, cache: Tensor, sources: IntArray, targets: IntArray) -> None:
        cache[:, targets.tolist()] = cache[:, sources.tolist()]

    def plan(self, *, batch: AttentionBatch) -> None:
        self._batch = batch

    def run(
        self, *, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        batch, by_slot = self._batch, cache.flatten(1, 2)
        by_slot[:, batch.slots.tolist()] = torch.stack([key, value]).to(cache.dtype)
        for i, length in enumerate(batch.sequence_lengths.tolist()):
            rows = slice(batch.query_starts[i], batch.query_starts[i + 1])
            table = torch.tensor(batch.block_tables[i], device=cache.device)
            out[rows] = self._attend(query[rows].float(), by_slot, table, length, sinks)

    def _attend(self, query: Tensor, by_slot: Tensor, table: Tensor, length: int, sinks: Tensor | None) -> Tensor:
        spec = self.spec
        window = spec.sliding_window or length
        first_query = length - len(query)
        positions = torch.arange(max(0, first_query - window + 1), length, device=query.device)
        slots = table[positions // spec.block_size] * spec.block_size + positions % spec.block_size
        keys, values = by_slot[:, slots].float().repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=2)

        scores = torch.einsum("qhd,khd->hqk", query, keys) * spec.scale
        if spec.soft_cap is not None:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        distance = positions[-len(query) :, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(values)], values)
