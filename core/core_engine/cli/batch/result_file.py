"""The file of `--output`. It is whole at every moment, but for its last line, so any way of stopping loses nothing."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from core_engine.cli.batch.identity import Identity
from core_engine.contracts.errors import ConfigError

_LINE_START = b'{"line": '
_REMEDY = "name another --output, or delete this one to start again"


class ResultFile:
    def __init__(self, name: str, identity: Identity) -> None:
        self._name, self._path, self._identity = name, Path(name).resolve(), identity
        self._lines: dict[int, bytes] = {}
        with self._naming_the_file():
            if Path(name).exists() and not Path(name).is_file():
                raise ConfigError(f"{name} is no regular file; leave out --output to write to standard output")
            self._file = self._locked(self._path, "a+b")
            try:
                self._file.seek(0)
                if self._read(self._file.read()):
                    self.put_in_order()
            except BaseException:
                self.close()
                raise
        self.finished = frozenset(self._lines)
        """The lines of the input that earlier runs answered. Those that failed are tried again."""

    def write(self, result: Mapping[str, Any]) -> None:
        line = json.dumps({**result, "run": str(self._identity)}).encode() + b"\n"
        with self._naming_the_file():
            self._file.write(line)
            self._file.flush()
        self._lines[result["line"]] = line

    def put_in_order(self) -> None:
        """In one step, by writing a copy beside it."""
        with self._naming_the_file():
            copy = self._locked(copy_path := self._path.with_name(f".{self._path.name}.part"), "wb")
            try:
                shutil.copymode(self._path, copy_path)
                copy.writelines(self._lines[number] for number in sorted(self._lines))
                copy.flush()
                os.fsync(copy.fileno())
                copy_path.replace(self._path)
            finally:
                copy_path.unlink(missing_ok=True)
        self.close()
        self._file = copy

    def close(self) -> None:
        with self._naming_the_file():
            self._file.close()

    def _read(self, content: bytes) -> bool:
        """Take in the finished lines, and say whether the file holds anything else."""
        written = content.rstrip(b"\0") or content  # a power cut can leave zeros in place of the last writes
        lines = [line for line in written.removeprefix("\N{BYTE ORDER MARK}".encode()).splitlines() if line.strip()]
        for line in lines:
            try:
                result = json.loads(line)
                number, theirs = result["line"], Identity(*result["run"].split("-"))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if line is lines[-1] and not content.endswith(b"\n") and _is_cut_off(line):
                    break
                raise ConfigError(
                    f"{self._name} holds something that is no result of this command; {_REMEDY}"
                ) from None
            if changed := [part for part in theirs._fields if getattr(theirs, part) != getattr(self._identity, part)]:
                raise ConfigError(
                    f"{self._name} holds results of a run that differs from this one in its {' and '.join(changed)}; "
                    f"repeat that run's command to finish it, or {_REMEDY}"
                )
            if result.get("error") is None:
                self._lines[number] = line + b"\n"
        return b"".join(self._lines.values()) != content

    def _locked(self, path: Path, mode: str) -> BinaryIO:
        file: Any = path.open(mode)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # it was put in order just now
                raise BlockingIOError
        except BlockingIOError:
            file.close()
            raise ConfigError(f"another run is writing {self._name}; wait for it, or name another --output") from None
        return file  # type: ignore[no-any-return]

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = "; what it holds is kept" if os.path.exists(self._path) else ""
            raise ConfigError(f"cannot write {self._name}: {error.strerror}{kept}") from error


def _is_cut_off(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return _LINE_START.startswith(line[: len(_LINE_START)])
    return False
