"""For a trainer that torchrun or accelerate starts once for each device."""

import os
from collections.abc import Callable
from dataclasses import replace

from core_engine.plugin import LocalExecutor, Runner, WorkerSpec


class ExternalLauncherExecutor(LocalExecutor):
    """One worker, in the caller's process, on the device that the launcher gave that process."""

    def start(self, *, worker: WorkerSpec, build: Callable[[WorkerSpec], Runner]) -> None:
        placement = replace(
            worker.device.placement,
            device_index=int(os.environ.get("LOCAL_RANK", 0)),
            workers_on_host=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )
        super().start(worker=replace(worker, device=replace(worker.device, placement=placement)), build=build)
