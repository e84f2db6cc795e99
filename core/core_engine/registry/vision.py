"""Whether a model is to read images, and if not, why."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from core_engine.config.args import EngineArgs
from core_engine.contracts.loader import Loader


def processor_settings(args: EngineArgs, loader: Loader, config: Any) -> tuple[Mapping[str, Any] | None, str]:
    """What the architecture is given, and what an image is told if that describes no vision."""
    if getattr(config, "vision_config", None) is None:
        return None, f"this model ('{config.model_type}') reads only text; use a vision-language model"
    if not args.max_images:
        return None, "the engine was started for text alone; leave out language_model_only and limit_mm_per_prompt"
    if (stored := loader.processor()) is None:
        return None, f"'{loader.spec.source}' has no preprocessor_config.json; copy it from the model that it came from"
    if not find_spec("PIL"):
        return None, "images need Pillow; install core-engine's extra `images` (pip install pillow) and start again"
    why = (
        f"this '{config.model_type}' runs on text alone, as its architecture plugin describes no vision; "
        "docs/images.md lists the families that take images, with --model-impl auto"
    )
    return stored, why
