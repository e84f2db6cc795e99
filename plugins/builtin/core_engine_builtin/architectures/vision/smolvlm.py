"""SmolVLM and Idefics 3: an image's tiles, each after its name, and then the whole of it scaled down."""

from functools import partial
from typing import Any

from core_engine.plugin import ArchitectureSpec, ProcessedImage, Vision, usual

_PROCESSORS = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
_AROUND = "<fake_token_around_image>"


def vision(spec: ArchitectureSpec) -> Vision | None:
    config = spec.config
    if not spec.processor or config.model_type not in _PROCESSORS:
        return None
    side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
    processor = usual.image_processor(spec, _PROCESSORS[config.model_type])
    return Vision(
        marker_id=config.image_token_id,
        token_id=config.image_token_id,
        process=partial(_process, processor, (config.image_token_id,) * side**2),
        modules=("vision_model", "connector"),
        encode=_encode,
    )


def _process(processor: Any, tile: tuple[int, ...], image: Any) -> ProcessedImage:
    output = processor(image, return_tensors="np", return_row_col_info=True)
    [[rows]], [[columns]] = output["rows"], output["cols"]
    text: list[int | str] = []
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            text += [f"{_AROUND}<row_{row}_col_{column}>", *tile]
        text.append("\n" if row < rows else "\n\n")
    # All of one image's tiles have the same size, so there is no padding to mask.
    inputs = {"pixel_values": output["pixel_values"]}
    return ProcessedImage(text=[*text, f"{_AROUND}<global-img>", *tile, _AROUND], inputs=inputs)


def _encode(model: Any, *, pixel_values: Any) -> list[Any]:
    """Tile by tile, which stays in a processor's caches and bounds the memory."""
    import torch

    return [torch.cat([usual.image_features(model, pixel_values=tile)[0] for tile in pixel_values.split(1, dim=1)])]
