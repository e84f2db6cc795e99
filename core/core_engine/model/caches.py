"""A model's caches on one rank: paged ones, which an attention backend keeps, shared ones and states."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core_engine.config.setup import ModelSetup
from core_engine.contracts.attention import AttentionBackend, AttentionBatch
from core_engine.contracts.model.caches import StateCache
from core_engine.contracts.model.spec import ModelSpec
from core_engine.contracts.step import BlockCopy, IntArray, Step


class _PagedPool:
    def __init__(self, backend: AttentionBackend, count: int) -> None:
        self._backend, self._count = backend, count
        self.caches: list[Any] = []

    def bytes_per_block(self) -> int:
        return self._backend.bytes_per_block() * self._count

    def allocate(self, num_blocks: int) -> None:
        self.caches = [self._backend.allocate_cache(num_blocks=num_blocks) for _ in range(self._count)]

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        sources, targets = np.array(pairs, dtype=np.int32).T.copy()
        for cache in self.caches[: self._count]:
            self._backend.copy_blocks(cache=cache, sources=sources, targets=targets)


class _PoolWithHiddenStates(_PagedPool):
    """Each slot also holds its token's last hidden state, which so goes wherever its keys and values go."""

    def __init__(self, backend: AttentionBackend, count: int, width: int) -> None:
        super().__init__(backend, count)
        self._shape, self._dtype = (backend.spec.block_size, width), getattr(torch, backend.spec.dtype)

    def bytes_per_block(self) -> int:
        return super().bytes_per_block() + prod(self._shape) * int(self._dtype.itemsize)

    def allocate(self, num_blocks: int) -> None:
        super().allocate(num_blocks)
        self.caches.append(torch.empty(num_blocks, *self._shape, dtype=self._dtype, device=self._backend.spec.device))

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        super().copy(pairs)
        for source, target in pairs:
            self.caches[-1][target] = self.caches[-1][source]


class _StatePool:
    """A block is one sequence's state in every state layer."""

    def __init__(self, shapes: list[tuple[int, ...]], device: str) -> None:
        self._shapes, self._device = shapes, device
        self.caches: list[Any] = []

    def bytes_per_block(self) -> int:
        return 4 * max(1, sum(map(prod, self._shapes)))

    def allocate(self, num_blocks: int) -> None:
        self.caches = [
            torch.empty(num_blocks, *shape, dtype=torch.float32, device=self._device) for shape in self._shapes
        ]

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        for cache in self.caches:
            for source, target in pairs:
                cache[target] = cache[source]


class Caches:
    """A cache is known by its place in the model's `caches`. The pool of states, if there is one, is the last."""

    def __init__(self, setup: ModelSetup, backend: type[AttentionBackend], device: str) -> None:
        groups = setup.model.cache_groups
        self._backends = [backend(spec=spec) for spec in setup.attention_specs(device)]
        self._pools: list[_PagedPool | _StatePool] = []
        self._paged: dict[int, tuple[AttentionBackend, int, int]] = {}
        for group, its_backend in zip(groups, self._backends, strict=True):
            if group.pool == len(self._pools):
                count = max(len(other.members) for other in groups if other.pool == group.pool)
                if setup.model.keeps_hidden_states and not self._pools and isinstance(setup.model.spec, ModelSpec):
                    self._pools.append(_PoolWithHiddenStates(its_backend, count, setup.model.spec.width))
                else:
                    self._pools.append(_PagedPool(its_backend, count))
            self._paged |= {place: (its_backend, group.pool, index) for index, place in enumerate(group.members)}

        states = {place: one for place, one in enumerate(setup.model.spec.caches) if isinstance(one, StateCache)}
        self._states = {place: 2 * index for index, place in enumerate(states)}
        if states:
            shapes = [shape for state in states.values() for shape in state.shapes(setup.world_size)]
            self._pools.append(_StatePool(shapes, device))
        self.slots: list[IntArray] = []
        """For each group, where the rows of the step that was last planned are stored."""
        self._block_size = setup.block_size
        self._counting = np.arange(setup.max_sequences, dtype=np.int32)

    def bytes_per_block(self) -> tuple[int, ...]:
        """For each pool."""
        return tuple(pool.bytes_per_block() for pool in self._pools)

    def allocate(self, usable_blocks: Sequence[int]) -> None:
        self.release()
        for pool, count in zip(self._pools, usable_blocks, strict=True):
            pool.allocate(count + 1)

    def release(self) -> None:
        for pool in self._pools:
            pool.caches = []

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for number, pool in enumerate(self._pools):
            if pairs := [(copy.source, copy.target) for copy in copies if copy.pool == number]:
                pool.copy(pairs)

    def plan(self, step: Step, *, captured: bool) -> None:
        starts, lengths = step.query_starts, step.sequence_lengths
        owners = self._counting[: len(lengths)]
        if len(lengths) != len(step.positions):
            owners = owners.repeat(starts[1:] - starts[:-1])
        columns, offsets = np.divmod(step.positions, self._block_size)
        last_visible = step.positions.copy() if step.spans else step.positions
        for first, stop in step.spans:
            last_visible[first:stop] = last_visible[stop - 1]
        self.slots = [tables[owners, columns] * self._block_size + offsets for tables in step.block_tables]
        for backend, tables, slots in zip(self._backends, step.block_tables, self.slots, strict=True):
            batch = AttentionBatch(
                query_starts=starts,
                sequence_lengths=lengths,
                block_tables=tables,
                slots=slots,
                captured=captured,
                last_visible=last_visible if backend.spec.bidirectional else None,
            )
            backend.plan(batch=batch)

    def attend(self, *, place: int, **tensors: Tensor) -> None:
        """`tensors` are those of `AttentionBackend.run`."""
        backend, pool, index = self._paged[place]
        backend.run(cache=self._pools[pool].caches[index], **tensors)

    @property
    def hidden_states(self) -> Tensor:
        """By slot of the first group, for a model that keeps them."""
        states: Tensor = self._pools[0].caches[-1].flatten(0, 1)
        return states

    def state(self, place: int, part: int) -> Tensor:
        """Part 0 is the convolution's, and part 1 the matrices."""
        state: Tensor = self._pools[-1].caches[self._states[place] + part]
        return state
