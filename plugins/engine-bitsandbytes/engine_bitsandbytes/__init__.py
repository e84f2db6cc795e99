"""bitsandbytes checkpoints. Reading and quantizing on load need no library; writing drives bitsandbytes."""

from core_engine.plugin import Descriptor, Library, features, hookimpl


@hookimpl
def core_engine_quantization() -> list[Descriptor]:
    writing = features.WRITE_CHECKPOINTS
    return [
        Descriptor(
            name="bitsandbytes",
            implementation="engine_bitsandbytes.method:BitsAndBytes",
            contract="1.1",
            settings_keys=("load_in_4bit", "load_in_8bit"),  # they are older than quant_method
            features=frozenset({features.QUANTIZE_ON_LOAD, writing}),
            libraries=(
                Library(distribution="bitsandbytes", module="bitsandbytes", versions=">=0.49", capability=writing),
            ),
        )
    ]
