"""Reads a model in transformers' layout. A loader of other weight files in such a folder overrides `tensors`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import Files, GenerationConfig, Loader, LoaderSample, StoredTensors
from core_engine.loaders import peft
from core_engine.loaders.files import saved_inside
from core_engine.loaders.rope import with_settled_rope
from core_engine.loaders.tokenizer import read_tokenizer

_MODEL_FILES = (
    *("*.safetensors", "*model*.bin", "*.index.json", "*config*.json", "*token*.json", "tekken.json", "vocab.*"),
    *("merges.txt", "*.model", "*.tiktoken", "chat_template.*", "*/*.jinja"),
)
"""Result files store a digest of these, so the list may never change."""


class FolderLoader(Loader):
    def config(self) -> Any:
        return _read_config(self.spec.files, trust_remote_code=self.spec.trust_remote_code)

    def generation_config(self) -> GenerationConfig:
        files = self.spec.files
        if (stored := files.json("generation_config.json")) is not None:
            return GenerationConfig(values=stored)
        # Older checkpoints keep them there, and transformers looks.
        return GenerationConfig(place="config.json", values=files.json("config.json") or {})

    def processor(self) -> Mapping[str, Any] | None:
        settings = self.spec.files.json("processor_config.json") or {}
        images = settings.get("image_processor") or self.spec.files.json("preprocessor_config.json")
        return settings | {"image_processor": images} if images else None

    def tokenizer(self, *, options: Mapping[str, Any]) -> Any:
        return read_tokenizer(self.spec.files, trust_remote_code=self.spec.trust_remote_code, **options)

    def tensors(self) -> StoredTensors:
        from core_engine.loaders.weight_files import WeightFiles  # it imports torch

        return WeightFiles(self.spec).tensors()

    def file_names(self) -> Sequence[str]:
        return self.spec.files.names(*_MODEL_FILES, *["*.py"] * self.spec.trust_remote_code)

    @classmethod
    def sample_without_weights(cls, *, folder: Path) -> LoaderSample:
        """For `samples`: a tiny Llama's configuration and tokenizer in a new folder. Store its `tensors` there."""
        from core_engine.loaders.sample import write_sample  # it imports transformers' modules

        return write_sample(folder)


def _read_config(files: Files, *, trust_remote_code: bool) -> Any:
    """config.json as transformers understands it."""
    from transformers import CONFIG_MAPPING, AutoConfig, __version__

    stored = files.json("config.json")
    if stored is None:
        remedy = saved_inside(files, "config.json", peft.CONFIG) or "give a model in transformers' format"
        raise ConfigError(f"'{files.source}' has no config.json; {remedy}")
    model_type = str(stored.get("model_type"))
    if model_type not in CONFIG_MAPPING and "auto_map" not in stored:
        raise ConfigError(
            f"'{files.source}' has the unknown architecture '{model_type}' (model_type in config.json): "
            f"transformers {__version__} does not know it, though a newer one may"
        )
    if model_type not in CONFIG_MAPPING and not trust_remote_code:
        raise ConfigError(
            f"the architecture '{model_type}' of '{files.source}' is defined by Python code that comes with it; "
            "pass trust_remote_code=True (--trust-remote-code) if you trust that code"
        )
    with files.clean_copy(*(["*.py"] if trust_remote_code else [])) as folder:
        try:
            (folder / "config.json").write_text(json.dumps(with_settled_rope(stored)))
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # each configuration class validates in its own way
            cause = " ".join(str(error).split())
            raise ConfigError(f"cannot use config.json of '{files.source}': {cause}") from error
    config.name_or_path = files.source
    return config
