"""The KV caches, and the attention backend of each group of layers."""

from typing import Any

import numpy as np
from torch import Tensor

from core_engine.config.setup import ModelSetup
from core_engine.contracts.attention import NULL_BLOCK, AttentionBackend, AttentionBatch
from core_engine.contracts.step import Step


class PagedAttention:
    def __init__(self, setup: ModelSetup, backend: type[AttentionBackend], device: str) -> None:
        groups = setup.model.cache_groups
        self._backends = [backend(spec=spec) for spec in setup.attention_specs(device)]
        self._homes = {
            layer: (its_backend, cache)
            for group, its_backend in zip(groups, self._backends, strict=True)
            for cache, layer in enumerate(group.layers)
        }
        self._num_caches = max(len(group.layers) for group in groups)
        self._caches: list[Any] = []
        self._block_size = setup.block_size
        self._counting = np.arange(setup.max_sequences, dtype=np.int32)

    def bytes_per_block(self) -> int:
        return self._backends[0].bytes_per_block() * self._num_caches

    def allocate(self, usable_blocks: int) -> None:
        self.release()
        self._caches = [self._backends[0].allocate_cache(num_blocks=usable_blocks + 1) for _ in range(self._num_caches)]

    def release(self) -> None:
        self._caches = []

    def copy_blocks(self, pairs: tuple[tuple[int, int], ...]) -> None:
        sources, targets = np.array(pairs, dtype=np.int32).T.copy()
        for cache in self._caches:
            self._backends[0].copy_blocks(cache=cache, sources=sources, targets=targets)

    def plan(self, step: Step, *, captured: bool) -> None:
        starts, lengths = step.query_starts, step.sequence_lengths
        owners = self._counting[: len(lengths)]
        if len(lengths) != len(step.positions):
            owners = owners.repeat(starts[1:] - starts[:-1])
        columns, offsets = np.divmod(step.positions, self._block_size)
        for backend, tables in zip(self._backends, step.block_tables, strict=True):
            slots = tables[owners, columns] * self._block_size + offsets
            backend.plan(
                batch=AttentionBatch(
                    query_starts=starts, sequence_lengths=lengths, block_tables=tables, slots=slots, captured=captured
                )
            )

    def run(self, layer: int, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        backend, cache = self._homes[layer]
        backend.run(query=query, key=key, value=value, cache=self._caches[cache], out=out)


def padded(step: Step, size: int) -> Step:
    """The step's tokens, then sequences of one token that live in the null block, up to `size` tokens."""
    count = len(step.token_ids)
    zeros = np.zeros(size - count, dtype=np.int32)
    return Step(
        token_ids=np.concatenate([step.token_ids, zeros]),
        positions=np.concatenate([step.positions, zeros]),
        query_starts=np.concatenate([step.query_starts, np.arange(count + 1, size + 1, dtype=np.int32)]),
        sequence_lengths=np.concatenate([step.sequence_lengths, zeros + 1]),
        block_tables=tuple(
            np.concatenate([tables, np.full((size - count, tables.shape[1]), NULL_BLOCK, dtype=np.int32)])
            for tables in step.block_tables
        ),
    )
