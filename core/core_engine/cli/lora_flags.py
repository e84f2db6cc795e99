"""The flags that name the LoRA adapters of a server or of a batch file."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection
from pathlib import Path

from core_engine.cli.engine_flags import spellings
from core_engine.contracts.errors import ConfigError
from core_engine.loaders import peft
from core_engine.loaders.files import locate


def add_lora_arguments(parser: ArgumentParser, *, serving: bool = True) -> None:
    group = parser.add_argument_group("adapters")
    group.add_argument(
        *spellings("lora_modules"),
        nargs="+",
        action="extend",
        type=_module,
        default=[],
        metavar="NAME=PATH",
        help="LoRA adapters that requests may name as their model. It implies --enable-lora.",
    )
    if serving:
        group.add_argument(
            *spellings("lora_folder"),
            type=_folder,
            metavar="FOLDER",
            help="Let clients load adapters from inside this folder, and unload any. It implies --enable-lora.",
        )


def lora_modules(args: Namespace, model_names: Collection[str]) -> dict[str, str]:
    """A wrong path is refused now, and not after the model has loaded."""
    modules: dict[str, str] = {}
    for name, path in args.lora_modules:
        if name in modules or name in model_names:
            raise ConfigError(f"--lora-modules uses the name {name!r}, which is taken; give each its own")
        peft.read_config(locate(path, None, with_weights=False, download_dir=args.download_dir)[0])
        modules[name] = path
    return modules


def _module(text: str) -> tuple[str, str]:
    """vLLM also takes a JSON object."""
    name, _, path = text.partition("=")
    if text.startswith("{"):
        name, path = (str(json.loads(text).get(key, "")) for key in ("name", "path"))
    if not name or not path:
        raise ArgumentTypeError(f"{text!r:.100} is not NAME=PATH")
    return name, path


def _folder(text: str) -> Path:
    if not text or not (folder := Path(text).expanduser().resolve()).is_dir():
        raise ArgumentTypeError(f"{text!r} is no folder")
    return folder
