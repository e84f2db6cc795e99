"""Writes a new plugin from the templates."""

import re
from importlib import metadata, resources
from importlib.util import find_spec
from pathlib import Path
from string import Template

from core_engine.contracts.descriptor import CONTRACT_VERSION
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.hooks import CONTRACTS, Kind
from core_engine.registry import discover
from core_engine.registry.catalogue import separate_plugins
from core_engine.registry.selection import FLAGS

NAME = re.compile(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*")
LONGEST_NAME = 32

DESCRIPTOR_FIELDS: dict[Kind, str] = {
    "loader": 'weight_files=("model.npz",)',
    "architecture": 'model_types=("ernie4_5",)',
    "attention": 'features=frozenset({"sliding_window", "soft_cap"})',
    "kernels": 'features=frozenset({"packed_weights"})',
    "quantization": 'features=frozenset({"quantize_on_load"})',
    "worker": 'devices=("cpu",)',
    "executor": "features=frozenset()",
}


def distribution_name(kind: Kind, name: str) -> str:
    """With the kind, so that plugins of two kinds can have one name without one install replacing the other."""
    return f"engine-{name.replace('_', '-')}-{kind}"


def selecting_flag(kind: Kind) -> str:
    return FLAGS.get(kind, "--quantization")


def write_plugin(kind: Kind, name: str, folder: Path) -> None:
    """Nothing is written unless the name is free and none of the files exists."""
    _check_name(kind, name)
    try:
        files = {folder / path: text for path, text in render_plugin(kind, name).items()}
        if existing := [str(path) for path in files if path.exists() or path.is_symlink()]:
            raise ConfigError(
                f"nothing was written, so as not to overwrite {', '.join(existing)}\n  fix: another --dir"
            )
        for path in files:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise ConfigError(f"cannot write the plugin: {error}\n  fix: another --dir") from error


def _check_name(kind: Kind, name: str) -> None:
    if len(name) > LONGEST_NAME or not NAME.fullmatch(name):
        raise ConfigError(
            f"{name[:80]!r} cannot name a plugin\n  fix: use up to {LONGEST_NAME} lower-case letters and digits, "
            "a letter first, with a single _ or - between words: my_backend"
        )
    owners = {one.name: one.distribution for one in separate_plugins(kind).values()} | {"auto": "automatic selection"}
    owner = (owners | {plugin.name: plugin.origin.distribution for plugin in discover().of_kind(kind)}).get(name)
    distribution = distribution_name(kind, name)
    if owner or find_spec(distribution.replace("-", "_")):
        raise ConfigError(f"the {kind} name {name!r} is taken by {owner or distribution}\n  fix: choose another name")


def render_plugin(kind: Kind, name: str) -> dict[str, str]:
    distribution = distribution_name(kind, name)
    module = distribution.replace("-", "_")
    values = {
        "kind": kind,
        "name": name,
        "distribution": distribution,
        "module": module,
        "class_name": re.sub("[_-]", "", name.title()) + kind.title(),
        "base_class": CONTRACTS[kind].__name__,
        "contract": CONTRACT_VERSION,
        "core_version": metadata.version("core-engine"),
        "descriptor_fields": DESCRIPTOR_FIELDS[kind],
        "flag": selecting_flag(kind),
    }
    sources = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{module}/__init__.py": "hooks.py",
        f"{module}/{kind}.py": f"{kind}.py",
        f"tests/test_{module}.py": "tests.py",
    }
    templates = resources.files("core_engine.testing") / "templates"
    texts = {path: (templates / f"{source}.template").read_text("utf-8") for path, source in sources.items()}
    return {path: Template(text).substitute(values) for path, text in texts.items()} | {f"{module}/py.typed": ""}
