"""Checks a request's images against the limits, runs the processor, and finds their rows in the prompt."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from core_engine.config.args import EngineArgs
from core_engine.contracts.errors import RequestError
from core_engine.contracts.model.vision import ProcessedImage, Vision
from core_engine.engine.images.pictures import Picture
from core_engine.engine.images.placed import PlacedImage
from core_engine.loaders.files import first_line

_LARGEST_IMAGES_IN_A_REQUEST = 4
DECODED_AT_ONCE = 4
"""A small file may take hundreds of MB while it is decoded, and a server has many threads."""


@dataclass(frozen=True)
class ReadImage:
    picture: Picture
    key: bytes
    text: str
    """It takes the marker's place."""
    length: int
    positions: Any


class ImageReader:
    """Any thread may call it."""

    def __init__(self, vision: Vision, longest_span: int, tokenizer: Any, args: EngineArgs, max_model_len: int) -> None:
        self.marker: str = tokenizer.convert_ids_to_tokens(vision.marker_id)
        self._vision, self._tokenizer, self._args, self._max_model_len = vision, tokenizer, args, max_model_len
        self._longest_span = longest_span
        self._lock, self._decoding = threading.Lock(), threading.Semaphore(DECODED_AT_ONCE)
        self._recent: OrderedDict[bytes, ProcessedImage] = OrderedDict()
        self._recent_bytes = 0

    def read(self, given: Sequence[Any], salt: str) -> list[ReadImage]:
        if all(isinstance(one, ReadImage) for one in given):  # a conversation's, read to count its tokens
            return list(given)
        images, tokens = [], 0
        for number, picture in enumerate(self.within_limits(given), 1):
            with _naming(number), self._decoding:
                key = hashlib.sha256(picture.digest + ascii(salt).encode()).digest()
                processed = self._processed(picture, key)
            length = list(processed.text).count(self._vision.token_id)
            if (tokens := tokens + length) >= self._max_model_len:
                raise RequestError(
                    f"the images up to number {number} take {tokens} tokens, and max_model_len is "
                    f"{self._max_model_len}; send fewer or smaller ones, or start with a larger max_model_len"
                )
            images.append(ReadImage(picture, key, self._spelled(processed.text), length, processed.positions))
        return images

    def in_text(self, text: str, images: Sequence[ReadImage]) -> str:
        """Before tokenizing, as what an image ends with may join the text after it."""
        first, *others = text.split(self.marker)
        self._check_markers(len(others), images)
        return first + "".join(image.text + after for image, after in zip(images, others, strict=True))

    def in_ids(self, ids: list[int], images: Sequence[ReadImage]) -> list[int]:
        """Ids that a processor has already given their rows stay as they are."""
        if ids.count(self._vision.token_id) == sum(image.length for image in images):
            return ids
        self._check_markers(ids.count(self._vision.marker_id), images)
        each = (self._tokenizer.encode(image.text, add_special_tokens=False, verbose=False) for image in images)
        return [new for id in ids for new in (next(each) if id == self._vision.marker_id else [id])]

    def place(self, ids: list[int], images: Sequence[ReadImage]) -> tuple[PlacedImage, ...]:
        places = np.flatnonzero(np.array(ids) == self._vision.token_id).astype(np.int32)
        if len(places) != (needed := sum(image.length for image in images)):
            raise RequestError(
                f"the images take {needed} tokens, and the prompt has {len(places)} of "
                f"{self._spelled([self._vision.token_id])}; write only one {self.marker} for each image, and let "
                "truncate_prompt_tokens cut none off"
            )
        placed, shift = [], 0
        for image in images:
            own, places, positions = places[: image.length], places[image.length :], None
            if 0 < self._longest_span <= own[-1] - own[0]:  # no step could hold it
                raise RequestError(f"an image's rows must lie within {self._longest_span} tokens; keep them together")
            if image.positions is not None:
                positions = (image.positions + own[0] + shift).astype(np.int32)
                shift += int(image.positions.max()) + 1 - image.length
            placed.append(
                PlacedImage(
                    key=image.key,
                    places=own,
                    inputs=partial(self._inputs, image.picture, image.key),
                    cached_inputs=partial(self._cached_inputs, image.key),
                    positions=positions,
                    rope_shift=shift,
                )
            )
        return tuple(placed)

    def within_limits(self, given: Sequence[Any]) -> list[Picture]:
        """Only headers are read."""
        if len(given) > self._args.max_images:
            raise RequestError(
                f"there are {len(given)} images, and the limit is {self._args.max_images}; "
                "send fewer, or start with a higher limit_mm_per_prompt"
            )
        pictures, limit = [], self._args.max_image_pixels
        for number, one in enumerate(given, 1):
            with _naming(number):
                pictures.append(picture := one if isinstance(one, Picture) else Picture(one))
                if picture.width * picture.height > limit:
                    raise RequestError(
                        f"it has {picture.width} x {picture.height} pixels, and the limit is {limit:,}; "
                        "scale it down, or start with a higher max_image_pixels"
                    )
        if (total := sum(one.width * one.height for one in pictures)) > _LARGEST_IMAGES_IN_A_REQUEST * limit:
            raise RequestError(
                f"the images have {total:,} pixels together, and the limit is "
                f"{_LARGEST_IMAGES_IN_A_REQUEST * limit:,}; scale them down, or start with a higher max_image_pixels"
            )
        return pictures

    def _check_markers(self, count: int, images: Sequence[ReadImage]) -> None:
        if count != len(images):
            raise RequestError(
                f"the prompt has {count} of {self.marker} for {len(images)} images; write one where each image goes, "
                "or use a chat template that does"
            )

    def _spelled(self, pieces: Sequence[int | str]) -> str:
        spelling = {id: self._tokenizer.convert_ids_to_tokens(id) for id in set(pieces) if isinstance(id, int)}
        return "".join(piece if isinstance(piece, str) else spelling[piece] for piece in pieces)

    def _inputs(self, picture: Picture, key: bytes) -> Mapping[str, Any]:
        with self._decoding:
            return self._processed(picture, key).inputs

    def _cached_inputs(self, key: bytes) -> Mapping[str, Any] | None:
        return processed.inputs if (processed := self._cached(key)) else None

    def _cached(self, key: bytes) -> ProcessedImage | None:
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
            return self._recent.get(key)

    def _processed(self, picture: Picture, key: bytes) -> ProcessedImage:
        if cached := self._cached(key):
            return cached
        pixels = picture.pixels()
        try:
            processed = self._vision.process(pixels)
        except (ValueError, ZeroDivisionError) as error:
            raise RequestError(
                f"the model's processor cannot take its {pixels.width} x {pixels.height} pixels "
                f"({first_line(error)}); crop or pad it to a more usual shape"
            ) from error
        with self._lock:
            if self._recent.setdefault(key, processed) is processed:
                self._recent_bytes += _size(processed)
            while self._recent_bytes > self._args.mm_processor_cache_gb * 2**30:
                self._recent_bytes -= _size(self._recent.popitem(last=False)[1])
        return processed


def _size(image: ProcessedImage) -> int:
    return sum(array.nbytes for array in image.inputs.values())


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"image {number}: {error}") from error
