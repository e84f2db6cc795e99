"""Copies between the host and a device that do not wait for the device."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class Transfers:
    """On CUDA, torch lends each copy a pinned buffer until it is over, so two steps in flight never share one."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.on_host = device == "cpu"
        self.accelerator_index = None if self.device.type == "cpu" else self.device.index
        self._queued = self.device.type == "cuda"

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self._queued else tensor).to(self.device, non_blocking=self._queued)

    def download(self, tensor: Tensor) -> Tensor:
        """The copy may be read once a later fence has been passed."""
        return tensor.to("cpu", non_blocking=self._queued)

    def fence(self) -> Callable[[], None]:
        """A call that waits for everything queued so far."""
        if not self._queued:
            return lambda: None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize
