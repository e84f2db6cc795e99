"""Encodes a step's images, and holds their embeddings on the host until a step drops them."""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core_engine.contracts.model.vision import Vision
from core_engine.contracts.step import ImageRows, Step
from core_engine.loaders.files import first_line
from core_engine.model.operations import Operations
from core_engine.model.parts.images import StepImages
from core_engine.model.tower import Tower
from core_engine.runner.transfers import Transfers

logger = logging.getLogger(__name__)

_LARGE_SIDE = 4096
"""Processors scale a square of this side to the most that they give."""


class ImageEmbeddings:
    def __init__(self, vision: Vision, width: int, config: Any, operations: Operations, transfers: Transfers) -> None:
        self._vision, self._width, self._transfers = vision, width, transfers
        self._dtype = operations.weights.activation_dtype
        self._tower = Tower(vision, config, operations)
        self._held: dict[bytes, Tensor] = {}

    def update(self, step: Step) -> dict[bytes, str]:
        """Gives the errors. One image, perhaps too large for the device, must not end other requests."""
        for key in step.dropped_images:
            self._held.pop(key, None)  # or it went with the weights
        errors = {}
        for image in step.images:
            if image.inputs is not None:
                try:
                    self._held[image.key] = self._encoded(image)
                except Exception as error:
                    logger.exception("an image could not be encoded")
                    errors[image.key] = f"{type(error).__name__}: {first_line(error)}"
                    self._held[image.key] = torch.tensor(math.nan, dtype=self._dtype).expand(self._shape(image))
        return errors

    def of(self, step: Step) -> StepImages:
        parts = [self._held[image.key][:, image.first : image.first + len(image.rows)] for image in step.images]
        positions = [image.positions for image in step.images if image.positions is not None]
        return StepImages(
            rows=self._transfers.upload(np.concatenate([image.rows for image in step.images])).long(),
            embeddings=torch.cat(parts, dim=1).to(self._transfers.device),
            positions=self._transfers.upload(np.concatenate(positions, axis=1)).long() if positions else None,
        )

    def encode_the_largest(self) -> None:
        """So that the cache leaves the tower the memory that it needs."""
        from PIL import Image

        self._tower.encode(self._vision.process(Image.new("RGB", (_LARGE_SIDE, _LARGE_SIDE))).inputs)

    def _shape(self, image: ImageRows) -> tuple[int, int, int]:
        return 1 + self._vision.added_layers, image.length, self._width

    def _encoded(self, image: ImageRows) -> Tensor:
        embeddings = self._tower.encode(image.inputs or {})
        if embeddings.shape != self._shape(image):
            raise ValueError(
                f"the tower gave {list(embeddings.shape)} and the processor's settings call for "
                f"{list(self._shape(image))}; make them agree with config.json"
            )
        return embeddings.cpu()
