"""Loads the tokenizer and chat template of a model in transformers' layout."""

from pathlib import Path
from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import Files
from core_engine.loaders.files import first_line
from core_engine.loaders.tokenizer_model import follow_sentencepiece

SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
VOCABULARIES = ("tokenizer.json", "tekken.json", "*.model", "*.tiktoken", "*vocab*.json", "vocab.txt", "merges.txt")
_REMEDY = "name a model or folder that has one with `tokenizer`"


def read_tokenizer(files: Files, *, trust_remote_code: bool, **options: Any) -> Any:
    """`options` are those of transformers' tokenizers."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    settings = files.json("tokenizer_config.json") or {}
    classes = settings.get("auto_map")
    has_code = bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)
    loader: Any
    if has_code and trust_remote_code:
        loader, wanted = AutoTokenizer, ["config.json", "*.py", "*.txt", *VOCABULARIES]
        options |= {"trust_remote_code": True}
    elif files.path("tokenizer.json"):
        # AutoTokenizer would choose a class that keeps the file's vocabulary and splits text in a way of its own.
        loader, wanted = PreTrainedTokenizerFast, ["tokenizer.json"]
    elif has_code:
        raise ConfigError(
            f"the tokenizer of {files.source!r} is defined by Python code that comes with it\n"
            "  fix: pass trust_remote_code=True (--trust-remote-code) if you trust that code"
        )
    elif files.path("tekken.json"):
        loader, wanted = PreTrainedTokenizerFast, ["tekken.json"]
        options = _unless_stated(settings, bos_token="<s>", eos_token="</s>", add_bos_token=True) | options
    elif files.path("tokenizer.model"):
        loader, wanted = PreTrainedTokenizerFast, ["tokenizer.model"]
        options = _unless_stated(settings, add_bos_token=True) | options
    elif files.names(*VOCABULARIES):
        loader, wanted = AutoTokenizer, ["config.json", *VOCABULARIES]
        options |= {"trust_remote_code": False}
    else:
        raise ConfigError(f"{files.source!r} has no tokenizer files\n  fix: {_REMEDY}")

    with files.clean_copy(*SETTINGS, *wanted) as folder:
        tokenizer = _from_folder(loader, folder, files.source, options)
    if wanted == ["tokenizer.model"]:
        follow_sentencepiece(tokenizer, files.folder / "tokenizer.model", legacy=settings.get("legacy") is not False)
    tokenizer.name_or_path = files.source
    if not tokenizer.chat_template:
        tokenizer.chat_template = (files.json("chat_template.json") or {}).get("chat_template")
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()  # a training run leaves both in tokenizer.json
        backend.no_padding()
    _name_the_ends(tokenizer, files.json("config.json") or {})
    _check_added_tokens(tokenizer, settings, files)
    return tokenizer


def _unless_stated(settings: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if settings.get(name) is None}


def _from_folder(loader: Any, folder: Path, source: str, options: dict[str, Any]) -> Any:
    try:
        tokenizer = loader.from_pretrained(folder, **options)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ConfigError(f"cannot load a tokenizer from {source!r}: {first_line(error)}\n  fix: {_REMEDY}") from error
    # Without the files of its class, transformers builds an empty tokenizer instead of failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"{source!r} has no tokenizer files\n  fix: {_REMEDY}")
    return tokenizer


def _name_the_ends(tokenizer: Any, config: dict[str, Any]) -> None:
    """Older checkpoints, such as GPT-2, leave these names to the tokenizer's class."""
    for name in ("bos_token", "eos_token"):
        stated = config.get(f"{name}_id")
        token_id = stated[0] if isinstance(stated, list) and stated else stated
        if not getattr(tokenizer, name) and isinstance(token_id, int) and token_id in tokenizer.added_tokens_decoder:
            setattr(tokenizer, name, tokenizer.added_tokens_decoder[token_id])


def _check_added_tokens(tokenizer: Any, settings: dict[str, Any], files: Files) -> None:
    """transformers gives a token that the vocabulary lacks the next free id, whichever id is stated."""
    stated = {token["content"]: int(index) for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    moved = {token for token, index in stated.items() if tokenizer.convert_tokens_to_ids(token) != index}
    if moved and (stored := files.json("tokenizer.json")):
        moved -= {token["content"] for token in stored["added_tokens"]}
    for token in sorted(moved):
        if (found := tokenizer.convert_tokens_to_ids(token)) >= tokenizer.vocab_size:
            raise ConfigError(
                f"tokenizer_config.json of {files.source!r} gives {token!r} the id {stated[token]}, but the vocabulary "
                f"lacks it and would give it {found}\n  fix: add it to tokenizer.json under the id that the model knows"
            )
