"""Where each token begins in a completion's text. A token that has no text there points at what follows it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from core_engine.engine.text import INCOMPLETE, TextStream
from core_engine.server.vocabulary import Vocabulary


class Offsets:
    """Decodes tokens again as the engine did, and notes how far the text had come before each."""

    def __init__(self, vocabulary: Vocabulary, *, skip_special: bool, after: list[int], start: int = 0) -> None:
        self._vocabulary = vocabulary
        self._stream = TextStream(vocabulary.detokenizer, skip_special)
        self._stream.follow(after)
        self._start = self._last = start

    def of(self, token_ids: Sequence[int], *, text_length: int | None = None) -> list[int]:
        """`text_length` is known at the end, where a stop may have cut the text short."""
        offsets = []
        for token_id in token_ids:
            pending = self._stream.pending_text()
            if self._vocabulary.continues_a_character(token_id):
                pending = pending.rstrip(INCOMPLETE)
            offset = self._start + len(self._stream.text) + len(pending)
            self._last = max(self._last, offset if text_length is None else min(offset, text_length))
            offsets.append(self._last)
            self._stream.add(token_id)
        return offsets


def offsets_in_decoded(vocabulary: Vocabulary, token_ids: list[int], text: str) -> list[int]:
    """For a prompt that was given as ids."""
    pieces = [vocabulary.detokenizer.token_text(token_id) for token_id in token_ids]
    if "".join(pieces) == text:  # as most are, and far quicker for the long prompts of an evaluation
        return list(accumulate(map(len, pieces[:-1]), initial=0))
    return Offsets(vocabulary, skip_special=False, after=[]).of(token_ids, text_length=len(text))


def offsets_in_source(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    """For a prompt that was given as text, which decoding might not give back."""
    encoding = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    offsets, reached = [], 0
    for start, end in encoding["offset_mapping"]:
        offsets.append(min(start, reached) if end else reached)  # some leave out a token's leading space
        reached = max(reached, end)
    return offsets
