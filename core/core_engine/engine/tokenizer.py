"""Loads a model's tokenizer and chat template."""

from os.path import expanduser
from typing import Any

from core_engine.config.model import ModelDescription
from core_engine.config.model_files import first_line
from core_engine.contracts.errors import ConfigError


def load_tokenizer(model: ModelDescription, other_source: str | None) -> Any:
    from transformers import AutoTokenizer

    trust = model.trust_remote_code
    source = expanduser(other_source) if other_source else model.source
    own = {} if other_source else {"revision": model.revision, "config": model.files.config(trust_remote_code=trust)}
    remedy = "name a model or folder that has one with `tokenizer`"
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust, **own)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ConfigError(f"cannot load a tokenizer from {source!r}: {first_line(error)}\n  fix: {remedy}") from error
    # Without its files, transformers builds an empty tokenizer instead of failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"{source!r} has no tokenizer files\n  fix: {remedy}")
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\N{BYTE ORDER MARK}")
    return tokenizer
