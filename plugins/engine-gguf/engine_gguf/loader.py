"""The loader: a GGUF model as a configuration, a tokenizer and tensors under transformers' names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from core_engine.plugin import ConfigError, GenerationConfig, Loader, LoaderSample, StoredTensors

from engine_gguf import files, generation
from engine_gguf.families import translate
from engine_gguf.translation import Translation
from engine_gguf.views import stored_tensors


class GgufLoader(Loader):
    @cached_property
    def _contents(self) -> files.Contents:
        return files.read_contents(self.spec)

    @cached_property
    def _translation(self) -> Translation:
        return translate(self._contents)

    def file_names(self) -> list[str]:
        return files.file_names(self.spec)

    def config(self) -> Any:
        from transformers import CONFIG_MAPPING, __version__

        settings, keys = dict(self._translation.settings), self._contents.metadata.under("tokenizer.ggml.")
        if (model_type := settings.pop("model_type")) not in CONFIG_MAPPING:
            raise ConfigError(
                f"'{self.spec.source}' is a {model_type}, which transformers {__version__} does not know, "
                "though a newer one may"
            )
        tokens = list(keys.strings("tokens", ()))
        settings |= {
            "dtype": self._dtype(settings.get("dtype", "float16")),
            "bos_token_id": generation.token_id(keys, "bos", len(tokens)),
            "eos_token_id": generation.end_ids(keys, tokens) or None,
            "pad_token_id": None,
            "quantization_config": {"quant_method": "gguf"},
            "name_or_path": self.spec.source,
        }
        try:
            return CONFIG_MAPPING[model_type](**settings)
        except Exception as error:  # each configuration class validates in its own way
            cause = " ".join(str(error).split())
            raise ConfigError(f"the settings of '{self.spec.source}' do not fit together: {cause}") from error

    def _dtype(self, for_blocks: str) -> str:
        """That of most of the file's bytes."""
        sizes: Counter[str] = Counter()
        for info in self._contents.tensors.values():
            sizes[{"F32": "float32", "F16": "float16", "BF16": "bfloat16"}.get(info.kind.name, "")] += info.nbytes
        return for_blocks if sizes[""] else sizes.most_common(1)[0][0]

    def generation_config(self) -> GenerationConfig:
        return generation.generation_config(self._contents.metadata)

    def tokenizer(self, *, options: Mapping[str, Any]) -> Any:
        from engine_gguf.tokenizer import read_tokenizer  # workers need none of its imports

        return read_tokenizer(self._contents.metadata, options)

    def tensors(self) -> StoredTensors:
        return stored_tensors(self._translation.views, self._translation.computed)

    @classmethod
    def samples(cls, *, folder: Path) -> Iterator[LoaderSample]:
        from engine_gguf.samples import write_samples

        return write_samples(folder)
