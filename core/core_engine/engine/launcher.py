"""Starts a replica's workers, and makes later ones the equals of the first."""

import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from core_engine.contracts.errors import ConfigError, PluginError
from core_engine.contracts.executor import Executor, ExecutorSpec, WorkerSpec
from core_engine.runner.host import Handshake, WorkerHost


@dataclass(frozen=True, kw_only=True)
class WorkerLauncher:
    executor: Callable[..., Executor]
    spec: ExecutorSpec
    worker: WorkerSpec
    versions: Mapping[str, str]
    num_blocks: Sequence[tuple[int, ...]] = ()
    """For the model and then any draft."""
    files: Mapping[str, object] = field(default_factory=dict)
    """By host, the versions of the checkpoint's files that the first workers read."""

    def spawn(self, replica: int) -> Executor:
        executor = self.executor(spec=replace(self.spec, replica=replica))
        with ExitStack() as on_failure:
            on_failure.callback(executor.close)
            executor.start(worker=self.worker, build=WorkerHost)
            on_failure.pop_all()
        return executor

    def restore(self, executor: Executor) -> None:
        for handshake in executor.broadcast(call=WorkerHost.handshake):
            self.compare_versions(handshake)
        executor.broadcast(call=WorkerHost.open_device)
        executor.broadcast(call=partial(WorkerHost.load, show_progress=False))
        for host, files in executor.broadcast(call=WorkerHost.files_read):
            if self.files.get(host, files) != files:
                raise ConfigError(
                    f"the checkpoint's files on {host} have changed since the engine started, so new workers would "
                    "hold other weights\n  fix: start the engine again"
                )
        executor.broadcast(call=partial(WorkerHost.allocate, num_blocks=self.num_blocks))

    def compare_versions(self, worker: Handshake) -> None:
        ours = self.versions
        differences = [
            f"\n  {name}: {worker.versions.get(name, 'not installed')} there, {ours.get(name, 'not installed')} here"
            for name in sorted({*ours, *worker.versions})
            if ours.get(name) != worker.versions.get(name)
        ]
        if differences:
            raise PluginError(
                f"the worker on host {worker.host} has other versions than the driver on {socket.gethostname()}"
                f"{''.join(differences)}\n  fix: install the driver's versions on {worker.host}"
            )
