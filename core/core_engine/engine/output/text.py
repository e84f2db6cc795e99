"""From tokens to text, a token at a time, and up to a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CONTEXT = 8


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._token_texts: dict[int, str] = {}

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

    def _text_of(self, token_ids: Sequence[int]) -> str:
        decoded = self.detokenizer.decode([*self.context, *token_ids], self.skip_special)
        return decoded[len(commonprefix([decoded, self.context_text])) :]


def find_stop(text: str, checked: int, stops: Sequence[str], start: int = 0) -> tuple[int, str] | None:
    """The first stop string from `start` on that ends after the first `checked` characters, and where it starts."""
    found = [(text.find(stop, max(start, checked - len(stop) + 1)), stop) for stop in stops]
    return min((match for match in found if match[0] >= 0), default=None)


def before_possible_stop(text: str, stops: Sequence[str]) -> str:
    """The text, less an ending that could yet become a stop string."""
    end = len(text)
    for stop in stops:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1), end)
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1, end)
        if start >= 0:
            end = start
    return text[:end]
