"""The CPU worker and the native kernels of csrc/."""

from core_engine.plugin import Descriptor, hookimpl


@hookimpl
def core_engine_worker() -> list[Descriptor]:
    return [
        Descriptor(
            name="cpu", implementation="core_engine_builtin.cpu.worker:CpuWorker", contract="1.0", devices=("cpu",)
        )
    ]
