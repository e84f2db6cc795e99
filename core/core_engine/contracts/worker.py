"""A worker plugin supplies one device's part: set-up, memory, collectives and graph capture."""

from __future__ import annotations

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from core_engine.contracts.features import TENSOR_PARALLEL
from core_engine.contracts.options import Configurable

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one worker stands. Its executor decides."""

    rank: int = 0
    device_index: int = 0
    """Among the devices that its process can see."""
    threads: int | None = None
    """How many CPU threads are its own. None leaves torch's number."""
    workers_on_host: int = 1
    """How many workers of this engine, over all replicas, share the host's memory."""
    rendezvous: str | None = None
    """A torch.distributed `init_method`, where there is more than one rank."""


@dataclass(frozen=True, kw_only=True)
class DeviceSpec:
    dtype: str
    """Of the weights and the cache."""
    world_size: int = 1
    memory_utilization: float = 0.9
    """The share of the device's memory that the engine may fill."""
    timeout_seconds: float = 300.0
    """How long a collective may wait for the other ranks."""
    placement: Placement = Placement()

    @property
    def features(self) -> frozenset[str]:
        return frozenset({TENSOR_PARALLEL} if self.world_size > 1 else ())


@dataclass(frozen=True, kw_only=True)
class Capture:
    """How a worker records a step's operations once and replays them."""

    feature: str
    """Steps are captured only if the attention backend and the kernels both name this feature."""
    sizes: tuple[int, ...]
    """Token counts, ascending. A step is padded to the next one; a larger step runs eagerly."""
    decode_only: bool
    """Only steps with one token for each sequence."""
    at_start_up: bool
    """Record every size before serving, instead of each at its first use."""


@dataclass(frozen=True, kw_only=True)
class IdleDevice:
    """A device that the machine has and that its worker cannot use."""

    problem: str
    remedy: str
    expected: bool
    """The installation was made for it. Start-up then fails instead of taking a slower device unasked."""


class Worker(Configurable, ABC):
    def __init__(self, *, spec: DeviceSpec) -> None:
        self.spec = spec

    @classmethod
    def unsupported(cls, *, spec: DeviceSpec) -> list[str]:
        """The reasons why this machine cannot serve `spec`, such as having no such device."""
        return []

    @classmethod
    def idle_device(cls) -> IdleDevice | None:
        """Asked after `unsupported` gave reasons. None if there is no such device, or the user has hidden it."""
        return None

    @classmethod
    def usable_dtype(cls, *, spec: DeviceSpec) -> str:
        """`spec.dtype`, or the type that takes its place if the device cannot compute in it."""
        return spec.dtype

    @classmethod
    def activation_dtype(cls, *, dtype: str) -> str:
        """The type that flows between operations when weights are stored as `dtype`."""
        return dtype

    @abstractmethod
    def device(self) -> str:
        """As torch names it: "cpu", "cuda:1"."""

    def fingerprint(self) -> str:
        """Whatever, beside code and versions, decides how this device computes. A self-test holds for one value."""
        return f"{self.device()} on {platform.node()}"

    @abstractmethod
    def cache_budget(self, *, worst_case: Callable[[], None]) -> int:
        """The bytes left for the KV cache, now that the weights are loaded.

        `worst_case` runs the largest step with sampling and records the start-up graphs, for a worker that measures.
        """

    def asynchronous(self) -> bool:
        """Whether operations return before the device has run them, so that the next step is best prepared early."""
        return False

    def all_reduce(self, *, tensor: Tensor) -> None:
        """Sum over the ranks, in place. Called only with the TENSOR_PARALLEL feature."""
        raise NotImplementedError

    def all_gather(self, *, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, all of one shape, in rank order. Called only with the TENSOR_PARALLEL feature."""
        raise NotImplementedError

    @classmethod
    def capture_plan(cls) -> Capture | None:
        """None if this worker runs every step eagerly."""
        return None

    def capture(self, *, run: Callable[[], None]) -> Callable[[], None]:
        """Record `run` and return its replay. It works on fixed buffers, so it may be run any number of times.

        It calls only backends that name the `Capture.feature`.
        """
        raise NotImplementedError

    def release_memory(self) -> None:
        """The model and its recordings were dropped: give what an allocator still holds of them to other users."""

    def close(self) -> None:
        """Release what the constructor took."""
