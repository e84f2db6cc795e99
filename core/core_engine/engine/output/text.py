"""From tokens to text, a token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CONTEXT = 8
_MOST_PENDING = 16
_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._token_texts: dict[int, str] = {}
        self._silent: dict[tuple[int, bool], bool] = {}

    def decode(self, token_ids: list[int], skip_special: bool) -> str:
        return str(
            self._tokenizer.decode(token_ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)
        )

    def token_text(self, token_id: int) -> str:
        """One token as it reads inside a text, with its leading space."""
        if token_id not in self._token_texts:
            before = self.decode(self._anchor, False)
            self._token_texts[token_id] = self.decode([*self._anchor, token_id], False).removeprefix(before)
        return self._token_texts[token_id]

    def is_silent(self, token_id: int, skip_special: bool) -> bool:
        """Whether a text is the same without it."""
        if (key := (token_id, skip_special)) not in self._silent:
            around = self.decode([*self._anchor, token_id, *self._anchor], skip_special)
            self._silent[key] = bool(self._anchor) and around == self.decode(self._anchor * 2, skip_special)
        return self._silent[key]


@dataclass(slots=True)
class TextStream:
    """A token's text depends on its neighbours, so each is decoded after the last ones that gave whole characters."""

    detokenizer: Detokenizer
    skip_special: bool
    text: str = ""
    context: tuple[int, ...] = ()
    context_text: str = ""
    pending: tuple[int, ...] = ()

    def follow(self, prompt: list[int]) -> None:
        for count in range(1, _LONGEST_CONTEXT + 1):
            text = self.detokenizer.decode(prompt[-count:], self.skip_special)
            if text and INCOMPLETE not in text:
                self.context, self.context_text = tuple(prompt[-count:]), text
                return

    def add(self, token_id: int) -> None:
        self.pending += (token_id,)
        self.flush(whole_characters=True)
        if self.pending and self.detokenizer.is_silent(token_id, self.skip_special):
            self.pending = self.pending[:-1]
        elif len(self.pending) > _MOST_PENDING:
            self._settle_all_but_the_last_character()

    def add_all(self, token_ids: list[int]) -> None:
        """The text that `add` would give, in one call to the tokenizer unless there are broken characters."""
        if INCOMPLETE in (new := self._text_of(token_ids)):
            for token_id in token_ids:
                self.add(token_id)
        else:
            self.text += new

    def flush(self, *, whole_characters: bool = False) -> None:
        new = self._text_of(self.pending)
        if not new or (whole_characters and new.endswith(INCOMPLETE)):
            return
        self.text += new
        self.context, self.pending = self.pending, ()
        self.context_text = self.detokenizer.decode(list(self.context), self.skip_special)

    def pending_text(self) -> str:
        return self._text_of(self.pending) if self.pending else ""

    def _settle_all_but_the_last_character(self) -> None:
        """Or a run of tokens that never ends on a whole character would be decoded again for each of them."""
        new, last = self._text_of(self.pending), self.pending[-_LONGEST_CHARACTER:]
        ending = self.detokenizer.decode(list(last), self.skip_special)
        if ending.endswith(INCOMPLETE):
            self.text += new.removesuffix(INCOMPLETE)
            self.context, self.context_text, self.pending = (), ending[:-1], last
        else:
            self.text += new
            self.context, self.context_text, self.pending = last, ending, ()

    def _text_of(self, token_ids: Sequence[int]) -> str:
        decoded = self.detokenizer.decode([*self.context, *token_ids], self.skip_special)
        return decoded[len(commonprefix([decoded, self.context_text])) :]
