"""A file's vocabulary as a tokenizer of the `tokenizers` library, which gives llama.cpp's ids."""

import logging
from collections.abc import Mapping
from typing import Any

from core_engine.plugin import ConfigError
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from engine_gguf.generation import end_ids, token_id
from engine_gguf.metadata import Metadata
from engine_gguf.splits import SPLITS

logger = logging.getLogger("core_engine.gguf")

_SPACE = "▁"
_LONGEST_PIECE = 512
"""SentencePiece's own limit."""
_BOS_LINE = "{% if true %}{{ bos_token }}{% endif %}\n"
"""A block swallows the line's end, and leaves the template at the start of a line."""
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_REMEDY = "name the model's own tokenizer with `tokenizer` (--tokenizer), as a hub name or a folder"


def read_tokenizer(metadata: Metadata, options: Mapping[str, Any]) -> Any:
    keys = metadata.under("tokenizer.ggml.")
    if (kind := keys.text("model", None)) not in ("gpt2", "llama", "gemma4"):
        raise keys.unsupported("model", _REMEDY)
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(keys.strings("tokens"))]
    types = keys.numbers("token_type", [TokenType.NORMAL] * len(tokens), count=len(tokens))
    ends = set(end_ids(keys, tokens))
    ids = {name: index for name in _NAMED if (index := token_id(keys, name, len(tokens))) is not None}
    # The converter pads a vocabulary to the embedding's size.
    count = 1 + max([*ends, *ids.values(), *(i for i, one in enumerate(types) if one != TokenType.UNUSED)], default=0)
    vocabulary = {token: index for index, token in enumerate(tokens[:count])}
    if len(vocabulary) < count:
        raise keys.invalid("tokens", "a list in which no token comes twice")
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    controls = {token for token, index in vocabulary.items() if index in ends or types[index] in special}

    try:
        if kind == "gpt2":
            backend, bos = _byte_level(keys, vocabulary)
        else:
            backend, bos = _sentencepiece(keys, vocabulary, controls, len(tokens), ids.get("unknown")), True
        backend.add_tokens(
            [
                AddedToken(token, special=token in controls, normalized=False, rstrip=_strips(metadata, token))
                for token, index in vocabulary.items()
                if token in controls or types[index] == TokenType.USER_DEFINED
            ]
        )
    except ConfigError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ConfigError(f"cannot use the vocabulary of '{keys.source}': {error!s:.200}\n  fix: {_REMEDY}") from error
    # Gemma 4 needs its BOS, and early files say that it does not.
    wanted = {"bos": keys.flag("add_bos_token", bos) or kind == "gemma4", "eos": keys.flag("add_eos_token", False)}
    _refuse_the_rest(keys)

    named = {_NAMED[name]: tokens[index] for name, index in ids.items() if index in backend.get_added_tokens_decoder()}
    templates = _templates(metadata, named.get("bos_token") if wanted["bos"] else None)
    settings = named | {"chat_template": templates, "clean_up_tokenization_spaces": False}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **{**settings, **options})
    around = {name: ids[name] for name, is_wanted in wanted.items() if is_wanted and name in ids}
    tokenizer.backend_tokenizer.post_processor = _around(around, tokens)
    tokenizer.name_or_path = metadata.source
    return tokenizer


def _merges(keys: Metadata) -> list[tuple[str, str]]:
    """A pair's first half may itself be a space."""
    return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in keys.strings("merges")]


def _byte_level(keys: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    if "pre" not in keys:
        logger.warning("'%s' does not say how to split text, so its ids may be wrong; %s", keys.source, _REMEDY)
    if (split := SPLITS.get(keys.text("pre", "default"))) is None:
        raise keys.unsupported("pre", _REMEDY)
    keys.only("add_space_prefix", False)
    keys.only("metaspace.prepend_scheme", "never")
    backend = Tokenizer(models.BPE(vocabulary, _merges(keys), ignore_merges=split.whole_words))
    if keys.flag("normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, as_bytes]), decoders.ByteLevel()
    return backend, split.bos


def _sentencepiece(
    keys: Metadata, vocabulary: dict[str, int], controls: set[str], stored: int, unknown: int | None
) -> Tokenizer:
    """Gemma 4's files list the merges, and the others only give each piece a score."""
    is_listed = keys.text("model") == "gemma4"
    merges = _merges(keys) if is_listed else _merges_by_score(vocabulary, keys.numbers("scores", count=stored))
    merges = [pair for pair in merges if pair[0] + pair[1] not in controls]  # or a message could spell one
    unk_token = None if unknown is None else list(vocabulary)[unknown]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unk_token, byte_fallback=True))
    prefixed = keys.flag("add_space_prefix", not is_listed)
    keys.skip("pre", "merges", "metaspace.prepend_scheme")  # llama.cpp follows add_space_prefix alone
    composed = [normalizers.NFC()] * keys.flag("normalizer.nfc", False)
    spelled = [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    backend.normalizer = normalizers.Sequence([*composed, *spelled])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * prefixed])
    return backend


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best piece. Of equals the longer first half goes first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        if len(piece) <= _LONGEST_PIECE
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _strips(metadata: Metadata, token: str) -> bool:
    """Phi-3's added tokens swallow the white space after them. No key says so, and llama.cpp too goes by the name."""
    name = metadata.text("general.name", "").lower()
    return ("phi-3" in name or "phi3" in name) and token not in ("<unk>", "<s>", "<|endoftext|>")


def _around(ids: Mapping[str, int], tokens: list[str]) -> processors.TemplateProcessing:
    def pieces(text: str) -> list[str]:
        return [piece for piece in ("bos", text, "eos") if piece == text or piece in ids]

    special = [{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in ids.items()]
    return processors.TemplateProcessing(single=pieces("$A"), pair=pieces("$A") + pieces("$B"), special_tokens=special)


def _refuse_the_rest(keys: Metadata) -> None:
    additions = (f"add_{name}_token" for name in ("sep", "padding", "unknown", "mask"))
    for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents", *additions):
        keys.only(key, False)
    keys.skip("scores", "suppress_tokens", "token_type_count", "clean_spaces")
    if unread := [key for key in keys.unread() if not key.endswith("_token_id")]:
        raise keys.unsupported(unread[0], _REMEDY)


def _templates(metadata: Metadata, bos: str | None) -> str | dict[str, str] | None:
    """They are only text here. The core renders them in the same sandbox as a folder's."""

    def with_bos(template: str) -> str:
        """llama.cpp adds it to a chat too, so some exporters take it out of the template."""
        is_written = not template or bos is None or bos in template or "bos_token" in template
        return template if is_written else f"{_BOS_LINE}{template}"

    default, others = with_bos(metadata.text("tokenizer.chat_template", "")), metadata.under("tokenizer.chat_template.")
    named = {name: with_bos(others.text(name)) for name in others.unread()}
    return ({"default": default} if default else {}) | named if named else default or None
