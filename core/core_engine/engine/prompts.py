"""From a caller's text, messages or ids to prompt tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from core_engine.chat.template import ChatPrompt
from core_engine.config.sampling import token_ids
from core_engine.contracts.errors import RequestError

PromptInput = str | Mapping[str, Any]

PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
MAX_CHARACTERS_PER_TOKEN = 128
"""Text longer than this many characters for each token of the model's length is refused without being tokenized."""


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    cache_salt: str


class Prompts:
    def __init__(self, tokenizer: Any, vocab_size: int, max_model_len: int) -> None:
        self.tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def encode(self, prompt: str | ChatPrompt, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text_of(prompt))
        if isinstance(prompt, str):
            return list(self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False))
        return self._with_special_tokens(prompt.token_ids()) if add_special_tokens else prompt.token_ids()

    def fields(self, prompt: PromptInput) -> tuple[str | None, Any, str]:
        """Its text, its ids as they were given, and its salt."""
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping):
            raise RequestError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {type(prompt).__name__}')
        if unknown := [key for key in given if key not in PROMPT_KEYS and given[key] is not None]:
            raise RequestError(f"a prompt has no key {unknown[0]!r}; it takes {', '.join(PROMPT_KEYS)}")
        text, ids, salt = (given.get(key) for key in PROMPT_KEYS)
        if not isinstance(text, str | None) or not isinstance(salt, str | None):
            raise RequestError("prompt and cache_salt must be strings; a conversation goes under messages, or to chat")
        return text, ids, salt or ""

    def read(self, prompt: PromptInput, *, truncating: bool = False) -> Prompt:
        text, ids, salt = self.fields(prompt)
        if ids is None and text:
            ids = self._encode_prompt(text, add_special_tokens=True, truncating=truncating)
        ids = token_ids("the prompt", [] if ids is None else ids, self._vocab_size)
        if not ids:
            raise RequestError("the prompt is empty; give at least one token")
        return Prompt(text, ids, salt)

    def from_chat(self, prompt: ChatPrompt, *, truncating: bool = False) -> dict[str, Any]:
        # The template writes the special tokens that the model expects, BOS included.
        ids = self._encode_prompt(prompt, add_special_tokens=False, truncating=truncating)
        return {"prompt": prompt.text, "prompt_token_ids": ids}

    def check_characters(self, length: int) -> None:
        if length > self._max_model_len * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"the prompt has {length} characters, far more than fit in max_model_len of {self._max_model_len} "
                "tokens; shorten it, or set truncate_prompt_tokens"
            )

    def _encode_prompt(self, prompt: str | ChatPrompt, *, add_special_tokens: bool, truncating: bool) -> list[int]:
        if not truncating:
            self.check_characters(len(text_of(prompt)))
        return self.encode(prompt, add_special_tokens)

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """With what the tokenizer puts around a text."""
        bare, whole = self.encode("a", False), self.encode("a", True)
        start = whole.index(bare[0])
        return [*whole[:start], *ids, *whole[start + len(bare) :]]


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at character {error.start}") from None


def text_of(prompt: str | ChatPrompt) -> str:
    return prompt if isinstance(prompt, str) else prompt.text
