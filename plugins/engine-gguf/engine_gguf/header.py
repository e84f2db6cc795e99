"""One file's metadata and table of tensors, through the `gguf` package's reader, with every size checked."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from core_engine.plugin import ConfigError, LibraryCall
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

# The reader's own steps, which the subclass below stands in front of.
_get = LibraryCall("gguf:GGUFReader._get", positional=5)
_get_field_parts = LibraryCall("gguf:GGUFReader._get_field_parts", positional=3)
_build_fields = LibraryCall("gguf:GGUFReader._build_fields", positional=3)
_build_tensors = LibraryCall("gguf:GGUFReader._build_tensors", positional=3)

# Each is several times what the largest models have.
_MOST_HEADER_BYTES = 128 << 20
_MOST_KEYS = 4096
_MOST_TENSORS = 16384
_MOST_ELEMENTS = 1 << 21

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order."""
    path: Path
    start: int
    nbytes: int


@dataclass(frozen=True)
class Strings:
    """An array of strings, which is decoded only for the tokenizer."""

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        data, stop = self.data, 0
        for _ in range(self.count):
            start = stop + _LENGTH.size
            stop = start + _LENGTH.unpack_from(data, stop)[0]
            yield data[start:stop].decode(errors="backslashreplace")


def _remedy_for(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    if start.lstrip().startswith(b"<"):
        return "it is a web page, so download the file that the page links to, or name it as owner/repo:file.gguf"
    return "copy or download it again" if start else "it is empty, so copy or download it again"


def read_header(path: Path) -> tuple[dict[str, Any], list[TensorInfo]]:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if not start.startswith(b"GGUF"):
            raise ConfigError(
                f"{path} is no GGUF file: it begins with {start[:4]!r}, not with the magic number b'GGUF'\n"
                f"  fix: {_remedy_for(start)}"
            )
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, IndexError) as error:
        raise ConfigError(
            f"cannot read {path}: {error!s:.300}\n  fix: if it is damaged, copy or download it again"
        ) from None
    return metadata, [
        TensorInfo(one.name, one.tensor_type, tuple(one.shape.tolist()[::-1]), path, one.data_offset, one.n_bytes)
        for one in reader.tensors
    ]


def _value(field: ReaderField) -> Any:
    last = field.parts[-1]
    if field.types[0] == GGUFValueType.ARRAY:
        is_text = field.types[1] == GGUFValueType.STRING
        return Strings(last.tobytes(), int(field.parts[-2][0])) if is_text else last.tolist()
    if field.types[0] == GGUFValueType.STRING:
        return last.tobytes().decode(errors="replace")
    return float(str(last[0])) if last.dtype == np.float32 else last.item()  # 0.7 as it was typed, not 0.699999988


class _Reader(GGUFReader):
    """The package trusts every count, and makes two arrays for each word of a vocabulary, which takes many seconds."""

    _in_header = True

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return _get(self, offset, dtype, count, override_order)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(
                f"it is cut off, or a size in it is wrong: it needs {end:,} bytes and has {len(self.data):,}"
            )
        if self._in_header and end > _MOST_HEADER_BYTES:
            raise ValueError(f"a size in it is wrong: its header would take {end:,} bytes")

    def _build_fields(self, offs: int, count: int) -> Any:
        if self.byte_order == "S":
            raise ValueError("it is big-endian, and only little-endian files are read")
        _check_count(count, _MOST_KEYS, "keys")
        _check_count(self.fields["GGUF.tensor_count"].contents(), _MOST_TENSORS, "tensors")
        return _build_fields(self, offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return _get_field_parts(self, orig_offs, raw_type)
        kind, count = self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)
        element, start = GGUFValueType(kind[0]), orig_offs + 12
        _check_count(count[0], _MOST_ELEMENTS, "elements in one array")
        if element == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp does not read either")
        if element == GGUFValueType.STRING:
            values = self._get(start, np.uint8, self._end_of_strings(start, int(count[0])) - start)
        else:
            values = self._get(start, self.gguf_scalar_to_np[element], count[0])
        return 12 + values.nbytes, [kind, count, values], [2], [GGUFValueType.ARRAY, element]

    def _end_of_strings(self, end: int, count: int) -> int:
        data = self.data.data
        last = min(len(data), _MOST_HEADER_BYTES) - _LENGTH.size
        for _ in range(count):
            if end > last:
                self._require(end + _LENGTH.size)
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        return end

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self._in_header, total = False, int(start_offs)
        for field in fields:
            *_, shape, kind, offset = field.parts
            name = f"the tensor {field.name:.80}"
            if int(kind[0]) not in GGML_QUANT_SIZES:
                raise ValueError(f"{name} has the unknown type {kind[0]}, which a newer `gguf` package may know")
            weights, size = GGML_QUANT_SIZES[kind[0]]
            if not 1 <= len(shape) <= 4 or not shape.all() or int(shape[0]) % weights:
                raise ValueError(f"{name} has a shape that its type cannot have: {shape[:5].tolist()}")
            nbytes = math.prod(shape.tolist()) // weights * size
            total += nbytes  # tensors that overlap would take more memory than the file has bytes
            if (end := max(total, int(start_offs) + int(offset[0]) + nbytes)) > len(self.data):
                raise ValueError(
                    f"it is cut off, or a size in it is wrong: {name} ends at byte {end:,} of {len(self.data):,}"
                )
        _build_tensors(self, start_offs, fields)


def _check_count(count: Any, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"a count in it is wrong: it claims {int(count):,} {what}, and at most {most:,} are read")
