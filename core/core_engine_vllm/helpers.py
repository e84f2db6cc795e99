"""The small functions that vLLM's callers import."""

import uuid
from importlib.metadata import version
from typing import Any

from core_engine import ConfigError
from core_engine.registry import discover
from core_engine.registry.loaders import choose_loader, open_loader

from core_engine_vllm.missing import lacks

VERSION = version("vllm")


def get_tokenizer(
    tokenizer_name: str,
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **options: Any,
) -> Any:
    if tokenizer_mode != "auto":
        raise ConfigError(lacks(f"tokenizer_mode={tokenizer_mode!r}"))
    registry, name = discover(), str(tokenizer_name)
    chosen = choose_loader(
        registry, name, revision, trust_remote_code=trust_remote_code, with_weights=False, download_dir=download_dir
    )
    return open_loader(registry, *chosen).tokenizer(options={"truncation_side": "left", **options})


def resolve_chat_template(tokenizer: Any, chat_template: str | None, tools: Any, **model: object) -> str | None:
    """`model` tells vLLM where to find the templates of multimodal models. Here the tokenizer has them."""
    if chat_template is None and tokenizer.chat_template is None:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools=tools))


def random_uuid() -> str:
    return uuid.uuid4().hex


def nothing_to_destroy() -> None:
    """An engine's process groups are its own, and end with it."""


def no_weight_transfer(*args: object, **kwargs: object) -> None:
    """TRL imports the names of its server mode whichever mode it uses."""
    raise ConfigError(f"{lacks('weight transfer over a network')}\n  fix: set vllm_mode='colocate'")
