"""Collectives between cards, over an NCCL group of their own. They are queued like kernels, and can be recorded."""

import os
from datetime import timedelta
from typing import Any

import torch
from core_engine.plugin import DeviceSpec, PluginError
from torch import Tensor, distributed
from torch.distributed.rendezvous import rendezvous

# Ranks arrive when their imports are done, which has nothing to do with how long a step may take.
ARRIVAL_TIMEOUT = timedelta(minutes=10)


class NcclCollectives:
    """Leaves torch's default process group alone, so that the caller and other engines may have theirs."""

    def __init__(self, spec: DeviceSpec, device: str) -> None:
        url, rank, size = spec.placement.rendezvous, spec.placement.rank, spec.world_size
        if url is None:
            raise PluginError(f"the executor placed {size} ranks without a `Placement.rendezvous` for them to meet at")
        if url.startswith("file:"):  # the ranks share a host, so nothing need listen beyond it
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store, _, _ = next(rendezvous(url, rank, size, timeout=ARRIVAL_TIMEOUT))
        store.set(f"arrived/{rank}", "")
        store.wait([f"arrived/{other}" for other in range(size)], ARRIVAL_TIMEOUT)

        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=spec.timeout_seconds)
        self._group: Any = distributed.ProcessGroupNCCL(store, rank, size, options)
        self._size = size
        # NCCL connects at its first use, so a faulty link shows before the weights are read.
        self.all_reduce(torch.zeros(1, device=device))

    def all_reduce(self, tensor: Tensor) -> None:
        summed = tensor.contiguous()
        self._group.allreduce([summed]).wait()
        if summed is not tensor:
            tensor.copy_(summed)

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [tensor.new_empty(tensor.shape) for _ in range(self._size)]
        self._group.allgather([parts], [tensor.contiguous()]).wait()
        return parts

    def close(self) -> None:
        self._group.abort()  # an orderly shutdown would wait for ranks that may have died
