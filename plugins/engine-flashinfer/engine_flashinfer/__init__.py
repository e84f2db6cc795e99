"""FlashInfer as an attention backend."""

from core_engine.plugin import Descriptor, Library, features, hookimpl


@hookimpl
def core_engine_attention() -> list[Descriptor]:
    return [
        Descriptor(
            name="flashinfer",
            implementation="engine_flashinfer.attention:FlashInferAttention",
            contract="1.1",
            priority=30,
            devices=("cuda",),
            features=frozenset({features.SLIDING_WINDOW, features.SOFT_CAP, features.SINKS, features.CUDA_GRAPH}),
            note="Has not yet run on a GPU.",
            libraries=(
                Library(
                    distribution="flashinfer-python",
                    module="flashinfer",
                    versions=">=0.5",
                    former_names=("flashinfer",),
                    programs=("nvcc", "ninja"),
                    program_folders=("$CUDA_HOME/bin", "$CUDA_PATH/bin", "/usr/local/cuda/bin"),
                ),
            ),
        )
    ]
