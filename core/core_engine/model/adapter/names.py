"""Published checkpoints keep the tensor names that they were written with, while transformers' modules move on."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from core_engine.config.model_architecture import lacking
from core_engine.model.checkpoint import Checkpoint


def rename_for(model: Any, checkpoint: Checkpoint) -> None:
    """Give the checkpoint's tensors the names that the model's modules have."""
    transforms, root = get_model_conversion_mapping(model), model.base_model_prefix
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    # Joining is all that stacks of experts need, and we read experts one by one.
    reshaping = [c for c in converters if not all(isinstance(op, MergeModulelist | Concatenate) for op in c.operations)]
    under_root = {name for name, _ in model.base_model.named_children()} if model.base_model is not model else set()

    def renamed(stored: str) -> str:
        name = stored.removeprefix("language_model.").replace(
            "model.language_model.", "model."
        )  # beside a vision tower
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        if any(converter.rename_source_key(name)[1] for converter in reshaping):
            raise lacking(model.config, f"a conversion of the stored tensor {stored}")
        return f"{root}.{name}" if name.partition(".")[0] in under_root else name

    checkpoint.rename(renamed)
