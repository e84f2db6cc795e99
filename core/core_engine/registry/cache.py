"""Results of checks, kept between starts. A cache that cannot be read or written costs time and nothing else."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

FOLDER_VARIABLE = "CORE_ENGINE_CACHE"
MAX_ENTRIES = 1024
MAX_BYTES = 64 * 2**20

_CODE_SUFFIXES = (".py", ".pyi", ".so", ".pyd")


def key(*facts: object, distributions: Iterable[str] = (), sources: Iterable[Path] = ()) -> str:
    """Changes with a fact's `repr`, a distribution's version, or the content of a file or of the code in a folder."""
    versions = [(name, _version(name)) for name in sorted(distributions)]
    digest = hashlib.sha256(repr((sys.version_info[:2], facts, versions)).encode())
    for source in map(str, sources):  # over hundreds of files, pathlib takes longer than the hashing
        for path in _code_under(source) if os.path.isdir(source) else [source]:
            digest.update(os.fsencode(path.removeprefix(source)))
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                digest.update(hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def read(key: str) -> Any:
    """What was written under this key, or None."""
    with suppress(OSError, ValueError, RuntimeError):
        path = _folder() / key
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            with suppress(OSError):
                path.touch()  # the entries that go first are those used longest ago
            return json.loads(content)
    return None


def write(key: str, value: Any) -> None:
    """`value` is anything that JSON can hold. Another process sees the whole of it or none."""
    content = json.dumps(value).encode()
    with suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(_checksum(content) + b"\n" + content)
        os.replace(draft.name, folder / key)
        _trim(folder)


def _folder() -> Path:
    """Raises RuntimeError for a user without a home."""
    if stated := os.environ.get(FOLDER_VARIABLE):
        return Path(stated, "checks")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "core-engine", "checks")


def _trim(folder: Path) -> None:
    entries = sorted(((entry.stat(), entry.path) for entry in os.scandir(folder)), key=lambda e: -e[0].st_mtime_ns)
    total = 0
    for count, (status, path) in enumerate(entries, start=1):
        total += status.st_size
        if count > MAX_ENTRIES or total > MAX_BYTES:
            Path(path).unlink(missing_ok=True)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _version(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def _code_under(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        yield from (os.path.join(parent, name) for name in sorted(names) if name.endswith(_CODE_SUFFIXES))
