"""A loader reads one way of storing a model: from its files to a configuration, a tokenizer and tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.options import Configurable

if TYPE_CHECKING:
    from torch import Tensor


class Files(Protocol):
    """A folder, or one commit of a hub repository. A file is downloaded when it is first asked for."""

    @property
    def source(self) -> str:
        """The folder's absolute path, or the repository's name."""

    @property
    def revision(self) -> str | None:
        """The commit. None for a folder."""

    @property
    def folder(self) -> Path:
        """Where the files lie once they are fetched."""

    def names(self, *patterns: str) -> list[str]:
        """The files that match any pattern, whose `*` stays within one folder."""

    def path(self, name: str, *, expected: bool = False) -> Path | None:
        """None if the model has no such file. One that is `expected` is asked for even if it is not listed."""

    def read(self, name: str) -> bytes | None:
        """A text file's content, less any byte order mark."""

    def json(self, name: str) -> dict[str, Any] | None:
        """The object in a JSON file."""

    def clean_copy(self, *patterns: str) -> AbstractContextManager[Path]:
        """A temporary folder with these text files, for a library that wants a folder."""


@dataclass(frozen=True, kw_only=True)
class LoaderSpec:
    files: Files
    selector: str = ""
    """SELECTOR: the file that the user named, or what follows the colon in "owner/repo:Q4_K_M"."""
    trust_remote_code: bool = False
    load_format: str = "auto"
    method: Descriptor | None = None
    """The quantization method that the checkpoint is stored in. It is known only by the time of `tensors`."""
    adapter: Files | None = None
    """A LoRA adapter that was given as the model. `files` are then its base's, and the core applies it."""

    @property
    def source(self) -> str:
        """The model's name, for messages."""
        if not self.selector:
            return self.files.source
        is_file = self.files.revision is None and (self.files.folder / self.selector).is_file()
        return str(self.files.folder / self.selector) if is_file else f"{self.files.source}:{self.selector}"


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """The sampling defaults that a model states."""

    place: str = "generation_config.json"
    """Where it states them, for messages."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """Under the names that generation_config.json has."""
    unimplemented: tuple[str, ...] = ()
    """Settings that would change the output and have no such name. They are refused where defaults are taken."""


@dataclass(frozen=True, kw_only=True)
class StoredTensors:
    readers: Mapping[str, Callable[[], Tensor]]
    """By transformers' names. Each call reads one tensor into host memory of its own."""
    nbytes: int
    """About how much they read together, for the progress bar."""
    cost: str | None = None
    """For a warning at start-up, if they take more memory than the files. It follows "the loader 'NAME'"."""


@dataclass(frozen=True, kw_only=True)
class LoaderSample:
    """A small stored model and what is in it, for the conformance kit."""

    name: str
    path: Path
    """What a user would give as the model: a file, or a folder that holds nothing else."""
    settings: Mapping[str, Any]
    """Attributes of the configuration."""
    tensors: Mapping[str, Tensor]
    """All of them. A quantized one has the dense weight's name and values."""
    token_ids: Mapping[str, Sequence[int]]
    """By text, with any special tokens that the tokenizer adds."""


class Loader(Configurable, ABC):
    """The driver and each worker build their own, so the constructor reads nothing.

    Raise ConfigError, naming the file, for anything that is missing, damaged or cannot be honoured.
    """

    def __init__(self, *, spec: LoaderSpec) -> None:
        self.spec = spec

    @abstractmethod
    def config(self) -> Any:
        """transformers' configuration. Its `quantization_config` names the method that reads packed tensors."""

    @abstractmethod
    def tokenizer(self, *, options: Mapping[str, Any]) -> Any:
        """One of transformers' tokenizers, with the chat template. `options` are keywords for its constructor."""

    @abstractmethod
    def tensors(self) -> StoredTensors:
        """Called on each worker."""

    @abstractmethod
    def file_names(self) -> Sequence[str]:
        """Those of `spec.files` that make up the model. A batch is resumed only if their contents are the same."""

    def generation_config(self) -> GenerationConfig:
        return GenerationConfig()

    def processor(self) -> Mapping[str, Any] | None:
        """For a model that takes images: what processor_config.json holds, with "image_processor" in it."""
        return None

    @classmethod
    def samples(cls, *, folder: Path) -> Iterable[LoaderSample]:
        """Write small models into an empty folder, for `core-engine check` to read back and run."""
        return ()
