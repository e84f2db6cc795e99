"""The plugin under test, and the device that its cases run on."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.errors import PluginError
from core_engine.contracts.hooks import Kind
from core_engine.contracts.worker import Capture, DeviceSpec, Worker
from core_engine.registry import Registry
from core_engine.testing.cases import Unavailable
from core_engine.trials.device import Device

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True, kw_only=True)
class Subject:
    registry: Registry
    descriptor: Descriptor
    implementation: Any
    device: str = "auto"
    """The name of a worker plugin."""
    dtypes: tuple[str, ...] = DTYPES
    activation_dtype: str | None = None
    """Overrides the worker's, for a backend that is simulated on another device than its own."""

    def claims(self, feature: str) -> bool:
        return feature in self.descriptor.features

    def reference(self, kind: Kind) -> Any:
        return self.registry.load(kind, "reference")

    def installed(self, kind: Kind, wanted: Callable[[Descriptor], bool]) -> Iterator[tuple[Descriptor, Any]]:
        """The plugins that a case may lean on: wanted, sound, and open to automatic selection."""
        for plugin in self.registry.of_kind(kind):
            if plugin.descriptor.priority >= 0 and wanted(plugin.descriptor):
                with suppress(PluginError):
                    yield plugin.descriptor, self.registry.load(kind, plugin.name)

    def find_worker(self) -> tuple[Descriptor, type[Worker]]:
        """The worker that was asked for, or else the best one that has a device which the plugin runs on."""
        devices = self.descriptor.devices

        def fits(worker: Descriptor) -> bool:
            return not devices or worker.devices[0] in devices

        if self.device == "auto":
            candidates = self.installed("worker", fits)
        else:
            named = self.registry.descriptor("worker", self.device)
            if not fits(named):
                raise PluginError(f"'{self.descriptor.name}' runs on {' or '.join(devices)}, not on '{self.device}'")
            candidates = iter([(named, self.registry.load("worker", self.device))])
        refusals = []
        for descriptor, worker in candidates:
            if not (reasons := worker.unsupported(spec=DeviceSpec(dtype=self.dtypes[0]))):
                return descriptor, worker
            refusals.append(f"worker '{descriptor.name}': {'; '.join(reasons)}")
        needed = " or ".join(devices) if devices and self.device == "auto" else self.device
        raise Unavailable("\n  ".join([f"it needs a {needed} device, and this machine has none", *refusals]))

    def devices(self) -> Iterator[Device]:
        """One for each dtype, open until the next is asked for."""
        _, worker = self.find_worker()
        for dtype in self.dtypes:
            with self.open(worker, dtype) as device:
                yield device

    @contextmanager
    def open(self, worker: type[Worker], dtype: str) -> Iterator[Device]:
        with closing(worker(spec=DeviceSpec(dtype=dtype))) as opened:
            activation_dtype = self.activation_dtype or worker.activation_dtype(dtype=dtype)
            yield Device(worker=opened, dtype=dtype, activation_dtype=activation_dtype)

    def capture_on(self, device: Device) -> Capture | None:
        """How the worker records steps, if this plugin says that it can be recorded so."""
        plan = device.worker.capture_plan()
        return plan if plan is not None and self.claims(plan.feature) else None
