"""A model's files, in a folder or on the hub. Each is downloaded when it is first asked for."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from core_engine.config import model_hub as hub
from core_engine.config.model_rope import with_settled_rope
from core_engine.contracts.errors import ConfigError


def first_line(error: BaseException) -> str:
    """What a library had to say, short enough for one of our messages."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


@dataclass(frozen=True)
class ModelFiles:
    source: str
    revision: str | None = None
    """A commit on the hub. None for a folder."""
    listing: frozenset[str] = frozenset()
    """That commit's files, so that nobody asks the hub about the others."""

    @classmethod
    def locate(cls, source: str, revision: str | None, *, with_weights: bool = True) -> "ModelFiles":
        """Settle on an absolute folder or on one commit, so that every worker reads the same files."""
        folder = Path(source).expanduser()
        if source and folder.is_dir():
            return cls(str(folder.resolve()))
        if folder.is_file():
            raise ConfigError(f"'{source}' is a file; give the folder that holds it and the model's other files")
        return cls(source, *hub.list_files(source, revision, with_weights=with_weights))

    @property
    def folder(self) -> Path:
        """Where the files lie once they are fetched."""
        return Path(self.source) if self.revision is None else hub.snapshot(self.source, self.revision)

    def names(self, *patterns: str) -> list[str]:
        """The files that match any pattern, whose `*` stays within one folder."""
        if self.revision is None:
            paths = {path for pattern in patterns for path in self.folder.glob(pattern) if not path.is_dir()}
            return sorted(path.relative_to(self.folder).as_posix() for path in paths)
        return sorted(
            name for name in self.listing if any(fnmatch(name, p) and name.count("/") == p.count("/") for p in patterns)
        )

    def path(self, name: str, *, expected: bool = False) -> Path | None:
        """None if the model has no such file. One that is `expected` is asked for even if it is not listed."""
        if self.revision is not None:
            return hub.fetch(self.source, self.revision, name) if expected or name in self.listing else None
        path = self.folder / name
        if path.is_symlink() and not path.exists():
            raise ConfigError(f"{path} is a link that leads nowhere; copy or download the file again")
        return path if path.is_file() else None

    def read(self, name: str) -> bytes | None:
        """A text file's content, less any byte order mark."""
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
        return content

    @contextmanager
    def clean_copy(self, *patterns: str) -> Iterator[Path]:
        """A folder for transformers, which takes a failed download for a missing file and reads no byte order mark."""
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

    def config(self, *, trust_remote_code: bool) -> Any:
        """config.json as transformers understands it."""
        from transformers import CONFIG_MAPPING, AutoConfig, __version__

        stored = self.json("config.json")
        if stored is None:
            raise ConfigError(f"'{self.source}' has no config.json; give a model in transformers' format")
        model_type = str(stored.get("model_type"))
        if model_type not in CONFIG_MAPPING and "auto_map" not in stored:
            raise ConfigError(
                f"'{self.source}' has the unknown architecture '{model_type}' (model_type in config.json): "
                f"transformers {__version__} does not know it, though a newer one may"
            )
        if model_type not in CONFIG_MAPPING and not trust_remote_code:
            raise ConfigError(
                f"the architecture '{model_type}' of '{self.source}' is defined by Python code that comes with it; "
                "pass trust_remote_code=True (--trust-remote-code) if you trust that code"
            )
        with self.clean_copy(*(["*.py"] if trust_remote_code else [])) as folder:
            try:
                (folder / "config.json").write_text(json.dumps(with_settled_rope(stored)))
                config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            except Exception as error:  # each configuration class validates in its own way
                cause = " ".join(str(error).split())
                raise ConfigError(f"cannot use config.json of '{self.source}': {cause}") from error
        config.name_or_path = self.source
        return config
