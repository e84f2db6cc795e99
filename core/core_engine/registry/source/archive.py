"""A release's source, read from its archive."""

import tarfile
import zipfile
from collections.abc import Iterator
from email.parser import BytesHeaderParser
from pathlib import Path, PurePosixPath
from typing import IO
from zlib import error as ZlibError

from core_engine.contracts.errors import ConfigError
from core_engine.registry.source.files import ModuleFile

MAX_FILE_BYTES = 16 * 2**20
MAX_ARCHIVE_SOURCE_BYTES = 512 * 2**20


class Archive:
    """A wheel or a source archive. Its Python files are read into memory; nothing is extracted or run."""

    def __init__(self, path: Path) -> None:
        self._files: dict[PurePosixPath, bytes | None] = {}
        try:
            self._read(path)
        except (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, ZlibError) as error:
            reason = error.strerror if isinstance(error, OSError) and error.strerror else "it is damaged or neither"
            raise ConfigError(f"cannot read {path} as a wheel or a source archive: {reason}") from error
        described = [name for name in self._files if name.name in ("METADATA", "PKG-INFO")]
        nearest = min(described, key=lambda name: len(name.parts), default=PurePosixPath())
        headers = BytesHeaderParser().parsebytes(self._files.get(nearest) or b"")
        if not headers["Name"] or not headers["Version"]:
            raise ConfigError(f"{path} has no METADATA or PKG-INFO with a name and a version: give a wheel or an sdist")
        self.distribution, self.version = str(headers["Name"]).strip(), str(headers["Version"]).strip()

    def file(self, module: str) -> ModuleFile | None:
        top, *rest = module.split(".")
        roots = [name.parent for name in self._files if name.parts[-2:] == (top, "__init__.py")]
        roots = roots or [name.with_suffix("") for name in self._files if name.name == f"{top}.py"]
        path = min(roots, key=lambda root: len(root.parts), default=PurePosixPath(top)).joinpath(*rest)
        if path / "__init__.py" in self._files:
            return ModuleFile(self._files[path / "__init__.py"], True)
        if path.with_suffix(".py") in self._files:
            return ModuleFile(self._files[path.with_suffix(".py")], False)
        return ModuleFile(b"", True) if any(name.is_relative_to(path) for name in self._files) else None

    def _read(self, path: Path) -> None:
        total = 0
        for name, stream in _members(path):
            if name.suffix in (".so", ".pyd", ".pyx"):
                self._files.setdefault(name.with_name(name.name.partition(".")[0] + ".py"), None)
            elif name.suffix == ".py" or name.name in ("METADATA", "PKG-INFO"):
                content = stream.read(MAX_FILE_BYTES + 1)
                self._files[name] = content if len(content) <= MAX_FILE_BYTES else None
                if (total := total + len(content)) > MAX_ARCHIVE_SOURCE_BYTES:
                    raise ConfigError(f"{path} holds more than {MAX_ARCHIVE_SOURCE_BYTES >> 20} MiB of Python source")


def _members(path: Path) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as wheel:
            for entry in wheel.infolist():
                with wheel.open(entry) as stream:
                    yield PurePosixPath(entry.filename), stream
        return
    with tarfile.open(path) as sdist:
        for member in sdist:
            if member.isfile() and (content := sdist.extractfile(member)):
                yield PurePosixPath(member.name), content
