"""A model's files, in a folder or on the hub. Each is downloaded when it is first asked for."""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from core_engine.contracts.errors import ConfigError


def first_line(error: BaseException) -> str:
    """What a library had to say, short enough for one of our messages."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


@dataclass(frozen=True)
class ModelFiles:
    source: str
    revision: str | None = None

    @classmethod
    def locate(cls, model: str, revision: str | None) -> "ModelFiles":
        """Settle on an absolute folder or on one commit, so that every worker reads the same files."""
        from transformers.utils.hub import cached_file

        folder = Path(model).expanduser()
        if model and folder.is_dir():
            if not (folder / "config.json").is_file():
                raise ConfigError(f"the folder '{model}' has no config.json; give the folder of a transformers model")
            return cls(str(folder.resolve()))
        if folder.is_file():
            raise ConfigError(f"'{model}' is a file; give the folder that holds config.json and the weights")
        try:
            config = cached_file(model, "config.json", revision=revision)
        except (OSError, ValueError) as error:
            at = f" at revision '{revision}'" if revision else ""
            raise ConfigError(
                f"model '{model}'{at} is no folder here and could not be fetched from the hub; check the name, "
                f"the connection and, for a gated model, HF_TOKEN ({first_line(error)})"
            ) from error
        if config is None:
            raise ConfigError(f"the hub repository '{model}' has no config.json; name a transformers model")
        return cls(model, Path(config).parent.name)

    def path(self, name: str) -> Path | None:
        """None if the model has no such file."""
        from transformers.utils.hub import cached_file

        try:
            found = cached_file(self.source, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            raise ConfigError(f"cannot fetch {name} of '{self.source}': {first_line(error)}") from error
        return None if found is None else Path(found)

    def names(self) -> list[str]:
        from huggingface_hub import list_repo_files

        if Path(self.source).is_dir():
            return sorted(path.name for path in Path(self.source).iterdir())
        try:
            return list_repo_files(self.source, revision=self.revision)
        except Exception as error:  # the hub's client lets its transport's errors through
            raise ConfigError(f"cannot fetch the weights of '{self.source}': {first_line(error)}") from error

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.path(name)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"cannot read {path} as JSON: {error}") from error
        if not isinstance(content, dict):
            raise ConfigError(f"{path} must hold a JSON object")
        return content

    def config(self, *, trust_remote_code: bool) -> Any:
        """config.json as transformers understands it."""
        from transformers import CONFIG_MAPPING, AutoConfig, __version__

        stored = self.json("config.json") or {}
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
        try:
            if trust_remote_code:
                return AutoConfig.from_pretrained(self.source, revision=self.revision, trust_remote_code=True)
            with TemporaryDirectory() as folder:  # a clean copy, as transformers reads no file that has a BOM
                Path(folder, "config.json").write_text(json.dumps(stored))
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config.name_or_path = self.source
            return config
        except Exception as error:  # each configuration class validates in its own way
            raise ConfigError(f"cannot use config.json of '{self.source}': {' '.join(str(error).split())}") from error
