"""Tells a replica's workers which images to encode, where their rows go, and which to let go of."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from core_engine.contracts.model.spec import ModelSpec
from core_engine.contracts.model.vision import Vision
from core_engine.contracts.step import ImageRows, Step
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.images.inputs import ByKey, TowerInputs
from core_engine.engine.images.placed import PlacedImage
from core_engine.engine.scheduling.job import Chunk, Plan

HELD_NUMBERS = 2**26
"""Of embeddings, on each worker's host: 256 MiB in float32. A step's own images are held even if they are more."""


class HeldImages:
    def __init__(self, spec: ModelSpec, vision: Vision) -> None:
        self.encoded = 0
        self.inputs = TowerInputs()
        self._most_rows = HELD_NUMBERS // (spec.width * (1 + vision.added_layers))
        self._lengths: OrderedDict[bytes, int] = OrderedDict()
        """Least recently used first."""
        self._dropped: list[bytes] = []

    def ready(self, sequence: Sequence, count: int) -> bool:
        """Whether a step can encode the images that its next `count` tokens need."""
        shown = _shown(sequence, sequence.computed, sequence.computed + count)
        return self.inputs.gather(sequence, [image for image, _, _ in shown if image.key not in self._lengths])

    def add_to(self, step: Step, plan: Plan) -> Step:
        chunks = [chunk for chunk in plan.chunks if chunk.sequence.images]
        inputs = self.inputs.take([chunk.sequence for chunk in chunks])
        if not chunks:
            return step
        images = [rows for chunk in chunks for rows in self._rows(chunk, inputs)]
        in_use = {image.key for image in images}
        while in_use and sum(self._lengths.values()) > self._most_rows and next(iter(self._lengths)) not in in_use:
            self._dropped.append(self._lengths.popitem(last=False)[0])
        dropped, self._dropped = self._dropped, []
        positions = step.positions.copy()
        for chunk in chunks:
            own, shift = positions[chunk.first_row : chunk.first_row + len(chunk.token_ids)], 0
            for image in chunk.sequence.images:
                own[max(0, image.span.stop - chunk.start) :] += image.rope_shift - shift
                shift = image.rope_shift
        return replace(step, images=images, dropped_images=dropped, rope_positions=positions)

    def clear(self) -> None:
        self._dropped += self._lengths
        self._lengths.clear()
        self.inputs.clear()

    def forget(self, sequence: Sequence) -> None:
        """Its images may be what failed it, so the next request that has them encodes them again."""
        self._dropped += [image.key for image in sequence.images if self._lengths.pop(image.key, None)]

    def _rows(self, chunk: Chunk, inputs: ByKey) -> list[ImageRows]:
        found = []
        for image, first, stop in _shown(chunk.sequence, chunk.start, chunk.stop):
            is_new = image.key not in self._lengths
            self.encoded += is_new
            self._lengths[image.key] = len(image.places)
            self._lengths.move_to_end(image.key)
            found.append(
                ImageRows(
                    key=image.key,
                    inputs=inputs[image.key] if is_new else None,
                    length=len(image.places),
                    first=first,
                    rows=image.places[first:stop] + (chunk.first_row - chunk.start),
                    positions=None if image.positions is None else image.positions[:, first:stop],
                )
            )
        return found


def _shown(sequence: Sequence, start: int, stop: int) -> Iterator[tuple[PlacedImage, int, int]]:
    """The images that have rows among these tokens, and from which of their rows to which."""
    for image in sequence.images:
        if image.places[-1] >= start:
            first, end = np.searchsorted(image.places, (start, stop)).tolist()
            if first < end:
                yield image, first, end
