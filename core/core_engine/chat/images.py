"""Images in messages. Until a template is rendered, a secret number holds each one's place in the text."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from core_engine.contracts.errors import RequestError

_SECRET = str(10**29 + secrets.randbelow(9 * 10**29))
PLACE = re.compile(rf"({_SECRET}\d{{18}})")
_PLACE_IN_TEXT = re.compile(rf"\n?{PLACE.pattern}\n?")  # parts were joined with line breaks
_SOURCES = {"image_url": ("image_url",), "image_pil": ("image_pil",), "image": ("image", "url", "path")}
"""By a part's type, as OpenAI, vLLM and transformers write it: the keys that may hold its image."""
_DETAILS = ("auto", "low", "high", "original", None)


@dataclass(frozen=True)
class LowDetail:
    """An image that is to be scaled down first, as OpenAI's API does."""

    image: Any


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] in _SOURCES


def place_of(message: int, part: int) -> str:
    return f"{_SECRET}{message:09}{part:09}"


def images_by_place(messages: Any) -> dict[str, Any]:
    """Of messages that `plain_messages` takes."""
    return {
        place_of(number, index): _source(part, number)
        for number, message in enumerate(messages, 1)
        if isinstance(message.get("content"), list)
        for index, part in enumerate(message["content"])
        if is_image(part)
    }


def _source(part: Mapping[str, Any], number: int) -> Any:
    keys = _SOURCES[part["type"]]
    image: Any = next((part[key] for key in keys if part.get(key) is not None), None)
    detail = part.get("detail")
    if isinstance(image, Mapping):
        image, detail = image.get("url"), image.get("detail")
    if image is None:
        raise RequestError(f"an image part of message {number} has no image; give it under {keys[0]!r}")
    if detail not in _DETAILS:
        raise RequestError(f"an image's detail must be auto, low, high or original, not {detail!r:.40}")
    return LowDetail(image) if detail == "low" else image


def places_in(message: Mapping[str, Any]) -> list[str]:
    return PLACE.findall(message["content"] or "")


def as_parts(text: str) -> list[dict[str, str]]:
    """As the templates of vision-language models take content."""
    pieces = _PLACE_IN_TEXT.split(text)
    parts = [{"type": "image"} if n % 2 else {"type": "text", "text": piece} for n, piece in enumerate(pieces)]
    return parts if len(parts) == 1 else [part for part in parts if part.get("text") != ""]


def without_images(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": _PLACE_IN_TEXT.sub("\n", message["content"]).strip("\n")}


def after_the_results(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tools' images in the user's turn that follows, for a template that takes them nowhere else."""
    arranged = []
    for _, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if run[0]["role"] == "tool" and (places := [place for one in run for place in places_in(one)]):
            run = [*map(without_images, run), {"role": "user", "content": "\n".join(places)}]
        arranged += run
    return arranged
