"""Finds the safetensors or pickles of a model in transformers' layout, and reads their tensors one at a time."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.errors import MERGE_THE_ADAPTER, ConfigError, is_out_of_memory
from core_engine.contracts.loader import Files, LoaderSpec, StoredTensors
from core_engine.loaders.files import first_line

_MOST_MAPPED_BYTES = 256 << 20
USUAL_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
COMPILED = "_orig_mod."
"""What torch.compile puts in the names of the modules that it wraps."""
_LORA = re.compile(r"\.lora_(embedding_)?[AB]\b")


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = safe_open(path, framework="pt", backend="pread")  # mapped pages would stay resident
        self.names: list[str] = self._file.keys()

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(name)
        return tensor

    def release(self) -> None:
        """Nothing is held between reads."""


class _PickleFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._mappable = zipfile.is_zipfile(path)
        self._tensors: dict[str, Tensor] = {}
        self._touched = 0
        self.names = [name for name, value in self._load().items() if isinstance(value, Tensor)]

    def _load(self) -> dict[str, Tensor]:
        return dict(torch.load(self.path, map_location="cpu", weights_only=True, mmap=self._mappable))

    def read(self, name: str) -> Tensor:
        self._tensors = self._tensors or self._load()
        tensor = self._tensors[name].detach().clone()
        self._touched += tensor.nbytes
        if self._mappable and self._touched > _MOST_MAPPED_BYTES:
            self.release()
        return tensor

    def release(self) -> None:
        self._tensors, self._touched = {}, 0


class WeightFiles:
    def __init__(self, spec: LoaderSpec) -> None:
        self._paths, index = _weight_files(spec.files, spec.load_format, spec.method)
        self._homes: dict[str, tuple[_SafetensorsFile | _PickleFile, str]] = {}
        for path in self._paths:
            with _reading(path):
                file = _SafetensorsFile(path) if path.suffix == ".safetensors" else _PickleFile(path)
            names = {stored.replace(COMPILED, ""): stored for stored in file.names}
            if len(names) < len(file.names):
                raise ConfigError(f"{path} holds a tensor both with and without '{COMPILED}'; save it with only one")
            self._homes |= {name: (file, stored) for name, stored in names.items() if index.get(name, path) == path}
            self._latest = file
        if lora := next(filter(_LORA.search, sorted(self._homes)), None):
            raise ConfigError(
                f"'{spec.source}' holds an adapter's tensors, such as {lora}, among its own\n  fix: {MERGE_THE_ADAPTER}"
            )

    def tensors(self) -> StoredTensors:
        readers = {name: partial(self._read, *home) for name, home in self._homes.items()}
        return StoredTensors(readers=readers, nbytes=sum(path.stat().st_size for path in self._paths))

    def stored_in(self) -> dict[str, Path]:
        """Each tensor's file, under the name that it has there."""
        return {stored: file.path for file, stored in self._homes.values()}

    def _read(self, file: _SafetensorsFile | _PickleFile, stored_name: str) -> Tensor:
        if file is not self._latest:
            self._latest.release()
            self._latest = file
        with _reading(file.path):
            return file.read(stored_name)


def read_all(path: Path) -> dict[str, Tensor]:
    """For a small file."""
    with _reading(path):
        file = _SafetensorsFile(path) if path.suffix == ".safetensors" else _PickleFile(path)
        return {name.replace(COMPILED, ""): file.read(name) for name in file.names}


def read_module(files: Files, folder: str) -> dict[str, Tensor]:
    """The few tensors that sentence-transformers keeps in a folder beside the model's."""
    path = next(filter(None, (files.path(f"{folder}/{name}") for name in USUAL_FILES.values())), None)
    if path is None:
        raise ConfigError(f"found no weights in {folder} of '{files.source}'; copy or download the model again")
    return read_all(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise nearly anything
        if is_out_of_memory(error):
            raise
        if _is_lfs_pointer(path):
            raise ConfigError(f"{path} is a Git LFS pointer and not the weights; run `git lfs pull`") from error
        if "weights_only" in str(error):
            raise ConfigError(f"{path} is damaged or holds more than tensors, and is not safe to load") from error
        raise ConfigError(
            f"cannot read {path}, which may be cut off or damaged; copy or download it again ({first_line(error)})"
        ) from error


def _is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")
    return False


def _weight_files(files: Files, load_format: str, method: Descriptor | None) -> tuple[list[Path], dict[str, Path]]:
    """The files to read and, where there is an index, the file of each tensor."""
    usual = [name for kind, name in USUAL_FILES.items() if load_format == kind or load_format not in USUAL_FILES]
    suffixes = [Path(name).suffix for name in usual]
    side_files, pickles = (method.side_files, method.weight_files) if method else ((), ())
    # A quantizer may name its file after its settings, and a dense model's files or index may lie beside it.
    stems = [(files.json(name) or {}).get("model_file_base_name") for name in side_files]
    stated = [Path(stem).name + suffix for stem in stems if isinstance(stem, str) for suffix in suffixes]
    if isinstance(chosen := (files.json("config.json") or {}).get("transformers_weights"), str):
        stated.append(Path(chosen).name.removesuffix(".index.json"))
        _listed(files, Path(chosen).name)
    for name in stated + usual:
        if path := files.path(name):
            return [path], {}
        if index := files.json(f"{name}.index.json"):
            homes = index.get("weight_map")
            if not homes or not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
                raise ConfigError(f"{name}.index.json of '{files.source}' has no weight_map from tensors to files")
            shards = {shard: _listed(files, shard) for shard in sorted(set(homes.values()))}
            return list(shards.values()), {t.replace(COMPILED, ""): shards[shard] for t, shard in homes.items()}
    for suffix in suffixes:  # a .bin of any other name is more likely a trainer's state than weights
        others = files.names(*(pickles if suffix == ".bin" else [f"*{suffix}"]))
        if len(others) == 1:
            return [_listed(files, others[0])], {}
        if others:
            raise ConfigError(
                f"'{files.source}' has several weight files and no index: {', '.join(others)}; "
                "keep only one in a folder, or restore the index if they are shards"
            )
    raise ConfigError(f"found no weights in '{files.source}': it needs {' or '.join(usual)}, or shards with an index")


def _listed(files: Files, name: str) -> Path:
    path = files.path(name, expected=True)
    if path is None:
        raise ConfigError(f"the weight file {name} is missing from '{files.source}'; copy or download it again")
    return path
