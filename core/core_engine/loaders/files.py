"""A model's files, in a folder or on the hub. Each is downloaded when it is first asked for."""

import codecs
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import Files
from core_engine.loaders import hub
from core_engine.loaders.overrides import overridden


def first_line(error: BaseException) -> str:
    """What a library had to say, short enough for one of our messages."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def stamp(path: str | Path, *, strict: bool = False) -> tuple[int, ...]:
    """It changes with the file, and is empty if there is none.

    A `strict` one also sees a copy that kept its times, but changes with a new link or mode too.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns if strict else status.st_mtime_ns


@dataclass(frozen=True)
class ModelFiles:
    """The one implementation of `Files`."""

    source: str
    revision: str | None = None
    """A commit on the hub. None for a folder."""
    listing: frozenset[str] = frozenset()
    """That commit's files, so that nobody asks the hub about the others."""
    download_dir: str | None = None
    overrides: Mapping[str, Any] | None = field(default=None, hash=False)
    """What config.json is read with in place of its own settings."""

    @property
    def folder(self) -> Path:
        return (
            Path(self.source) if self.revision is None else hub.snapshot(self.source, self.revision, self.download_dir)
        )

    def names(self, *patterns: str) -> list[str]:
        if self.revision is None:
            paths = {path for pattern in patterns for path in self.folder.glob(pattern) if not path.is_dir()}
            return sorted(path.relative_to(self.folder).as_posix() for path in paths)
        return sorted(
            name for name in self.listing if any(fnmatch(name, p) and name.count("/") == p.count("/") for p in patterns)
        )

    def path(self, name: str, *, expected: bool = False) -> Path | None:
        if self.revision is not None:
            is_there = expected or name in self.listing
            return hub.fetch(self.source, self.revision, name, self.download_dir) if is_there else None
        path = self.folder / name
        if path.is_symlink() and not path.exists():
            raise ConfigError(f"{path} is a link that leads nowhere; copy or download the file again")
        return path if path.is_file() else None

    def read(self, name: str) -> bytes | None:
        path = self.path(name)
        try:
            return None if path is None else path.read_bytes().removeprefix(codecs.BOM_UTF8)
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error}") from error

    def json(self, name: str) -> dict[str, Any] | None:
        if (text := self.read(name)) is None:
            return None
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"cannot read {self.folder / name} as JSON: {error}") from error
        if not isinstance(content, dict):
            raise ConfigError(f"{self.folder / name} must hold a JSON object")
        return overridden(content, self.overrides) if self.overrides and name == "config.json" else content

    @contextmanager
    def clean_copy(self, *patterns: str) -> Iterator[Path]:
        """transformers takes a failed download for a missing file and reads no byte order mark."""
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, Path(self.source).name)  # transformers files a checkpoint's code under this name
            folder.mkdir(exist_ok=True)
            for name in self.names(*patterns):
                if (content := self.read(name)) is not None:
                    (folder / name).parent.mkdir(exist_ok=True)
                    try:
                        (folder / name).write_bytes(content)
                    except OSError as error:
                        raise ConfigError(
                            f"cannot copy {name} to {scratch}: {error.strerror}; set TMPDIR to a folder with room"
                        ) from error
            yield folder


def locate(
    source: str, revision: str | None, *, with_weights: bool = True, download_dir: str | None = None
) -> tuple[ModelFiles, str]:
    """An absolute folder or one commit, so that every worker reads the same files, and the selector among them."""
    path = Path(source).expanduser()
    if source and path.is_dir():
        return ModelFiles(str(path.resolve())), ""
    if path.is_file():  # a link keeps its name, as in the hub's cache
        return ModelFiles(str(path.parent.resolve())), path.name
    name, _, selector = source.rpartition(":") if ":" in source else (source, "", "")
    if name and (folder := Path(name).expanduser()).is_dir():
        return ModelFiles(str(folder.resolve())), selector
    if path.is_symlink():
        raise ConfigError(f"{path} is a link that leads nowhere; copy or download the model again")
    root = str(Path(download_dir).expanduser().resolve()) if download_dir else None
    commit, listing = hub.list_files(name, revision, with_weights=with_weights, selector=selector, root=root)
    return ModelFiles(name, commit, listing, root), selector


def saved_inside(files: Files, *configs: str) -> str | None:
    """The remedy for a trainer's output folder, whose checkpoints lie one level down."""
    found = [] if files.revision else files.names(*(f"*/{config}" for config in configs))
    last = max((Path(name).parent.name for name in found), key=lambda name: (len(name), name), default=None)
    return last and f"give one of the folders in it, such as '{files.folder / last}'"
