"""Where a worker reads its weights from, each time it builds the model: the checkpoint, and what has replaced it."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import IO, NamedTuple

import torch
from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import Loader, StoredTensors
from core_engine.contracts.model.tensors import HEAD
from core_engine.loaders.files import stamp
from core_engine.loaders.weight_files import COMPILED
from core_engine.model.weights import DENSE_TYPES

_HEAD_WEIGHT = f"{HEAD}.weight"


class _Extent(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class _Spill:
    """Tensors in a temporary file that has no name, so that it goes with the process."""

    def __init__(self) -> None:
        self._free: dict[int, list[int]] = defaultdict(list)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write(self, tensor: Tensor) -> _Extent:
        try:
            free = self._free[tensor.nbytes]
            offset = self._file.seek(free.pop()) if free else self._file.seek(0, os.SEEK_END)
            self._file.write(_bytes(tensor.contiguous()))
            self._file.flush()
        except OSError as error:
            raise ConfigError(
                f"cannot keep the weights in {tempfile.gettempdir()}: {error}\n  fix: set TMPDIR to a disk with room"
            ) from error
        return _Extent(offset, tensor.shape, tensor.dtype)

    def read(self, extent: _Extent) -> Tensor:
        tensor = torch.empty(extent.shape, dtype=extent.dtype)
        self._file.seek(extent.offset)
        self._file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
        return tensor

    def free(self, extent: _Extent | None) -> None:
        if extent:
            self._free[extent.nbytes].append(extent.offset)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _how_to_name(unknown: str) -> str:
    if unknown.startswith("base_model.model.") or ".base_layer." in unknown or ".lora_" in unknown:
        return "that is a PEFT model's name, so save the adapter and give it as lora_request, or merge it first"
    if unknown.startswith("module."):
        return "that is a wrapper's name, so give the tensors of its .module"
    return (
        "give tensors as it names and splits them, which transformers' revert_weight_conversion does for a model's own"
    )


class WeightStore:
    """New tensors are staged one by one and then committed together, so an update that is refused changes nothing."""

    def __init__(self, loader: Loader, *, keeps_all: bool, is_tied: bool) -> None:
        self._loader, self._keeps_all, self._is_tied = loader, keeps_all, is_tied
        self._spill = _Spill()
        self._kept: dict[str, _Extent] = {}
        self._staged: dict[str, _Extent] = {}
        self._shapes: dict[str, torch.Size] = {}
        """Of the tensors that the model has read."""
        self._dense: set[str] = set()
        """Those of them that are not codes or indices."""
        self._listed: StoredTensors | None = None
        """Its readers are dropped, since they hold the files open."""
        self.versions: list[object] = []

    def tensors(self) -> StoredTensors:
        if self._listed is None:
            stored = self._loader.tensors()
            self.versions = self._file_versions()
            self._listed = replace(stored, readers=dict.fromkeys(stored.readers, Tensor))
            files: Callable[[], StoredTensors] = lambda: stored  # noqa: E731
        else:
            files = cache(self._unchanged_files)
        return replace(self._listed, readers={name: partial(self._read, name, files) for name in self._listed.readers})

    def stage(self, name: str, tensor: Tensor) -> None:
        assert self._listed is not None
        name = name.replace(COMPILED, "")
        if name not in self._listed.readers and not (name.endswith(_HEAD_WEIGHT) and self._is_tied):
            raise ConfigError(f"the checkpoint has no tensor {name}; {_how_to_name(name)}")
        if (shape := self._shapes.get(name, tensor.shape)) != tensor.shape:
            raise ConfigError(f"{name} has the shape {list(tensor.shape)}, and the model needs {list(shape)}")
        if name in self._dense and tensor.dtype not in DENSE_TYPES:
            raise ConfigError(f"{name} has the type {tensor.dtype}; give it in bfloat16, float16 or float32")
        self._spill.free(self._staged.pop(name, None))
        self._staged[name] = self._spill.write(tensor)

    def check_staged(self) -> None:
        """Raise unless the model can be built with them."""
        self._drop_the_tied_head()
        self._stage_the_tied_twin()
        if self._shapes.keys() - self._kept.keys() - self._staged.keys():
            self._check_files()

    def settle(self, *, commit: bool) -> None:
        for name, extent in self._staged.items():
            self._spill.free(self._kept.get(name) if commit else extent)
        self._kept |= self._staged if commit else {}
        self._staged = {}

    def _read(self, name: str, files: Callable[[], StoredTensors] | None) -> Tensor:
        if name in self._kept:
            tensor = self._spill.read(self._kept[name])
        else:
            tensor = (files or self._unchanged_files)().readers[name]()
            if self._keeps_all:
                self._kept[name] = self._spill.write(tensor)
        self._shapes[name] = tensor.shape
        if tensor.dtype in DENSE_TYPES:
            self._dense.add(name)
        return tensor

    def _unchanged_files(self) -> StoredTensors:
        self._check_files()
        return self._loader.tensors()

    def _check_files(self) -> None:
        if self._file_versions() != self.versions:
            raise ConfigError(
                f"the files of '{self._loader.spec.source}' have changed since they were loaded\n"
                "  fix: give load_weights every tensor, or start the engine with enable_sleep_mode, which keeps a copy"
            )

    def _file_versions(self) -> list[object]:
        try:
            return [stamp(self._loader.spec.files.folder / name) for name in self._loader.file_names()]
        except ConfigError:
            return []

    def _drop_the_tied_head(self) -> None:
        """Most checkpoints store a tied embedding once, and a trainer may list it twice."""
        assert self._listed is not None
        for head in self._staged.keys() - self._listed.readers.keys():
            given = self._spill.read(self._staged[head])
            self._spill.free(self._staged.pop(head))
            alike = (self._newest(name) for name, shape in self._shapes.items() if shape == given.shape)
            if not any(tensor.to(given.dtype).equal(given) for tensor in alike):
                raise ConfigError(f"{head} is tied to the embedding, and differs from it; give both the same tensor")

    def _newest(self, name: str) -> Tensor:
        return self._spill.read(self._staged[name]) if name in self._staged else self._read(name, None)

    def _stage_the_tied_twin(self) -> None:
        """Some checkpoints store a tied embedding twice, and a trainer lists it once."""
        head = next((name for name in self._shapes if name.endswith(_HEAD_WEIGHT)), None)
        if head is None or head in self._staged or not self._is_tied:
            return
        for name, extent in list(self._staged.items()):
            if extent.shape == self._shapes[head] and self._read(name, None).equal(self._read(head, None)):
                self.stage(head, self._spill.read(extent))
