"""Puts images' rows into a step. Only steps that have any make these calls, so text pays nothing for them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from core_engine.contracts.model.vision import Vision
from core_engine.model.builder import Builder
from core_engine.model.parts.rope import aim_at_images
from core_engine.model.program import Buffer


class StepImages(NamedTuple):
    """On the device."""

    rows: Tensor
    embeddings: Tensor
    """[1 + added layers, rows, width]."""
    positions: Tensor | None


ImageCall = Callable[[StepImages], None]


def embed(build: Builder, vision: Vision, residual: Buffer) -> ImageCall:
    """It follows the tokens' embedding, and comes before every other use of the inputs."""
    inputs, tables, first_spare = build.inputs, build.rope_tables, build.setup.max_model_len

    def call(images: StepImages) -> None:
        residual.whole[images.rows] = images.embeddings[0]
        if vision.looked_up_as is not None:
            inputs.token_ids.whole[images.rows] = vision.looked_up_as
        if images.positions is not None:
            spare = torch.arange(first_spare, first_spare + len(images.rows), device=images.rows.device)
            inputs.positions.whole[images.rows] = spare.int()
            for rope, table in tables.items():
                aim_at_images(rope, table, spare, images.positions)

    return call


def add(index: int, residual: Buffer) -> ImageCall:
    def call(images: StepImages) -> None:
        residual.whole[images.rows] += images.embeddings[index]

    return call
