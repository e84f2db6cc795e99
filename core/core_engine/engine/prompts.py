"""From a caller's text, messages or ids to prompt tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from core_engine.chat.template import ChatPrompt
from core_engine.config.args import EngineArgs
from core_engine.config.model import ModelDescription
from core_engine.config.sampling import token_ids
from core_engine.contracts.errors import RequestError

if TYPE_CHECKING:
    from core_engine.engine.images.placed import PlacedImage
    from core_engine.engine.images.reader import ImageReader, ReadImage

PromptInput = str | Mapping[str, Any]

PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data")
MAX_CHARACTERS_PER_TOKEN = 128
"""Text longer than this many characters for each token of the model's length is refused without being tokenized."""
_USUAL_CHARACTERS_PER_TOKEN = 8
_PIECE_CHARACTERS = 2**14


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    cache_salt: str
    images: Sequence[ReadImage] = field(default=(), kw_only=True)


class Prompts:
    def __init__(self, tokenizer: Any, model: ModelDescription, max_model_len: int, args: EngineArgs) -> None:
        self.tokenizer = tokenizer
        self._vocab_size = model.vocab_size
        self._max_model_len = max_model_len
        self._why_no_images = model.why_no_images
        self._images: ImageReader | None = None
        if model.spec.vision:
            from core_engine.engine.images.reader import ImageReader  # it needs Pillow

            self._images = ImageReader(model.spec.vision, model.spec.longest_span, tokenizer, args, max_model_len)

    @property
    def images(self) -> ImageReader:
        if self._images is None:
            raise RequestError(self._why_no_images)
        return self._images

    def encode(self, prompt: str | ChatPrompt, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, ChatPrompt) and prompt.images:
            raise RequestError("images are read only for generation; send text alone")
        check_unicode(text_of(prompt))
        if isinstance(prompt, str):
            return list(self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False))
        return self.with_special_tokens(prompt.token_ids()) if add_special_tokens else prompt.token_ids()

    def fields(self, prompt: PromptInput) -> tuple[str | None, Any, str]:
        """Its text, its ids as they were given, and its salt."""
        text, ids, salt, pictures = self._all_fields(prompt)
        if pictures:
            raise RequestError("images are read only for generation; send text alone")
        return text, ids, salt

    def _all_fields(self, prompt: PromptInput) -> tuple[str | None, Any, str, Sequence[Any]]:
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping):
            raise RequestError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {type(prompt).__name__}')
        if unknown := [key for key in given if key not in PROMPT_KEYS and given[key] is not None]:
            raise RequestError(f"a prompt has no key {unknown[0]!r}; it takes {', '.join(PROMPT_KEYS)}")
        text, ids, salt, media = (given.get(key) for key in PROMPT_KEYS)
        if not isinstance(text, str | None) or not isinstance(salt, str | None):
            raise RequestError("prompt and cache_salt must be strings; a conversation goes under messages, or to chat")
        return text, ids, salt or "", _images_in(media)

    def read(self, prompt: PromptInput, *, truncating: bool = False) -> Prompt:
        text, ids, salt, pictures = self._all_fields(prompt)
        images = self.images.read(pictures, salt) if pictures else []
        if ids is None and text:
            whole = self.images.in_text(text, images) if images else text
            ids = self._encode_prompt(whole, add_special_tokens=True, truncating=truncating)
        elif ids is not None and images:
            ids = self.images.in_ids(token_ids("the prompt", ids, self._vocab_size), images)
        ids = token_ids("the prompt", [] if ids is None else ids, self._vocab_size)
        if not ids:
            raise RequestError("the prompt is empty; give at least one token")
        return Prompt(text, ids, salt, images=images)

    def place(self, ids: list[int], images: Sequence[ReadImage]) -> tuple[PlacedImage, ...]:
        """In the ids that are to run, after any truncation."""
        return self.images.place(ids, images) if images else ()

    def with_images(self, prompt: ChatPrompt, salt: str) -> tuple[ChatPrompt, list[ReadImage]]:
        """The prompt with its images' tokens written out, and what goes with it as `multi_modal_data`."""
        if not prompt.images:
            return prompt, []
        images = self.images.read(prompt.images, salt)
        return prompt.with_images_written(lambda text: self.images.in_text(text, images)), images

    def from_chat(self, prompt: ChatPrompt, *, truncating: bool = False, salt: str = "") -> dict[str, Any]:
        whole, images = self.with_images(prompt, salt)
        # The template writes the special tokens that the model expects, BOS included.
        ids = self._encode_prompt(whole, add_special_tokens=False, truncating=truncating)
        return {"prompt": prompt.text, "prompt_token_ids": ids, "multi_modal_data": {"image": images}}

    def is_far_too_long(self, text: str) -> bool:
        """In time and memory that follow the model's length, and not the text's."""
        limit, size = self._max_model_len, _PIECE_CHARACTERS
        if len(text) > limit * MAX_CHARACTERS_PER_TOKEN:
            return True
        if len(text) <= max(2 * size, limit * _USUAL_CHARACTERS_PER_TOKEN):
            return False
        check_unicode(text)
        # A cut may add tokens, hence the wide margin. What is within it gets its exact count later.
        counts = (len(self.encode(text[start : start + size], False)) for start in range(0, len(text), size))
        return any(total > 1.25 * limit + 256 for total in accumulate(counts))

    def check_length(self, text: str) -> None:
        if self.is_far_too_long(text):
            raise RequestError(
                f"the prompt has {len(text)} characters, far more than fit in max_model_len of {self._max_model_len} "
                "tokens; shorten it, or set truncate_prompt_tokens"
            )

    def _encode_prompt(self, prompt: str | ChatPrompt, *, add_special_tokens: bool, truncating: bool) -> list[int]:
        if not truncating:
            self.check_length(text_of(prompt))
        return self.encode(prompt, add_special_tokens)

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """With what the tokenizer puts around a text."""
        bare, whole = self.encode("a", False), self.encode("a", True)
        start = whole.index(bare[0])
        return [*whole[:start], *ids, *whole[start + len(bare) :]]


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at character {error.start}") from None


def _images_in(media: Any) -> Sequence[Any]:
    if not isinstance(media, Mapping | None):
        raise RequestError('multi_modal_data must be like {"image": image} or {"image": [first, second]}')
    lists = {
        kind: one if isinstance(one, list | tuple) else [one] for kind, one in (media or {}).items() if one is not None
    }
    if others := [kind for kind, given in lists.items() if given and kind != "image"]:
        raise RequestError(f"multi_modal_data has {others[0]!r}, and only 'image' is read")
    return lists.get("image", ())


def text_of(prompt: str | ChatPrompt) -> str:
    return prompt if isinstance(prompt, str) else prompt.text
