"""Gemma 3 and 4: an image's rows between two tokens, in one span."""

from functools import partial
from typing import Any

from core_engine.plugin import ArchitectureSpec, ConfigError, ProcessedImage, Vision, usual


def gemma3(spec: ArchitectureSpec) -> dict[str, Any]:
    """Fields of the `ModelSpec`."""
    if not spec.processor:
        return {}
    config, processor = spec.config, usual.image_processor(spec, "Gemma3ImageProcessorPil")
    if processor.do_pan_and_scan:
        raise ConfigError('pan and scan is not implemented\n  fix: mm_processor_kwargs={"do_pan_and_scan": false}')
    rows = [config.image_token_id] * config.mm_tokens_per_image
    vision = Vision(
        marker_id=config.boi_token_id,
        token_id=config.image_token_id,
        process=partial(_process_3, processor, ("\n\n", config.boi_token_id, *rows, config.eoi_token_id, "\n\n")),
        modules=("vision_tower", "multi_modal_projector"),
        encode=usual.image_features,
    )
    return {"vision": vision, "longest_span": len(rows)}


def gemma4(spec: ArchitectureSpec) -> dict[str, Any]:
    """Fields of the `ModelSpec`."""
    if not spec.processor:
        return {}
    config, processor = spec.config, usual.image_processor(spec, "Gemma4ImageProcessorPil")
    modules: tuple[str, ...] = ("vision_tower", "embed_vision")
    if config.model_type == "gemma4_unified":  # it has no tower, and takes the patches of one row as one large patch
        size, modules = processor.patch_size * processor.pooling_kernel_size, ("embed_vision",)
        processor = usual.image_processor(spec, "Gemma4ImageProcessorPil", patch_size=size, pooling_kernel_size=1)
        if gemma4_sees_ahead(spec, "sliding_attention") and processor.max_soft_tokens > spec.text.sliding_window:
            raise ConfigError(  # transformers lifts the window within an image, for this model alone
                f"images of {processor.max_soft_tokens} tokens are longer than the model's window of "
                f'{spec.text.sliding_window}\n  fix: mm_processor_kwargs={{"max_soft_tokens": 560}}, or fewer'
            )
    vision = Vision(
        marker_id=config.image_token_id,
        token_id=config.image_token_id,
        process=partial(_process_4, processor, config.boi_token_id, config.image_token_id, config.eoi_token_id),
        modules=modules,
        encode=usual.image_features,
        looked_up_as=spec.text.pad_token_id,
    )
    has_spans = spec.text.use_bidirectional_attention == "vision"
    return {"vision": vision, "longest_span": processor.max_soft_tokens if has_spans else 0}


def gemma4_sees_ahead(spec: ArchitectureSpec, layer_type: str) -> bool:
    if not spec.processor or spec.text.use_bidirectional_attention != "vision":
        return False
    return layer_type == "sliding_attention" or spec.config.model_type == "gemma4_unified"


def _process_3(processor: Any, text: tuple[int | str, ...], image: Any) -> ProcessedImage:
    return ProcessedImage(text=text, inputs={"pixel_values": processor(image, return_tensors="np")["pixel_values"]})


def _process_4(processor: Any, begin: int, row: int, end: int, image: Any) -> ProcessedImage:
    inputs = dict(processor(image, return_tensors="np"))
    return ProcessedImage(text=[begin, *[row] * inputs.pop("num_soft_tokens_per_image")[0], end], inputs=inputs)
