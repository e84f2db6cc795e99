"""One NVIDIA card as a device."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

import torch
from core_engine.plugin import Capture, ConfigError, DeviceSpec, IdleDevice, Worker, features
from torch import Tensor

from core_engine_builtin.cuda import memory, presence
from core_engine_builtin.cuda.collectives import NcclCollectives

GRAPH_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 513, 64))


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    run: Callable[[], None]
    """Keeps the operands alive: a graph holds only their addresses."""

    def __call__(self) -> None:
        self.graph.replay()


class CudaWorker(Worker):
    def __init__(self, *, spec: DeviceSpec) -> None:
        super().__init__(spec=spec)
        index, count = spec.placement.device_index, torch.cuda.device_count()
        if index >= count:
            raise ConfigError(
                f"{index + 1} GPUs are needed, and the worker sees {count}\n"
                "  fix: lower tensor_parallel_size or data_parallel_size, or widen CUDA_VISIBLE_DEVICES"
            )
        torch.cuda.set_device(index)
        self._held_by_others = memory.held(self.device())
        self._recording_stream = torch.cuda.Stream(self.device())
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        if spec.world_size > 1:
            self._collectives = NcclCollectives(spec, self.device())

    @classmethod
    def unsupported(cls, *, spec: DeviceSpec) -> list[str]:
        if torch.version.cuda is None:
            return [f"torch {torch.__version__} is built without CUDA"]
        if not torch.cuda.is_available():
            return ["torch finds no NVIDIA card with a working driver, among those that CUDA_VISIBLE_DEVICES allows"]
        return []

    @classmethod
    def idle_device(cls) -> IdleDevice | None:
        return presence.idle_card()

    @classmethod
    def usable_dtype(cls, *, spec: DeviceSpec) -> str:
        """`torch.cuda.is_bf16_supported` counts emulation, which no attention kernel has."""
        cards = range(min(spec.world_size, torch.cuda.device_count()))
        before_ampere = any(torch.cuda.get_device_capability(card) < (8, 0) for card in cards)
        return "float16" if spec.dtype == "bfloat16" and before_ampere else spec.dtype

    def device(self) -> str:
        return f"cuda:{self.spec.placement.device_index}"

    def fingerprint(self) -> str:
        card = torch.cuda.get_device_properties(self.device())
        return f"{card.name}, {card.major}.{card.minor}, {card.multi_processor_count} processors, {torch.version.cuda}"

    def asynchronous(self) -> bool:
        return True

    def cache_budget(self, *, worst_case: Callable[[], None]) -> int:
        use = memory.measure(self.device(), worst_case, self._held_by_others)
        return use.cache_budget(self.spec.memory_utilization)

    def all_reduce(self, *, tensor: Tensor) -> None:
        self._collectives.all_reduce(tensor)

    def all_gather(self, *, tensor: Tensor) -> list[Tensor]:
        return self._collectives.all_gather(tensor)

    @classmethod
    def capture_plan(cls) -> Capture:
        return Capture(feature=features.CUDA_GRAPH, sizes=GRAPH_SIZES, decode_only=True, at_start_up=True)

    def capture(self, *, run: Callable[[], None]) -> Callable[[], None]:
        """`torch.cuda.graph` is not used: it empties torch's cache, which would hide a step's memory from `measure`."""
        # Graphs never run at once, so they share their temporaries. A pool cannot be used again after its last graph.
        sibling = next(iter(self._graphs), None)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device())
        with torch.cuda.stream(self._recording_stream):
            run()  # compiles kernels and gives cuBLAS its workspace, neither of which can be recorded
            self._recording_stream.synchronize()
            graph.capture_begin(pool=None if sibling is None else sibling.pool(), capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return _Replay(graph, run)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def close(self) -> None:
        for graph in self._graphs:  # NCCL cannot end while a graph holds one of its operations
            graph.reset()
        self._graphs.clear()
        if self.spec.world_size > 1:
            self._collectives.close()
        torch.cuda.empty_cache()
