"""Published checkpoints keep the tensor names that they were written with, while transformers' modules move on."""

from dataclasses import replace
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from core_engine.contracts.errors import Unsupported
from core_engine.contracts.model.tensors import Linear
from core_engine.model.checkpoint import Checkpoint


def decoder_of(model: Any) -> Any:
    """Some models call their head the decoder."""
    return model.base_model if model.get_decoder() is model.get_output_embeddings() else model.get_decoder()


class Names:
    """Gives the checkpoint's tensors the names that the model's modules have."""

    def __init__(self, model: Any, checkpoint: Checkpoint, parts: list[Any]) -> None:
        """`parts` are the modules that are to be read."""
        self._model, self._checkpoint = model, checkpoint
        transforms = get_model_conversion_mapping(model)
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        self._cuts = [converter for converter in converters if _cuts_outputs(converter)]
        self._others = [one for one in converters if one not in self._cuts and not _is_read_in_parts(one)]
        self._parts = tuple(name for name, module in model.named_modules() if module in parts)
        base = model.base_model
        self._under_root = {name for name, _ in base.named_children()} if base is not model else set()
        checkpoint.rename(self._renamed)
        for target, source in model.all_tied_weights_keys.items():
            if target.endswith("bias"):
                checkpoint.share(source, target)

    def linear(self, whole: Linear) -> Linear:
        """Or its piece of the layer that it is stored in."""
        for converter in self._cuts:
            [source], targets = (
                [pattern.removesuffix(".weight") for pattern in patterns]
                for patterns in (converter.source_patterns, converter.target_patterns)
            )
            for index, target in enumerate(targets):
                if whole.name.endswith(f".{target}"):
                    parent = whole.name.removesuffix(target)
                    sizes = [self._model.get_submodule(parent + other).out_features for other in targets]
                    return whole | replace(whole, name=parent + source).split(*sizes)[index]
        return whole

    def _renamed(self, stored: str) -> str:
        name = stored
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        name = f"{self._model.base_model_prefix}.{name}" if name.partition(".")[0] in self._under_root else name
        if name.startswith(self._parts) and any(converter.rename_source_key(name)[1] for converter in self._others):
            raise Unsupported(f"a conversion of the stored tensor {stored}")
        return name


def _steps(converter: Any) -> list[str]:
    return [type(operation).__name__ for operation in converter.operations]


def _is_read_in_parts(converter: Any) -> bool:
    """Experts that are stored one by one, or an MLP's gate and up projections."""
    joins_outputs = _steps(converter) == ["Concatenate"] and converter.operations[0].dim == 0
    return _steps(converter)[0] == "MergeModulelist" or (
        joins_outputs and "gate_up_proj" in converter.target_patterns[0]
    )


def _cuts_outputs(converter: Any) -> bool:
    patterns = [*converter.source_patterns, *converter.target_patterns]
    is_plain = len(converter.source_patterns) == 1 and all(p.replace(".", "_").isidentifier() for p in patterns)
    return is_plain and _steps(converter) in (["Split"], ["Chunk"]) and converter.operations[0].dim == 0
