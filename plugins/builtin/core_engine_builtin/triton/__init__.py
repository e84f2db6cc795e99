"""Attention and kernels written in Triton, which comes with torch's CUDA builds."""

import os

from core_engine.plugin import Descriptor, Library, features, hookimpl


def _describe(implementation: str, *supported: str) -> Descriptor:
    # Triton's interpreter runs the kernels on the host, which is of use only to test them.
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return Descriptor(
        name="triton",
        implementation=implementation,
        contract="1.0",
        priority=-1 if interpreted else 20,
        devices=("cuda", "cpu") if interpreted else ("cuda",),
        features=frozenset({features.CUDA_GRAPH, *supported}),
        note="Has not yet run on a GPU, only on a stand-in for one.",
        libraries=(Library(distribution="triton", module="triton", versions=">=3.6", programs=("cc",)),),
    )


@hookimpl
def core_engine_attention() -> list[Descriptor]:
    implementation = "core_engine_builtin.triton.attention:TritonAttention"
    return [
        _describe(implementation, features.SLIDING_WINDOW, features.SOFT_CAP, features.SINKS, features.BIDIRECTIONAL)
    ]


@hookimpl
def core_engine_kernels() -> list[Descriptor]:
    implementation = "core_engine_builtin.triton.kernels:TritonKernels"
    return [_describe(implementation, features.PACKED_WEIGHTS, *features.PACKED_FORMS)]
