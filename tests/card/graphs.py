"""A graph holds addresses and numbers. Nothing runs while it is recorded, and no Python when it is replayed."""

import gc
import weakref

import torch
from torch import Tensor

from tests.card.fault import Fault
from tests.card.memory import Pool, block_of, is_pinned, replaced
from tests.card.state import CARD


class Address:
    """Where an operand was. It does not keep the memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self._block, self._storage, self._pointer = block_of(tensor), weakref.ref(storage), storage.data_ptr()
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, temporaries):
        if (storage := temporaries.get(self._block)) is None:
            storage = self._storage()
            if storage is None or storage.data_ptr() != self._pointer:
                raise Fault(f"a graph was replayed on memory that has been freed: {self._dtype}{list(self._layout[1])}")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph:
    def __init__(self):
        self._launches = self._pool = None

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        CARD.refuse_in_capture("a second capture")
        if CARD.stream is CARD.default_stream:
            raise Fault("a capture on the default stream")
        if pool is not None and not pool.graphs:
            raise Fault("a capture into a pool whose last graph is gone")
        self._pool, self._launches, self.temporaries, self.stream = pool or Pool(), [], [], CARD.stream
        self._pool.graphs.add(self)
        CARD.memory.pools.add(self._pool)
        CARD.thread.capture = self

    def add(self, function, args, kwargs):
        self._launches.append((function, *replaced((args, kwargs), Tensor, _frozen)))

    def capture_end(self):
        CARD.thread.capture = None

    def replay(self):
        CARD.refuse_in_capture("a replay")
        if self._launches is None:
            raise Fault("a replay of a graph that holds no capture")
        if self._survivors() and (gc.collect(), self._survivors())[1]:
            # Nothing has written it until a replay, and the pool's other graphs use its memory for their temporaries.
            raise Fault("an allocation inside a capture has outlived it")
        CARD.counts.update(launches=1, kernels=len(self._launches))
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            temporaries = {block: CARD.fresh(torch.UntypedStorage(block.size)) for block in self.temporaries}
            for function, *operands in self._launches:
                args, kwargs = replaced(operands, Address, lambda address: address.tensor(temporaries))
                function(*args, **kwargs)

    def reset(self):
        if self._pool is not None:
            self._pool.graphs.discard(self)
        self._launches = None

    def _survivors(self):
        return any(block.storage() is not None for block in self.temporaries)


def _frozen(tensor):
    """A scalar on the host is passed by value."""
    return Address(tensor) if block_of(tensor) or (is_pinned(tensor) and tensor.dim()) else tensor.clone()
