"""What the engine knows of a model before it reads any weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from core_engine.config.caches import CacheGroup, group_caches
from core_engine.config.pooler import Pooler
from core_engine.contracts.loader import Files, LoaderSpec
from core_engine.contracts.model.caches import StateCache
from core_engine.contracts.model.spec import ModelSpec, TransformersSpec


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """It can be pickled, and a worker on another host finds the weights from it."""

    loader: str
    """The plugin that reads `loader_spec`."""
    loader_spec: LoaderSpec
    model_type: str
    architecture: str
    """The plugin that gave `spec`."""
    spec: ModelSpec | TransformersSpec
    dtype: str
    eos_token_ids: frozenset[int]
    quantization: str | None
    quantization_settings: Mapping[str, Any]
    quantize_on_load: bool
    pooler: Pooler | None = None
    """None for a model that generates text."""
    remote_code: bool = False
    """The checkpoint's own model code is to run."""
    passed_over: tuple[tuple[str, str], ...] = ()
    """Each other architecture that was asked, and why it was not taken."""
    download_dir: str | None = None
    why_no_images: str = ""
    """The error for an image, if `spec` has no vision."""
    keeps_hidden_states: bool = False
    """Its first cache group also holds each token's, for multi-token prediction."""
    takes_hidden_states: bool = False
    """It is another model's layer for multi-token prediction, and `spec.mtp` says how it joins that model."""

    @property
    def files(self) -> Files:
        return self.loader_spec.files

    @property
    def adapter(self) -> Files | None:
        return self.loader_spec.adapter

    @property
    def source(self) -> str:
        return self.loader_spec.source

    @property
    def trust_remote_code(self) -> bool:
        return self.loader_spec.trust_remote_code

    @property
    def revision(self) -> str | None:
        return self.files.revision

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def max_positions(self) -> int:
        return self.spec.max_positions

    @property
    def default_length(self) -> int:
        return min(self.max_positions, (self.pooler and self.pooler.text.max_length) or self.max_positions)

    @property
    def is_encoder(self) -> bool:
        return isinstance(self.spec, ModelSpec) and self.spec.encoder

    @property
    def takes_inputs_whole(self) -> bool:
        """Each is one span, since its tokens see each other or are pooled together."""
        return self.pooler is not None and (self.is_encoder or self.pooler.modes != ("lasttoken",))

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return group_caches(self.spec.caches, self.max_positions)

    @cached_property
    def has_state(self) -> bool:
        return any(isinstance(cache, StateCache) for cache in self.spec.caches)
