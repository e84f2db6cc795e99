"""Every tensor is really the host's. A mark on its storage says that it counts as the card's, or as pinned."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

GRANULE = 512
LARGEST_SPOILED = 2**26
"""A cache of gigabytes stays untouched, so the host never has to find room for it."""


@dataclass(eq=False)
class Block:
    storage: weakref.ref
    size: int
    pool: "Pool | None"
    """Set if it was allocated during a capture."""


class Pool:
    """Graphs' temporaries. The most that one capture held at once stays reserved for as long as a graph lives."""

    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.used = self.size = 0


class Memory:
    def __init__(self, total):
        self.total = total
        self.allocated = self.peak = 0
        self.pools = weakref.WeakSet()

    @property
    def reserved(self):
        return self.allocated + sum(pool.size for pool in self.pools if pool.graphs)

    def claim(self, tensor, pool):
        """Make a new tensor the card's."""
        storage = tensor.untyped_storage()
        size = -(-storage.nbytes() // GRANULE) * GRANULE
        if size > (free := self.total - self.reserved):
            raise torch.OutOfMemoryError(f"CUDA out of memory: {size} bytes were asked for, and {free} are free")
        storage.block = block = Block(weakref.ref(storage), size, pool)
        self._count(block, size)
        weakref.finalize(storage, self._count, block, -size).atexit = False
        return block

    def _count(self, block, change):
        if (pool := block.pool) is None:
            self.allocated += change
        else:
            pool.used += change
            pool.size = max(pool.size, pool.used)
        if change > 0:
            self.peak = max(self.peak, self.reserved)


def block_of(tensor):
    """None for a tensor of the host's."""
    return getattr(tensor.untyped_storage(), "block", None) if torch._C._has_storage(tensor) else None


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "pinned")


def fresh(storage, *, spoiled):
    """Memory that nothing has written reads as NaN or -1 if it is `spoiled`, and else as 0."""
    if storage.nbytes() <= LARGEST_SPOILED:
        storage.fill_(255 if spoiled else 0)
    return storage


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, tuple | list) else []


def replaced(value, kind, function):
    """`value` with `function` applied to whatever it holds of `kind`, at any depth."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: replaced(item, kind, function) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [replaced(item, kind, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
