"""Engines built inside a Ray task or actor use what it holds. Asking Ray for the same again would wait for ever."""

import os
import socket
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from core_engine.plugin import (
    Executor,
    ExecutorSpec,
    LibraryCall,
    LocalExecutor,
    Placement,
    RemoteExecutor,
    RemoteWorker,
    WorkerProcess,
)
from ray import WORKER_MODE

from engine_ray import session
from engine_ray.reservation import device_resource

get_runtime_context = LibraryCall("ray:get_runtime_context")
get_assigned_resources = LibraryCall("ray.runtime_context:RuntimeContext.get_assigned_resources", positional=1)


def executor_in_task(spec: ExecutorSpec) -> Executor | None:
    """None outside a task, and in one that holds too little for the workers."""
    if not session.is_initialized() or get_runtime_context().worker.mode != WORKER_MODE:
        return None
    workers = spec.world_size * spec.num_replicas
    if workers == 1 and not spec.isolated:
        return LocalExecutor(spec=spec)
    held = _held()
    # Programs written for GPUs reserve one for each rank even where the ranks turn out to run on CPUs.
    enough = max(held.get(device_resource(spec.device_type), 0), held.get("GPU", 0)) >= workers
    return InChildren(spec=spec) if enough else None


def _held() -> dict[str, float]:
    return dict(get_assigned_resources(get_runtime_context()))


class InChildren(RemoteExecutor):
    def launch(self, *, cleanup: ExitStack) -> list[RemoteWorker]:
        spec = self.spec
        total = spec.world_size * spec.num_replicas
        threads = max(1, int(_held().get("CPU", 0)) // total)
        folder = cleanup.enter_context(TemporaryDirectory(prefix="core-engine-"))
        workers = []
        for rank in range(spec.world_size):
            ours, theirs = map(cleanup.enter_context, socket.socketpair())
            process = WorkerProcess(connection=theirs, threads=threads)
            cleanup.callback(process.kill)
            placement = Placement(
                rank=rank,
                device_index=0 if spec.device_type == "cpu" else spec.replica * spec.world_size + rank,
                threads=threads,
                workers_on_host=total,
                rendezvous=f"file://{os.path.join(folder, 'rendezvous')}" if spec.world_size > 1 else None,
            )
            location = f"pid {process.pid} on {socket.gethostname()}"
            workers.append(RemoteWorker(connection=ours, placement=placement, location=location, report=process.report))
        return workers
