"""Where each token begins in a completion's text. A token that has no text there points at what follows it."""

import codecs
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from core_engine.engine.output.text import INCOMPLETE, TextStream
from core_engine.server.vocabulary import Vocabulary


class Offsets:
    """Decodes tokens again as the engine did, and notes how far the text had come before each."""

    def __init__(self, vocabulary: Vocabulary, *, skip_special: bool, after: list[int], start: int = 0) -> None:
        self._vocabulary = vocabulary
        self._stream = TextStream(vocabulary.detokenizer, skip_special)
        self._stream.follow(after)
        self._start = self._last = start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            pending = self._stream.pending_text()
            if self._continues_a_character(self._vocabulary.token_bytes(token_id)):
                pending = pending.rstrip(INCOMPLETE)
            self._last = max(self._last, self._start + len(self._stream.text) + len(pending))
            offsets.append(self._last)
            self._stream.add(token_id)
        return offsets

    def _continues_a_character(self, spelling: bytes) -> bool:
        """Reads the bytes. One that fits no begun character becomes a replacement character of its own."""
        begun, _ = self._utf8.getstate()
        self._utf8.decode(spelling)
        return bool(begun and spelling) and len((begun + spelling[:1]).decode(errors="replace")) == 1


def offsets_in_decoded(vocabulary: Vocabulary, token_ids: list[int], text: str) -> list[int]:
    """For a prompt that was given as ids."""
    pieces = [vocabulary.detokenizer.token_text(token_id) for token_id in token_ids]
    if "".join(pieces) == text:  # as most are, and far quicker for the long prompts of an evaluation
        return list(accumulate(map(len, pieces[:-1]), initial=0))
    return [min(offset, len(text)) for offset in Offsets(vocabulary, skip_special=False, after=[]).of(token_ids)]


def offsets_in_source(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    """For a prompt that was given as text, which decoding might not give back."""
    encoding = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    offsets, reached = [], 0
    for start, end in encoding["offset_mapping"]:
        offsets.append(min(start, reached) if end else reached)  # some leave out a token's leading space
        reached = max(reached, end)
    return offsets
