"""The loader of transformers' folders and repositories. vLLM calls this format `hf`."""

from core_engine.plugin import Descriptor, hookimpl


@hookimpl
def core_engine_loader() -> list[Descriptor]:
    return [
        Descriptor(
            name="hf",
            implementation=f"{__name__}.hf:Transformers",
            contract="1.1",
            priority=10,
            weight_files=("*.safetensors", "*model*.bin", "*.index.json"),
        )
    ]
