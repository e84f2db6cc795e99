"""Holds a tokenizer that transformers converted from tokenizer.model to SentencePiece's own reading of that file."""

from pathlib import Path
from typing import Any

from core_engine.contracts.errors import ConfigError

_SAMPLE = "Hello world, it's 2024.\n\nThe quick brown fox: é 世界"


def follow_sentencepiece(tokenizer: Any, file: Path, *, legacy: bool) -> None:
    """`legacy` puts the leading space after each special token too."""
    from sentencepiece import SentencePieceProcessor
    from tokenizers import decoders, normalizers, pre_tokenizers

    try:
        original = SentencePieceProcessor(model_file=str(file))
    except (OSError, RuntimeError):
        return  # tiktoken's files have this name too
    backend = tokenizer.backend_tokenizer
    if backend.pre_tokenizer is None and original.encode("a", out_type=str)[0].startswith("▁"):
        # transformers 5.17 leaves out the space that SentencePiece puts before a text.
        if legacy:
            backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Prepend("▁")])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Strip(" ", left=1)])
    if backend.encode(_SAMPLE, add_special_tokens=False).ids != original.encode(_SAMPLE):
        raise ConfigError(
            f"transformers' conversion of {file} gives other ids than SentencePiece does\n"
            "  fix: upgrade transformers, or name a model or folder that has its tokenizer.json with `tokenizer`"
        )
