"""A tensor as transformers has it, in terms of what the file stores. Rows move as bytes, so blocks stay packed."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from core_engine.plugin import ConfigError, StoredTensors
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from engine_gguf.blocks import UNPACK
from engine_gguf.header import TensorInfo
from engine_gguf.method import COLUMNS
from engine_gguf.threads import by_rows

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_EXPANDED_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class View:
    info: TensorInfo
    expert: int | None = None
    rows: Tensor | None = None
    """Along the first dimension, after any of experts."""
    columns: Tensor | None = None
    change: Callable[[Tensor], Tensor] | None = None
    """Of the values in float32, so the tensor is dense."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Before any change."""
        first, *rest = self.info.shape[self.expert is not None :]
        return first if self.rows is None else len(self.rows), *rest

    @property
    def is_packed(self) -> bool:
        return self.info.kind.name in UNPACK and len(self.shape) == 2 and self.change is None

    def select(self, rows: Tensor, source: str) -> "View":
        if not len(rows) or int(rows.max()) >= self.shape[0]:
            raise misshapen(source, self.info)
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def stored(self) -> Tensor:
        """uint8 [rows, bytes]. It is read and not mapped, as mapped pages would stay resident."""
        info, count = self.info, self.info.shape[self.expert is not None]
        size = info.nbytes // math.prod(info.shape[: 1 + (self.expert is not None)])
        first, stop = (0, count) if self.rows is None else (int(self.rows.min()), int(self.rows.max()) + 1)
        data = np.empty((stop - first, size), np.uint8)  # NumPy asks for huge pages

        def read(start: int, end: int) -> None:
            with info.path.open("rb") as file:
                file.seek(info.start + ((self.expert or 0) * count + first + start) * size)
                if file.readinto(data[start:end].data) != (end - start) * size:
                    raise OSError("it is cut off")

        try:
            by_rows(read, len(data), data.nbytes)
        except OSError as error:
            raise ConfigError(f"cannot read the tensor {info.name} of {info.path}: {error}") from error
        # No model has a norm of zeros, and every layer has norms, so this finds the holes of an unfinished download.
        if info.name.endswith("norm.weight") and not data.any():
            raise ConfigError(
                f"the tensor {info.name} of {info.path} is all zeros\n  fix: finish or repeat the download"
            )
        return torch.from_numpy(data if self.rows is None else data[self.rows.numpy() - first])

    def dense(self) -> Tensor:
        data, kind = self.stored(), self.info.kind
        values = (data.view(_FLOATS[kind.name]) if kind.name in _FLOATS else _expanded(data, kind)).view(self.shape)
        values = values if self.columns is None else values[:, self.columns]
        return values if self.change is None else self.change(values.float())


def _expanded(data: Tensor, kind: GGMLQuantizationType) -> Tensor:
    return torch.cat([torch.from_numpy(dequantize(rows.numpy(), kind)) for rows in data.split(_EXPANDED_AT_ONCE)])


def misshapen(source: str, info: TensorInfo) -> ConfigError:
    return ConfigError(
        f"the tensor {info.name} of '{source}' has shape {list(info.shape)}, which does not fit the file's settings\n"
        "  fix: download or convert the model again"
    )


def check_type(source: str, info: TensorInfo) -> None:
    if info.kind.name in _FLOATS or (info.kind.name in UNPACK and len(info.shape) > 1):
        return
    try:
        dequantize(np.zeros(info.nbytes // math.prod(info.shape[:-1]), np.uint8), info.kind)
    except NotImplementedError:
        raise ConfigError(
            f"the tensor {info.name} of '{source}' has the type {info.kind.name}, which the `gguf` package cannot "
            "expand\n  fix: use a file of another type, such as Q4_K_M"
        ) from None
    if len(info.shape) == 1:
        raise misshapen(source, info)


def stored_tensors(views: Mapping[str, View], computed: Mapping[str, Callable[[], Tensor]]) -> StoredTensors:
    readers = dict(computed)
    for name, view in views.items():
        if not view.is_packed:
            readers[name] = view.dense
            continue
        module = name.removesuffix(".weight")
        readers[f"{module}.{view.info.kind.name}"] = view.stored
        if view.columns is not None:
            readers[f"{module}.{COLUMNS}"] = partial(view.columns.to, torch.int32)
    infos = {view.info for view in views.values()}
    return StoredTensors(readers=readers, nbytes=sum(info.nbytes for info in infos), cost=_cost(infos))


def _cost(infos: set[TensorInfo]) -> str | None:
    rare = [info for info in infos if info.kind.name not in _FLOATS and info.kind.name not in UNPACK]
    if not rare:
        return None
    kinds = ", ".join(f"{count} of {kind}" for kind, count in sorted(Counter(one.kind.name for one in rare).items()))
    stored, weights = sum(info.nbytes for info in rare), sum(math.prod(info.shape) for info in rare)
    return (
        f"expands the tensors that no kernel reads ({kinds}): their {stored / 1e6:,.1f} MB take "
        f"{2 * weights / 1e6:,.1f} MB at 16 bits, and decoding reads as many more"
    )
