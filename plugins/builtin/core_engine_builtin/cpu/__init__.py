"""The CPU worker and the native kernels of csrc/."""

from core_engine.plugin import Descriptor, features, hookimpl

RECORDING = "cpu_tape"
"""The feature of backends whose every operation is a native call that `CpuWorker` can record."""


@hookimpl
def core_engine_attention() -> list[Descriptor]:
    return [
        Descriptor(
            name="cpu",
            implementation="core_engine_builtin.cpu.attention:CpuAttention",
            contract="1.0",
            priority=10,
            devices=("cpu",),
            features=frozenset(
                {
                    features.SLIDING_WINDOW,
                    features.SOFT_CAP,
                    features.SINKS,
                    features.BIDIRECTIONAL,
                    features.INT8_CACHE,
                    features.FP8_CACHE,
                    features.SAME_BITS,
                    RECORDING,
                }
            ),
        )
    ]


@hookimpl
def core_engine_kernels() -> list[Descriptor]:
    return [
        Descriptor(
            name="cpu",
            implementation="core_engine_builtin.cpu.kernels:CpuKernels",
            contract="1.0",
            priority=10,
            devices=("cpu",),
            features=frozenset(
                {features.PACKED_WEIGHTS, *features.PACKED_FORMS, features.HOST_SAMPLING, features.SAME_BITS, RECORDING}
            ),
        )
    ]


@hookimpl
def core_engine_worker() -> list[Descriptor]:
    return [
        Descriptor(
            name="cpu",
            implementation="core_engine_builtin.cpu.worker:CpuWorker",
            contract="1.0",
            devices=("cpu",),
            features=frozenset({features.TENSOR_PARALLEL}),
        )
    ]
