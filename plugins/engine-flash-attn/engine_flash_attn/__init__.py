"""FlashAttention 2 as an attention backend."""

from core_engine.plugin import Descriptor, Library, features, hookimpl


@hookimpl
def core_engine_attention() -> list[Descriptor]:
    return [
        Descriptor(
            name="flash_attn",
            implementation="engine_flash_attn.attention:FlashAttention",
            contract="1.1",
            priority=10,
            devices=("cuda",),
            features=frozenset({features.SLIDING_WINDOW, features.SOFT_CAP, features.SINKS, features.CUDA_GRAPH}),
            note="Has not yet run on a GPU.",
            libraries=(
                Library(
                    distribution="flash-attn",
                    module="flash_attn",
                    versions=">=2.6.3,<3",
                    pip_options="--no-build-isolation",
                    builds_beside=("torch<2.14",),  # it compiles as C++17, which later headers refuse
                ),
            ),
        )
    ]
