"""Paged attention, one sequence at a time, in float32."""

import torch
from core_engine.plugin import AttentionBackend, AttentionBatch, IntArray
from torch import Tensor

_BYTES = {"int8": (torch.int8, 127), "fp8_e4m3": (torch.float8_e4m3fn, 448)}


class ReferenceAttention(AttentionBackend):
    def allocate_cache(self, *, num_blocks: int) -> Tensor:
        spec = self.spec
        width, dtype = (spec.head_dim + 4, "uint8") if spec.byte_cache else (spec.head_dim, spec.dtype)
        shape = (2, num_blocks, spec.block_size, spec.num_kv_heads, width)
        return torch.empty(shape, dtype=getattr(torch, dtype), device=spec.device)

    def copy_blocks(self, *, cache: Tensor, sources: IntArray, targets: IntArray) -> None:
        cache[:, targets.tolist()] = cache[:, sources.tolist()]

    def plan(self, *, batch: AttentionBatch) -> None:
        self._batch = batch

    def run(
        self, *, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        batch, by_slot = self._batch, cache.flatten(1, 2)
        by_slot[:, batch.slots.tolist()] = self._stored(torch.stack([key, value])).to(cache.dtype)
        for i, length in enumerate(batch.sequence_lengths.tolist()):
            rows = slice(batch.query_starts[i], batch.query_starts[i + 1])
            table = torch.tensor(batch.block_tables[i], device=cache.device)
            last = None if batch.last_visible is None else torch.tensor(batch.last_visible[rows], device=cache.device)
            out[rows] = self._attend(query[rows].float(), by_slot, table, length, last, sinks)

    def _stored(self, heads: Tensor) -> Tensor:
        """In a cache of bytes, each head is followed by the bytes of its scale."""
        if self.spec.byte_cache is None:
            return heads
        dtype, largest = _BYTES[self.spec.byte_cache]
        scales = heads.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
        codes = heads / scales if dtype.is_floating_point else (heads / scales).round()
        return torch.cat([codes.to(dtype).view(torch.uint8), scales.view(torch.uint8)], dim=-1)

    def _restored(self, stored: Tensor) -> Tensor:
        if self.spec.byte_cache is None:
            return stored.float()
        codes, scales = stored[..., :-4], stored[..., -4:].clone(memory_format=torch.contiguous_format)
        return codes.view(_BYTES[self.spec.byte_cache][0]).float() * scales.view(torch.float32)

    def _attend(
        self,
        query: Tensor,
        by_slot: Tensor,
        table: Tensor,
        length: int,
        last_visible: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        spec = self.spec
        window = spec.sliding_window or length
        first_query = length - len(query)
        positions = torch.arange(max(0, first_query - window + 1), length, device=query.device)
        slots = table[positions // spec.block_size] * spec.block_size + positions % spec.block_size
        keys, values = self._restored(by_slot[:, slots]).repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=2)

        scores = torch.einsum("qhd,khd->hqk", query, keys) * spec.scale
        if spec.soft_cap is not None:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        own = positions[-len(query) :, None]
        last = own if last_visible is None else last_visible[:, None]
        scores.masked_fill_((positions > last) | (positions <= own - window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(values)], values)
