"""The host's processor as a device."""

from collections.abc import Callable

import psutil
from core_engine.plugin import Worker


class CpuWorker(Worker):
    @classmethod
    def activation_dtype(cls, *, dtype: str) -> str:
        return "float32"

    def device(self) -> str:
        return "cpu"

    def cache_budget(self, *, worst_case: Callable[[], None]) -> int:
        return int(psutil.virtual_memory().available * self.spec.memory_utilization / 2)
