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
        encode=partial(_encode, side),
    )


def _process(processor: Any, side: int, row: int, line_end: str, image_end: str, image: Any) -> ProcessedImage:
    inputs = dict(processor(image, return_tensors="np"))
    height, width = inputs["image_sizes"][0] // side
    lines: list[int | str] = [*[row] * width, line_end] * height
    return ProcessedImage(text=[*lines[:-1], image_end], inputs=inputs)


def _encode(side: int, model: Any, *, pixel_values: Any, image_sizes: Any) -> list[Any]:
    if pixel_values.shape[2:] != (side, side):
        return usual.image_features(model, pixel_values=pixel_values, image_sizes=image_sizes)
    # transformers squeezes a single row away, so the image goes in twice.
    [both] = usual.image_features(model, pixel_values=pixel_values[[0, 0]], image_sizes=image_sizes[[0, 0]])
    return [both[:1]]
