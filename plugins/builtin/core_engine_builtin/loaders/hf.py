"""config.json, the tokenizer's files, and safetensors or pickles."""

from collections.abc import Iterator
from pathlib import Path

from core_engine.plugin import FolderLoader, LoaderSample


class Transformers(FolderLoader):
    @classmethod
    def samples(cls, *, folder: Path) -> Iterator[LoaderSample]:
        import torch
        from safetensors.torch import save_file

        whole, pickled = (cls.sample_without_weights(folder=folder / name) for name in ("safetensors", "pickle"))
        save_file(dict(whole.tensors), whole.path / "model.safetensors")
        torch.save(pickled.tensors, pickled.path / "pytorch_model.bin")
        return iter([whole, pickled])
