"""From a caller's text, messages or ids to prompt tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core_engine.config.sampling import token_ids
from core_engine.contracts.errors import RequestError

PromptInput = str | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
MAX_CHARACTERS_PER_TOKEN = 128
"""Text longer than this many characters for each token of the model's length is refused without being tokenized."""


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    cache_salt: str


class Prompts:
    def __init__(self, tokenizer: Any, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def read(self, prompt: PromptInput, *, truncating: bool = False) -> Prompt:
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping):
            raise RequestError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {type(prompt).__name__}')
        if unknown := [key for key in given if key not in _PROMPT_KEYS and given[key] is not None]:
            raise RequestError(f"a prompt has no key {unknown[0]!r}; it takes {', '.join(_PROMPT_KEYS)}")
        text, ids, salt = (given.get(key) for key in _PROMPT_KEYS)
        if not isinstance(text, str | None) or not isinstance(salt, str | None):
            raise RequestError("prompt and cache_salt must be strings")
        if ids is None and text:
            ids = self._encode_prompt(text, add_special_tokens=True, truncating=truncating)
        ids = token_ids("the prompt", [] if ids is None else ids, self._vocab_size)
        if not ids:
            raise RequestError("the prompt is empty; give at least one token")
        return Prompt(text, ids, salt or "")

    def from_chat(self, messages: Messages, *, truncating: bool = False, **options: Any) -> dict[str, Any]:
        text = self.render_chat(messages, **options)
        # The template writes the special tokens that the model expects, BOS included.
        ids = self._encode_prompt(text, add_special_tokens=False, truncating=truncating)
        return {"prompt": text, "prompt_token_ids": ids}

    def render_chat(
        self,
        messages: Messages,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        if chat_template is None and not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template; give one with `chat_template`, or use plain prompts")
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError('messages must be a non-empty list of {"role": ..., "content": ...}')
        conversation = [_plain_message(message, number) for number, message in enumerate(messages, 1)]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    conversation,
                    chat_template=chat_template,
                    tools=tools,
                    add_generation_prompt=add_generation_prompt and not continue_final_message,
                    continue_final_message=continue_final_message,
                    tokenize=False,
                    **(chat_template_kwargs or {}),
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template refused these messages: {error}") from error

    def _encode_prompt(self, text: str, *, add_special_tokens: bool, truncating: bool) -> list[int]:
        if not truncating and len(text) > self._max_model_len * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"the prompt has {len(text)} characters, far more than fit in max_model_len of {self._max_model_len} "
                "tokens; shorten it"
            )
        return self.encode(text, add_special_tokens)


def _plain_message(message: Any, number: int) -> dict[str, Any]:
    """Text models' templates expect content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f'message {number} must be like {{"role": "user", "content": "..."}}')
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    elif isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"the content of message {number} must be a string or a list of text parts")
    return {**message, "content": content}
