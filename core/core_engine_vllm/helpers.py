"""The small functions that vLLM's callers import."""

import sys
import uuid
from importlib.metadata import entry_points, version
from typing import Any, NoReturn

from core_engine import ConfigError

from core_engine_vllm.missing import lacks

VERSION = version("vllm")


class LoRARequest:
    """It can be imported, as lm-eval does whether or not it has an adapter."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ConfigError(f"{lacks('LoRARequest')}\n  fix: merge the adapter into the checkpoint")


def get_tokenizer(tokenizer_name: str, *, tokenizer_mode: str = "auto", **options: Any) -> Any:
    from transformers import AutoTokenizer

    if tokenizer_mode != "auto":
        raise ConfigError(lacks(f"tokenizer_mode={tokenizer_mode!r}"))
    return AutoTokenizer.from_pretrained(tokenizer_name, **{"truncation_side": "left", **options})


def resolve_chat_template(tokenizer: Any, chat_template: str | None, tools: Any, **model: object) -> str | None:
    """`model` tells vLLM where to find the templates of multimodal models, which this engine does not run."""
    if chat_template is None and tokenizer.chat_template is None:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools=tools))


def random_uuid() -> str:
    return uuid.uuid4().hex


def nothing_to_destroy() -> None:
    """An engine's process groups are its own, and end with it."""


def serve() -> NoReturn:
    """`core-engine serve`, with this program's arguments."""
    [command] = entry_points(group="console_scripts", name="core-engine")
    sys.argv[:1] = ["core-engine", "serve"]
    sys.exit(command.load()())
