"""The host's processor as a device."""

import os
from collections.abc import Callable
from functools import partial

import torch
from core_engine.plugin import Capture, DeviceSpec, Worker, machine
from torch import Tensor

from core_engine_builtin.cpu import RECORDING
from core_engine_builtin.cpu.collectives import GlooCollectives
from core_engine_builtin.cpu.isa import choose_isa
from core_engine_builtin.cpu.memory import return_free_memory
from core_engine_builtin.cpu.recording import record, submit
from core_engine_builtin.cpu.threads import default_threads

CACHE_SHARE = 0.5
"""Of the memory that is available. Unlike a GPU's, the rest has other users."""

LARGEST_RECORDING = 512
"""In tokens. Beside a larger step's arithmetic, its Python calls cost little."""


class CpuWorker(Worker):
    def __init__(self, *, spec: DeviceSpec) -> None:
        super().__init__(spec=spec)
        if spec.placement.threads is not None:
            torch.set_num_threads(spec.placement.threads)
        elif "OMP_NUM_THREADS" not in os.environ:
            workers = spec.placement.workers_on_host
            torch.set_num_threads(machine.within_cpu_quota(default_threads(torch.get_num_threads()), workers=workers))
        if spec.world_size > 1:
            self._collectives = GlooCollectives(spec)

    @classmethod
    def activation_dtype(cls, *, dtype: str) -> str:
        return "float32"

    def device(self) -> str:
        return "cpu"

    def fingerprint(self) -> str:
        return f"{choose_isa().name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"

    def cache_budget(self, *, worst_case: Callable[[], None]) -> int:
        return_free_memory()
        share = CACHE_SHARE * self.spec.memory_utilization / self.spec.placement.workers_on_host
        return int(machine.available_memory() * share)

    def all_reduce(self, *, tensor: Tensor) -> None:
        submit(partial(self._collectives.all_reduce, tensor))

    def all_gather(self, *, tensor: Tensor) -> list[Tensor]:
        return self._collectives.all_gather(tensor)

    @classmethod
    def capture_plan(cls) -> Capture:
        return Capture(
            feature=RECORDING, sizes=tuple(range(1, LARGEST_RECORDING + 1)), decode_only=False, at_start_up=False
        )

    def capture(self, *, run: Callable[[], None]) -> Callable[[], None]:
        return record(run)

    def release_memory(self) -> None:
        return_free_memory()

    def close(self) -> None:
        if self.spec.world_size > 1:
            self._collectives.close()
