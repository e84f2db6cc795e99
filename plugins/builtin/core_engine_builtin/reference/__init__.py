"""Plain PyTorch on any device: the oracle for every other backend."""

from core_engine.plugin import Descriptor, features, hookimpl


@hookimpl
def core_engine_attention() -> list[Descriptor]:
    return [
        Descriptor(
            name="reference",
            implementation="core_engine_builtin.reference.attention:ReferenceAttention",
            contract="1.1",
            slow_on=("cuda",),
            features=frozenset(
                {
                    features.SLIDING_WINDOW,
                    features.SOFT_CAP,
                    features.SINKS,
                    features.BIDIRECTIONAL,
                    features.INT8_CACHE,
                    features.FP8_CACHE,
                }
            ),
        )
    ]


@hookimpl
def core_engine_kernels() -> list[Descriptor]:
    return [
        Descriptor(
            name="reference",
            implementation="core_engine_builtin.reference.kernels:ReferenceKernels",
            contract="1.1",
            slow_on=("cuda",),
            features=frozenset({features.PACKED_WEIGHTS, *features.PACKED_FORMS}),
        )
    ]
