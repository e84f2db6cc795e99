"""Finds the LoRA adapters that requests ask for, and checks them against the model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from core_engine.config.lora import LoRARequest
from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError, RequestError
from core_engine.contracts.loader import Loader
from core_engine.contracts.model.spec import ModelSpec
from core_engine.contracts.model.tensors import HEAD
from core_engine.contracts.step import AdapterWeights
from core_engine.loaders import peft
from core_engine.loaders.files import locate, stamp

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Adapter:
    """Ready to run. The weights stay in memory, so nothing that happens to its files can change a request."""

    digest: str
    weights: AdapterWeights


class Adapters:
    def __init__(
        self,
        setup: ModelSetup,
        targets: Mapping[str, tuple[int, int]],
        loader: Loader,
        *,
        own: peft.StoredAdapter | None,
        enabled: bool,
        kept: int,
    ) -> None:
        self._setup, self._targets, self._loader, self._enabled = setup, targets, loader, enabled
        self.most_kept = kept
        self._cached: Callable[[str, object], Adapter] = lru_cache(kept)(lambda path, _version: self.read(path))
        self._own = self._fit(own) if own else None
        """The one that was given as the model."""

    def find(self, asked: LoRARequest | Adapter | None) -> Adapter | None:
        if asked is None or isinstance(asked, Adapter):
            return asked or self._own
        if not isinstance(asked, LoRARequest) or not isinstance(asked.lora_path, str | os.PathLike):
            raise RequestError(f"lora_request must be a LoRARequest(name, number, path), not {asked!r:.100}")
        folder = Path(asked.lora_path).expanduser()
        # A trainer saves to the same folder again and again.
        version = tuple(stamp(folder / name, strict=True) for name in (peft.CONFIG, *peft.WEIGHTS))
        return self._cached(os.fspath(asked.lora_path), version)

    def read(self, path: str) -> Adapter:
        if not self._enabled:
            raise RequestError("adapters are off; start the engine with enable_lora=True (--enable-lora)")
        try:
            files, selector = locate(path, None, with_weights=False, download_dir=self._setup.model.download_dir)
            if selector:
                raise RequestError(f"an adapter is a whole folder or repository, and '{path}' names a part of one")
            return self._fit(peft.read_adapter(files))
        except ConfigError as error:
            raise RequestError(str(error)) from error

    def _fit(self, stored: peft.StoredAdapter) -> Adapter:
        check_ranks(stored, self._setup.max_adapter_rank)
        weights, digest = {}, hashlib.sha256()
        for module, factors in sorted(stored.factors.items()):
            name, shape = self._our_name(module), (len(factors.up), factors.down.shape[1])
            if name not in self._targets or name in weights:
                raise peft.cannot_apply(stored.source, f"it changes {module}, which this model lacks or cannot adapt")
            if shape != self._targets[name]:
                raise ConfigError(
                    f"the adapter '{stored.source}' was made for another model: its {module} has the shape "
                    f"{list(shape)}, and this model's has {list(self._targets[name])}"
                )
            weights[name] = factors
            digest.update(repr((name, len(factors.down))).encode() + factors.down.tobytes() + factors.up.tobytes())
        for module, copy in stored.copies.items():
            if not self._is_the_bases(self._our_name(module), copy):
                reason = f"it replaces the whole weight of {module} with one that is not the base's as stored"
                raise peft.cannot_apply(stored.source, reason)
        return Adapter(digest.hexdigest(), weights)

    @property
    def _spec(self) -> ModelSpec:
        spec = self._setup.model.spec
        assert isinstance(spec, ModelSpec)  # checked with the description
        return spec

    def _our_name(self, module: str) -> str:
        """Without the decoder's root, which depends on the class that the adapter was trained on."""
        if module.rpartition(".")[2] == HEAD:
            return HEAD
        roots = [root for root in (*self._spec.roots, "model.") if module.startswith(root)]
        return module.removeprefix(max(roots, key=len, default=""))

    def _is_the_bases(self, name: str, copy: Tensor) -> bool:
        stored = self._loader.tensors().readers
        readers = {self._our_name(key.removesuffix(".weight")): read for key, read in stored.items()}
        if name not in readers and self._spec.tied:
            name = {HEAD: self._spec.embedding, self._spec.embedding: HEAD}.get(name, name)
        if name not in readers or (base := readers[name]()).shape != copy.shape:
            return False
        return base.is_floating_point() and base.to(copy.dtype).equal(copy)


def check_ranks(stored: peft.StoredAdapter, highest: int) -> None:
    rank = max((len(factors.down) for factors in stored.factors.values()), default=0)
    if rank > highest:
        raise ConfigError(
            f"the adapter '{stored.source}' has rank {rank}, and max_lora_rank is {highest}; "
            f"start the engine with max_lora_rank={rank} (--max-lora-rank)"
        )
