"""vLLM's argument objects. They only carry values: the engine checks them when it is built."""

from __future__ import annotations

from argparse import ArgumentError, ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from core_engine.cli.engine_flags import engine_flags, spellings, taking
from core_engine.config.aliases import engine_args
from core_engine.registry import discover
from core_engine.registry.loaders import choose_model_loader, open_loader

from core_engine_vllm.missing import SaysWhatItLacks
from core_engine_vllm.old_names import OLD_FLAGS

FLAGS = {"model": taking(str), **engine_flags(), **{name: taking(kind) for name, kind in OLD_FLAGS.items()}}
_FIND_THE_CONFIG = ("model", "revision", "trust_remote_code", "download_dir", "hf_overrides")


class EngineArgs(SaysWhatItLacks):
    """Its attributes are the keywords that were given."""

    def __init__(self, model: str | None = None, **options: Any) -> None:
        vars(self).update(model=model, **options)

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        for name, options in FLAGS.items():
            for flag in spellings(name):
                with suppress(ArgumentError):  # The program's own flag of that spelling stands.
                    parser.add_argument(flag, dest=name, **options)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        return cls(**{name: value for name, value in vars(args).items() if name in FLAGS})

    def create_model_config(self) -> ModelConfig:
        return ModelConfig(self, vars(self).get("max_model_len"))


@dataclass
class ModelConfig(SaysWhatItLacks):
    _arguments: EngineArgs
    _max_model_len: int | None

    @property
    def model(self) -> str:
        return str(vars(self._arguments)["model"])

    @cached_property
    def hf_config(self) -> Any:
        given = {name: value for name, value in vars(self._arguments).items() if name in _FIND_THE_CONFIG}
        registry = discover()
        chosen = choose_model_loader(registry, engine_args(**given))
        config = open_loader(registry, *chosen).config()
        # Callers written for transformers 4 read a factor from any `rope_scaling`, which now exists without one.
        if rope := getattr(config, "rope_scaling", None):
            rope.setdefault("factor", 1)
        return config

    @property
    def max_model_len(self) -> int:
        if isinstance(self._max_model_len, int) and self._max_model_len > 0:
            return self._max_model_len
        return int(self.hf_config.get_text_config().max_position_embeddings)

    max_seq_len_to_capture = max_model_len
    """lighteval takes this for the length limit."""
