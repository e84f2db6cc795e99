"""Which of a folder's or repository's files are the model, and their headers as one."""

import glob
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from core_engine.plugin import ConfigError, LoaderSpec

from engine_gguf.header import TensorInfo, read_header
from engine_gguf.metadata import Metadata

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_COMPANION = re.compile(r"mmproj|^imatrix|^mtp-|\.imatrix\.gguf$", re.IGNORECASE)
"""What repositories keep beside their models."""


@dataclass(frozen=True)
class Contents:
    metadata: Metadata
    tensors: dict[str, TensorInfo]


def file_names(spec: LoaderSpec) -> list[str]:
    """The one file, or all parts in order, whichever of them was named."""
    is_file = spec.selector.lower().endswith(".gguf") or (
        spec.selector and spec.files.names(glob.escape(spec.selector))
    )
    name = spec.selector if is_file else _chosen(spec)
    if not (part := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", name) for number in range(1, max(1, int(part[2])) + 1)]


def _chosen(spec: LoaderSpec) -> str:
    found = (name for name in spec.files.names("*.gguf", "*/*.gguf") if not _COMPANION.search(PurePosixPath(name).name))
    models = {_PART.sub("", name).removesuffix(".gguf"): name for name in found}
    tag = re.escape(spec.selector)
    # A name that ends in the tag comes first, as Q4_0 is also in Q4_0_8_8. UD-Q4_K_M is another file than Q4_K_M.
    patterns = [rf"(^|[-./])(?<!UD-){tag}$", rf"(^|[-._/]){tag}$", rf"(^|[-./]){tag}[-./]"] if tag else [""]
    for pattern in patterns:
        fitting = [name for stem, name in models.items() if re.search(pattern, stem, re.IGNORECASE)]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            break
    listed = ", ".join(fitting or models.values()) or "none"
    problem = "several GGUF models" if fitting else "no GGUF model"
    raise ConfigError(
        f"'{spec.files.source}' has {problem}{f' for {spec.selector!r}' * bool(tag)} (it has: {listed})\n"
        f"  fix: name one by its type or its file, as in '{spec.files.source}:Q4_K_M'"
    )


def read_contents(spec: LoaderSpec) -> Contents:
    names, headers = file_names(spec), []
    tensors: dict[str, TensorInfo] = {}
    for number, name in enumerate(names):
        if (path := spec.files.path(name)) is None:
            raise ConfigError(f"the file {name} is missing from '{spec.files.source}'; check the name, or download it")
        values, infos = read_header(path)
        headers.append(values)
        split = Metadata(str(path), values, "split.")
        if (stated := (split.size("no", 0, least=0), split.size("count", 1, least=0) or 1)) != (number, len(names)):
            raise ConfigError(
                f"{path} is part {stated[0] + 1} of {stated[1]}, and its name does not say so\n"
                f"  fix: name the parts, or the links to them, as in model-{stated[0] + 1:05}-of-{stated[1]:05}.gguf"
            )
        if twice := next((info.name for info in infos if info.name in tensors), None):
            raise ConfigError(f"two parts of '{spec.source}' hold the tensor {twice:.80}; download them again")
        tensors |= {info.name: info for info in infos}
    metadata = Metadata(spec.source, headers[0])
    if metadata.size("split.tensors.count", len(tensors), least=0) != len(tensors):
        raise metadata.invalid("split.tensors.count", f"the {len(tensors)} that its parts hold")
    return Contents(metadata, tensors)
