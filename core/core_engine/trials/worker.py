"""Trials of a worker."""

import torch

from core_engine.contracts.worker import Worker
from core_engine.trials.device import Device
from core_engine.trials.failures import require
from core_engine.trials.tensors import torch_dtype

COLLECTIVE_SIZES = (1, 3 * 67, 300_000, 5)


def computes(device: Device) -> None:
    """Small whole numbers are exact in every dtype."""
    values = (torch.arange(67 * 67, device="cpu").view(67, 67) % 3 - 1).float()
    there = values.to(device.name, torch_dtype(device.activation_dtype))
    require(
        (there @ there.T).cpu().float().equal(values @ values.T), f"a product of matrices on {device.name} is wrong"
    )


def collective_faults(worker: Worker) -> list[str]:
    """Runs on every rank, to the end: one that stopped at a fault would leave the others waiting."""
    rank, ranks, faults = worker.spec.placement.rank, worker.spec.world_size, []
    dtype = torch_dtype(worker.activation_dtype(dtype=worker.spec.dtype))
    limit = max(2, min(31, 256 // ranks))  # so that every partial sum is exact
    for size in COLLECTIVE_SIZES:
        parts = [
            ((torch.arange(size)[None] + 3 * other + 1) % limit).to(worker.device(), dtype) for other in range(ranks)
        ]
        gathered, total = worker.all_gather(tensor=parts[rank].clone()), parts[rank].clone()
        worker.all_reduce(tensor=total)
        if not total.equal(torch.stack(parts).sum(0)):
            faults.append(f"on rank {rank}, all_reduce of {size} values does not leave their sum in the tensor")
        if len(gathered) != ranks or not all(map(torch.equal, gathered, parts)):
            faults.append(f"on rank {rank}, all_gather of {size} values is not every rank's tensor in rank order")
    return faults
