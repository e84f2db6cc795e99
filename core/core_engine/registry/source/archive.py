"""A release's source, read from its archive."""

import tarfile
import zipfile
from collections.abc import Iterator
from email.parser import BytesHeaderParser
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO
from zlib import error as ZlibError

from core_engine.contracts.errors import ConfigError
from core_engine.registry.source.files import ModuleFile, is_within

MAX_FILE_BYTES = 16 * 2**20
MAX_ARCHIVE_SOURCE_BYTES = 512 * 2**20

_DAMAGE = (EOFError, RuntimeError, ValueError, tarfile.TarError, zipfile.BadZipFile, ZlibError, LZMAError)
_SOURCE_FOLDERS = ("src", "python", "lib")
_NOT_INSTALLED = ("benchmarks", "conftest", "doc", "docs", "examples", "scripts", "setup", "test", "tests", "tools")


class Archive:
    """A wheel or a source archive. Its Python files are read into memory; nothing is extracted or run."""

    def __init__(self, path: Path) -> None:
        self._files: dict[PurePosixPath, bytes | None] = {}
        try:
            self._read(path)
        except (OSError, *_DAMAGE) as error:
            reason = error.strerror if isinstance(error, OSError) and error.strerror else "it is damaged or neither"
            raise ConfigError(f"cannot read {path} as a wheel or a source archive: {reason}") from error
        described = [name for name in self._files if name.name in ("METADATA", "PKG-INFO")]
        nearest = min(described, key=lambda name: len(name.parts), default=PurePosixPath())
        headers = BytesHeaderParser().parsebytes(self._files.get(nearest) or b"")
        if not headers["Name"] or not headers["Version"]:
            raise ConfigError(f"{path} has no METADATA or PKG-INFO with a name and a version: give a wheel or an sdist")
        self.distribution, self.version = str(headers["Name"]).strip(), str(headers["Version"]).strip()
        self.requirements = [str(line) for line in headers.get_all("Requires-Dist", [])]
        self.is_built = nearest.name == "METADATA"
        """A source archive lacks the modules that its build compiles or writes."""
        self._folders = {folder for name in self._files for folder in name.parents}
        self._roots = self._find_roots(nearest.parent.parent if self.is_built else nearest.parent)

    @property
    def packages(self) -> list[str]:
        """The packages and modules that installing it would add."""
        return sorted(self._roots)

    def file(self, module: str) -> ModuleFile | None:
        if (path := self._path(module)) is None:
            return None
        for stem, is_package in ((path / "__init__", True), (path, False)):
            if (source := stem.with_suffix(".py")) in self._files:
                stub = self._files.get(stem.with_suffix(".pyi")) or self._files.get(stem / "__init__.pyi")
                return ModuleFile(self._files[source], is_package, stub, str(source))
        if stub := self._files.get(path.with_suffix(".pyi")):
            return ModuleFile(None, False, stub, f"{path}.pyi")
        return ModuleFile(b"", True) if path in self._folders else None

    def modules(self, package: str) -> list[str]:
        root = self._path(package)
        inside = (name for name in self._files if root and name.suffix == ".py" and name.is_relative_to(root))
        parts = (name.with_suffix("").parts[len(root.parts) :] for name in inside) if root else ()
        found = {".".join([package, *names]).removesuffix(".__init__") for names in parts}
        return sorted(name for name in {package, *found} if all(part.isidentifier() for part in name.split(".")))

    def _path(self, module: str) -> PurePosixPath | None:
        holder = next((package for package in self._roots if is_within(module, package)), None)
        return None if holder is None else self._roots[holder].joinpath(*module.split(".")[holder.count(".") + 1 :])

    def _find_roots(self, base: PurePosixPath) -> dict[str, PurePosixPath]:
        sources = sorted((name for name in self._files if name.suffix == ".py"), key=lambda name: len(name.parts))
        packages = {name.parent for name in sources if name.stem == "__init__"}
        roots: dict[str, PurePosixPath] = {}
        for name in sources:
            if not name.is_relative_to(base) or any(folder in packages for folder in name.parents[1:]):
                continue
            path = name.parent if name.parent in packages else name.with_suffix("")
            parts = path.relative_to(base).parts
            if not self.is_built:
                parts = parts[1:] if parts[1:] and parts[0] in _SOURCE_FOLDERS else parts
                if not parts or parts[0] in _NOT_INSTALLED or (parts[1:] and path not in packages):
                    continue
            if parts and all(part.isidentifier() for part in parts):
                roots.setdefault(".".join(parts), path)
        return roots

    def _read(self, path: Path) -> None:
        total = 0
        for name, stream in _members(path):
            if name.suffix in (".so", ".pyd", ".pyx"):
                self._files.setdefault(name.with_name(name.name.partition(".")[0] + ".py"), None)
            elif name.suffix in (".py", ".pyi") or name.name in ("METADATA", "PKG-INFO"):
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
