"""Tokens as the API shows them: ids, text, bytes and logprobs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from core_engine.contracts.errors import RequestError
from core_engine.engine.output.text import INCOMPLETE, Detokenizer
from core_engine.engine.outputs import Logprob

Position = Mapping[int, Logprob]

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot hold."""


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.detokenizer = Detokenizer(tokenizer)
        self._size = len(tokenizer)
        self._byte_of = {character: byte for byte, character in bytes_to_unicode().items()}

    def decode(self, token_ids: Sequence[int]) -> str:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._size:
            raise RequestError(f"token ids must be from 0 to {self._size - 1}")
        return str(self._tokenizer.decode(token_ids))

    def completion_logprobs(
        self, token_ids: Sequence[int], positions: Sequence[Position | None], *, as_ids: bool
    ) -> dict[str, list[Any]]:
        tokens, logprobs, tops = [], [], []
        for token_id, position in zip(token_ids, positions, strict=True):
            tokens.append(self._text(token_id, position, as_ids))
            logprobs.append(_finite(position[token_id]) if position else None)
            top: dict[str, float] = {}
            for other in _by_rank(position or {}):  # where two tokens read alike, the likelier one is kept
                top.setdefault(self._text(other, position, as_ids), _finite((position or {})[other]))
            tops.append(top or None)
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}

    def chat_logprobs(
        self, token_ids: Sequence[int], positions: Sequence[Position], *, top: int, as_ids: bool
    ) -> dict[str, Any]:
        def entry(token_id: int, position: Position) -> dict[str, Any]:
            encoded = self._bytes(token_id, self._text(token_id, position, as_ids=False))
            text = self._text(token_id, position, as_ids)
            return {"token": text, "logprob": _finite(position[token_id]), "bytes": encoded}

        content = [
            {
                **entry(token_id, position),
                "top_logprobs": [entry(other, position) for other in _by_rank(position)[:top]],
            }
            for token_id, position in zip(token_ids, positions, strict=True)
        ]
        return {"content": content}

    def token_bytes(self, token_id: int) -> bytes:
        return bytes(self._bytes(token_id, self.detokenizer.token_text(token_id)))

    def _text(self, token_id: int, position: Position | None, as_ids: bool) -> str:
        if as_ids:
            return f"token_id:{token_id}"
        text = position[token_id].decoded_token if position else None
        return str(self._tokenizer.decode([token_id])) if text is None else text

    def _bytes(self, token_id: int, text: str) -> list[int]:
        if INCOMPLETE in text:  # a part of a character, whose bytes only the token's own spelling gives
            spelling = self._tokenizer.convert_ids_to_tokens(token_id)
            if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
                return [int(spelling[1:-1], 16)]
            if self._byte_of.keys() >= set(spelling):
                return [self._byte_of[character] for character in spelling]
        return list(text.encode())


def prompt_logprobs(positions: Sequence[Position | None]) -> list[dict[int, Any] | None]:
    """vLLM's field of this name."""
    return [
        {
            token_id: {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token_id, entry in (position or {}).items()
        }
        or None
        for position in positions
    ]


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def _by_rank(position: Position) -> list[int]:
    return sorted(position, key=lambda token_id: position[token_id].rank)
