"""Qwen3-VL and Qwen3.5: a row for each group of patches, with a position in time, height and width."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from core_engine.plugin import ArchitectureSpec, ProcessedImage, Rope, Vision, usual

_SECTIONS = {
    "qwen3_vl": (24, 20, 20),
    "qwen3_vl_moe": (24, 20, 20),
    "qwen3_5": (11, 11, 10),
    "qwen3_5_moe": (11, 11, 10),
}
"""By model type, the `mrope_section` of a configuration that states none."""


def vision(spec: ArchitectureSpec) -> Vision | None:
    config = spec.config
    if not spec.processor or config.model_type not in _SECTIONS:
        return None
    return Vision(
        marker_id=config.image_token_id,
        token_id=config.image_token_id,
        process=partial(_process, usual.image_processor(spec, "Qwen2VLImageProcessorPil"), config.image_token_id),
        modules=("visual",),
        encode=usual.image_features,
        added_layers=len(config.vision_config.deepstack_visual_indexes) if "_vl" in config.model_type else 0,
    )


def with_axes(rope: Rope, spec: ArchitectureSpec) -> Rope:
    """The frequencies take turns among the axes, and time gets those that are left."""
    if not spec.processor or spec.config.model_type not in _SECTIONS:
        return rope
    counts = spec.text.rope_parameters.get("mrope_section", _SECTIONS[spec.config.model_type])
    return replace(rope, axes=tuple(i % 3 if i // 3 < counts[i % 3] else 0 for i in range(len(rope.frequencies))))


def _process(processor: Any, token_id: int, image: Any) -> ProcessedImage:
    inputs = dict(processor(image, return_tensors="np"))
    height, width = inputs["image_grid_thw"][0, 1:] // processor.merge_size
    positions = np.indices((1, height, width)).reshape(3, -1)
    return ProcessedImage(text=[token_id] * (height * width), inputs=inputs, positions=positions)
