"""An architecture plugin describes a family of models: from a configuration to a `ModelSpec`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from core_engine.contracts.model.spec import ModelSpec, TransformersSpec
from core_engine.contracts.options import Configurable


@dataclass(frozen=True, kw_only=True)
class ArchitectureSpec:
    config: Any
    """transformers' configuration of the whole checkpoint, which may have a vision tower beside its text model."""
    remote_code: bool = False
    """The checkpoint brings its own model code, and the user trusts it."""
    processor: Mapping[str, Any] | None = None
    """The settings of its processor, with "image_processor" among them. None where only text is to be read."""
    processor_kwargs: Mapping[str, Any] | None = None
    """The user's, which replace settings of the image processor."""

    @property
    def text(self) -> Any:
        """The configuration of the text model."""
        return self.config.get_text_config(decoder=True)


class Architecture(Configurable, ABC):
    def __init__(self, *, spec: ArchitectureSpec) -> None:
        self.spec = spec

    @abstractmethod
    def describe(self) -> ModelSpec | TransformersSpec:
        """Raise `Unsupported` for a setting that it cannot express. The next architecture is then asked."""

    @classmethod
    def samples(cls) -> Iterable[Mapping[str, Any]]:
        """Configurations for `core-engine check`. A model type that has none is checked on its defaults.

        Each has a "model_type" and the text model's settings that switch a feature on. The kit makes the sizes tiny:
        4 layers of width 128, with 4 heads of 32 and a window of 24.
        """
        return ()
