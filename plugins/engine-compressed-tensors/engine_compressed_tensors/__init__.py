"""compressed-tensors checkpoints, as llm-compressor writes them. Reading needs no library."""

from core_engine.plugin import Descriptor, hookimpl


@hookimpl
def core_engine_quantization() -> list[Descriptor]:
    return [
        Descriptor(
            name="compressed-tensors",
            implementation="engine_compressed_tensors.method:CompressedTensors",
            contract="1.1",
            aliases=("compressed_tensors",),
        )
    ]
