"""llama.cpp's GGUF files: a loader for the container, and a quantization method for the blocks in it."""

from core_engine.plugin import Descriptor, Library, features, hookimpl

GGUF = Library(distribution="gguf", module="gguf", versions=">=0.19")


@hookimpl
def core_engine_loader() -> list[Descriptor]:
    return [
        Descriptor(
            name="gguf",
            implementation="engine_gguf.loader:GgufLoader",
            contract="1.1",
            weight_files=("*.gguf", "*/*.gguf"),
            features=frozenset({features.SELECTOR}),
            libraries=(GGUF,),
        )
    ]


@hookimpl
def core_engine_quantization() -> list[Descriptor]:
    return [Descriptor(name="gguf", implementation="engine_gguf.method:Gguf", contract="1.1", libraries=(GGUF,))]
