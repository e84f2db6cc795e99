"""The one way a worker is built, whatever the executor, and the calls that the driver makes on it."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import PluginError
from core_engine.contracts.executor import WorkerSpec
from core_engine.contracts.hooks import Kind
from core_engine.contracts.model.spec import ModelSpec
from core_engine.contracts.step import Step, StepResult
from core_engine.contracts.worker import Worker
from core_engine.registry import Registry, discover
from core_engine.runner.self_tests import self_test

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    from core_engine.runner.runner import ModelRunner

_FOR_A_MODEL = ("loader", "attention", "quantization")


@dataclass(frozen=True, kw_only=True)
class HostSetup:
    model: ModelSetup
    backends: Mapping[Kind, str]
    kernels: tuple[str, ...]
    """The chosen plugin, and those to which it leaves operations."""
    plugin_options: Mapping[str, object] | None
    self_test: bool
    draft: HostSetup | None = None
    registry: Registry | None = None
    """The driver's, which has made its checks. It is not pickled: a worker in another process checks for itself."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"registry": None}


@dataclass(frozen=True, kw_only=True)
class Handshake:
    host: str
    versions: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class DeviceReport:
    bytes_per_block: Sequence[tuple[int, ...]]
    """For the model and then any draft, of each pool."""
    asynchronous: bool


@dataclass(frozen=True)
class SentTensor:
    """As numpy's bytes, which every executor can carry; numpy has no bfloat16."""

    data: NDArray[np.uint8]
    dtype: torch.dtype
    shape: torch.Size

    @classmethod
    def of(cls, tensor: torch.Tensor) -> SentTensor:
        import torch

        return cls(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape)

    def received(self) -> torch.Tensor:
        import torch

        tensor = torch.empty(self.shape, dtype=self.dtype)
        tensor.view(-1).view(torch.uint8).numpy()[:] = self.data  # torch cannot view an empty array as another type
        return tensor


class WorkerHost:
    """The driver calls `handshake`, `open_device`, `load`, `cache_budget` and `allocate`, in that order."""

    _runner: ModelRunner

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._setup: HostSetup = spec.setup
        self._registry = self._setup.registry or discover(self._setup.plugin_options)
        self._runners: list[ModelRunner] = []
        """The model's, and then any draft's."""
        self._launched: deque[ModelRunner] = deque()
        self._cleanup = ExitStack()

    def handshake(self) -> Handshake:
        with _naming_the_host():
            versions = self._registry.versions(self._setup.backends, self._setup.kernels)
            return Handshake(host=socket.gethostname(), versions=versions)

    def open_device(self) -> DeviceReport:
        with _naming_the_host():
            worker_class = self._registry.load("worker", self._setup.backends["worker"])
        worker = worker_class(spec=self._spec.device)
        self._cleanup.callback(worker.close)
        self._runner = self._open(self._setup, worker)
        if draft := self._setup.draft:
            self._open(draft, worker)
        sizes = [runner.bytes_per_block() for runner in self._runners]
        return DeviceReport(bytes_per_block=sizes, asynchronous=worker.asynchronous())

    def _open(self, setup: HostSetup, worker: Worker) -> ModelRunner:
        from core_engine.model.parts import prediction
        from core_engine.runner.runner import ModelRunner

        names, model = setup.backends, setup.model.model
        with _naming_the_host():
            classes = {kind: self._registry.load(kind, name) for kind, name in names.items() if kind in _FOR_A_MODEL}
            kernels, kernel_features = self._registry.load_kernels(setup.kernels)
        runner = ModelRunner(
            setup=setup.model,
            loader=classes["loader"],
            worker=worker,
            attention=classes["attention"],
            kernels=kernels,
            quantization=classes.get("quantization"),
            kernel_features=kernel_features,
            main=self._runner if model.takes_hidden_states else None,
        )
        self._runners.append(runner)
        self._cleanup.callback(runner.close)
        if model.takes_hidden_states and isinstance(model.spec, ModelSpec):
            prediction.check_stored(model.spec, runner.weight_store.tensors().readers, model.source)
        if setup.self_test:
            self_test(self._registry, names, setup.kernels, setup.model, worker)
        return runner

    def load(self, *, show_progress: bool) -> Mapping[Kind, str]:
        costs = self._runner.load(show_progress=show_progress and self._spec.device.placement.rank == 0)
        for draft in self._runners[1:]:
            draft.load(show_progress=False)
        return costs

    def files_read(self) -> tuple[str, object]:
        """This host, and the versions of the files that `load` found on it."""
        return socket.gethostname(), [runner.weight_store.versions for runner in self._runners]

    def adapter_targets(self) -> Mapping[str, tuple[int, int]]:
        return self._runner.adapter_targets()

    def runs_only_kernels(self) -> bool:
        """Otherwise what the backends promise does not cover the whole model."""
        return self._runner.only_kernels

    def cache_budget(self) -> int:
        return self._runner.cache_budget(*self._runners[1:])

    def allocate(self, *, num_blocks: Sequence[tuple[int, ...]]) -> None:
        for runner, its_blocks in zip(self._runners, num_blocks, strict=True):
            runner.allocate(num_blocks=its_blocks)

    def unload(self) -> None:
        for runner in reversed(self._runners):
            runner.unload()

    def stage_weight(self, *, name: str, tensor: SentTensor) -> None:
        self._runner.weight_store.stage(name, tensor.received())

    def check_staged_weights(self) -> None:
        self._runner.weight_store.check_staged()

    def settle_staged_weights(self, *, commit: bool) -> None:
        self._runner.weight_store.settle(commit=commit)

    def launch(self, *, step: Step) -> None:
        self._runners[step.for_draft].launch(step=step)
        self._launched.append(self._runners[step.for_draft])

    def finish(self) -> StepResult:
        return self._launched.popleft().finish()

    def close(self) -> None:
        self._cleanup.close()


@contextmanager
def _naming_the_host() -> Iterator[None]:
    try:
        yield
    except PluginError as error:
        raise PluginError(f"on host {socket.gethostname()}: {error}") from error
