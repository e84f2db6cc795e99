"""Cuts a long text where that changes no token, since a tokenizer takes hundreds of times the size of its input."""

import re
from collections.abc import Callable, Iterator

PIECE_CHARACTERS = 2**15
_CONTEXT_CHARACTERS = 256
_TRIES = 4
_BETWEEN_WORDS = re.compile(r"(?<=\w)[ \n\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC FULL STOP}](?=\w)|(?<=\S\n)(?=\w)")


def pieces(text: str, encode: Callable[[str], list[int]]) -> Iterator[str]:
    """A cut stands only if the text around it has the same tokens in two parts. Some texts have no such place."""
    start = 0
    for near in range(PIECE_CHARACTERS, len(text) - PIECE_CHARACTERS, PIECE_CHARACTERS):
        places = _BETWEEN_WORDS.finditer(text, near, near + PIECE_CHARACTERS // 2)
        for _, place in zip(range(_TRIES), places, strict=False):
            cut = place.start()
            before, after = text[cut - _CONTEXT_CHARACTERS : cut], text[cut : cut + _CONTEXT_CHARACTERS]
            if encode(before) + encode(after) == encode(before + after):
                yield text[start:cut]
                start = cut
                break
    yield text[start:]
