"""Collectives between CPU workers, over a gloo group of their own."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from urllib.parse import urlsplit

import torch
from core_engine.plugin import DeviceSpec, PluginError
from torch import Tensor, distributed
from torch.distributed.rendezvous import rendezvous

# Ranks arrive when their imports are done, which has nothing to do with how long a step may take.
ARRIVAL_TIMEOUT = timedelta(minutes=10)


class GlooCollectives:
    """Leaves torch's default process group alone, so that the caller and other engines may have theirs."""

    def __init__(self, spec: DeviceSpec) -> None:
        url, rank, size = spec.placement.rendezvous, spec.placement.rank, spec.world_size
        if url is None:
            raise PluginError(f"the executor placed {size} ranks without a `Placement.rendezvous` for them to meet at")
        store, _, _ = next(rendezvous(url, rank, size, timeout=ARRIVAL_TIMEOUT))
        store.set(f"arrived/{rank}", "")
        store.wait([f"arrived/{other}" for other in range(size)], ARRIVAL_TIMEOUT)

        options = distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=spec.timeout_seconds)
        with ThreadPoolExecutor(1, initializer=_stop_preempting) as starter:
            options._devices = [starter.submit(_listening_device, url).result()]
        self._group = distributed.ProcessGroupGloo(store, rank, size, options)
        self._rank, self._size = rank, size

    def all_reduce(self, tensor: Tensor) -> None:
        # gloo's own ring adds in an order that depends on an element's offset, and so on the rest of the batch.
        first, *others = self.all_gather(tensor)
        tensor.copy_(sum(others, first))

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        # Sends and receives start on this thread, whereas gloo's collectives first wake another one.
        own = tensor.contiguous()
        parts = [own if rank == self._rank else torch.empty_like(own) for rank in range(self._size)]
        peers = [rank for rank in range(self._size) if rank != self._rank]
        transfers = [self._group.recv([parts[peer]], peer, 0) for peer in peers]  # type: ignore[attr-defined]
        transfers += [self._group.send([own], peer, 0) for peer in peers]  # type: ignore[attr-defined]
        for transfer in transfers:
            transfer.wait()
        return parts

    def close(self) -> None:
        vars(self).pop("_group", None)  # Dropping the group closes its sockets.


def _stop_preempting() -> None:
    """For gloo's network thread to inherit. It spins on a lock, and must not displace the thread that holds it."""
    with suppress(AttributeError, OSError):  # Not Linux, or not allowed.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _listening_device(meeting_place: str) -> "distributed.ProcessGroupGloo.Device":
    """Loopback for ranks that meet in a file, else the interface that leads to where they meet."""
    url = urlsplit(meeting_place)
    if url.scheme == "file":
        return distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return distributed.ProcessGroupGloo.create_device(interface=interface)
    family, kind, _, _, address = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # Picks a route and sends nothing.
        return distributed.ProcessGroupGloo.create_device(hostname=route.getsockname()[0])
