"""Mistral 3, with Pixtral's tower: a token after each line of an image's rows."""

from functools import partial
from typing import Any

from core_engine.plugin import ArchitectureSpec, ProcessedImage, Vision, usual


def vision(spec: ArchitectureSpec) -> Vision | None:
    config, settings = spec.config, spec.processor
    if not settings or config.model_type != "mistral3":
        return None
    side = config.vision_config.patch_size * config.spatial_merge_size
    processor = usual.image_processor(spec, "PixtralImageProcessorPil", patch_size={"height": side, "width": side})
    ends = settings.get("image_break_token", "[IMG_BREAK]"), settings.get("image_end_token", "[IMG_END]")
    return Vision(
        marker_id=config.image_token_id,
        token_id=config.image_token_id,
        process=partial(_process, processor, side, config.image_token_id, *ends),
        modules=("vision_tower", "multi_modal_projector"),
        encode=usual.image_features,
    )


def _process(processor: Any, side: int, row: int, line_end: str, image_end: str, image: Any) -> ProcessedImage:
    inputs = dict(processor(image, return_tensors="np"))
    height, width = inputs["image_sizes"][0] // side
    lines = [*[row] * width, line_end] * height
    return ProcessedImage(text=[*lines[:-1], image_end], inputs=inputs)
