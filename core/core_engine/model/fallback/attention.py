"""Our side of transformers' attention interface."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from core_engine.contracts.errors import Unsupported
from core_engine.contracts.model.caches import PagedCache
from core_engine.model.caches import Caches
from core_engine.model.ranks import Ranks

SERVING = "core_engine"
"""transformers builds no mask under this name."""
INSPECTING = "core_engine_inspection"
"""Under this one, a description of the mask that the model wants stands in for the mask."""

_BOOKKEEPING = frozenset({"position_ids", "cache_position", "use_cache", "return_dict", "output_attentions"})
_FAMILIAR_NAMES = (("s_aux", "attention sinks"), ("sinks", "attention sinks"), ("alibi", "ALiBi"))


@dataclass(frozen=True)
class _Mask:
    window: int | None
    has_overlay: bool


def register() -> None:
    """The registered functions keep no state: a layer finds who answers it in its model's configuration."""

    def attend(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return module.config._paged_attention(module, *args, **kwargs), None

    def describe_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
        return _Mask(local_size, use_vmap)

    AttentionInterface.register(SERVING, attend)
    AttentionInterface.register(INSPECTING, attend)
    AttentionMaskInterface.register(INSPECTING, describe_mask)


def answer_with(configs: Iterable[Any], attend: Callable[..., Tensor]) -> None:
    for config in configs:
        config._paged_attention = attend


def serve(configs: Iterable[Any]) -> None:
    for config in configs:
        config._attn_implementation = SERVING


def need_behind(error: Exception) -> str | None:
    """What a model wanted, if it failed on meeting our stand-ins."""
    if isinstance(error, AttributeError) and isinstance(error.obj, _Mask):
        return "an attention mask of its own"
    if isinstance(error, KeyError) and error.args == (INSPECTING,):
        return "attention code of its own, outside transformers' attention interface"
    return None


class Attend:
    """Answers one forward pass's calls, layer after layer. Each rank attends with its share of the heads."""

    def __init__(self, layers: Sequence[PagedCache], caches: Caches, ranks: Ranks, dtype: torch.dtype) -> None:
        self._layers, self._caches, self._ranks, self._dtype = enumerate(layers), caches, ranks, dtype

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
        (place, cache), value_dim = next(self._layers), value.shape[3]
        if (scaling := options.get("scaling") or query.shape[3] ** -0.5) != cache.scale:
            query = query * (scaling / cache.scale)
        query, key, value = (self._share(states, cache.head_dim) for states in (query, key, value))
        out, sinks = torch.empty_like(query), {}
        if cache.sinks:
            share, stored = self._ranks.share(cache.heads), options.get("s_aux")
            whole = query.new_full((cache.heads,), -torch.inf) if stored is None else stored.detach()
            sinks["sinks"] = whole[share.start : share.stop].float()
        self._caches.attend(place=place, query=query, key=key, value=value, out=out, **sinks)
        if self._ranks.size > 1:
            self._ranks.gather(out, whole := out.new_empty(len(out), cache.heads, cache.head_dim))
            out = whole
        return out[None, ..., :value_dim].contiguous()

    def _share(self, states: Tensor, head_dim: int) -> Tensor:
        """From [1, heads, tokens, any size] to this rank's [tokens, heads, head_dim]."""
        share = self._ranks.share(states.shape[1])
        own = states[0, share.start : share.stop].transpose(0, 1).to(self._dtype)
        return (own if own.shape[2] == head_dim else nn.functional.pad(own, (0, head_dim - own.shape[2]))).contiguous()


class Inspect:
    """Stands in for attention, and refuses whatever a layer asks of it that our attention would not do."""

    def __init__(self, layers: Sequence[PagedCache], longest: int) -> None:
        self._layers, self._longest = layers, longest
        self._layer = 0

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Tensor:
        """The result depends on each token's query, key and value, and on no other token."""
        _require(self._layer < len(self._layers), "more than one attention in a layer")
        cache, tokens = self._layers[self._layer], query.shape[2]
        for states, heads in ((query, cache.heads), (key, cache.kv_heads), (value, cache.kv_heads)):
            fits = states.shape[:3] == (1, heads, tokens) and states.shape[3] <= cache.head_dim
            _require(fits, "heads of other shapes than config.json states")
        self._check_options(cache, module, attention_mask, options)
        self._layer += 1
        key, value = (states.repeat_interleave(cache.heads // cache.kv_heads, dim=1) for states in (key, value))
        return (value + (query.tanh() + key.tanh()).sum(3, keepdim=True).tanh()).transpose(1, 2).contiguous()

    def require_every_layer(self) -> None:
        _require(self._layer == len(self._layers), "layers that do not use transformers' attention interface")

    def _check_options(self, cache: PagedCache, module: Any, mask: Any, options: dict[str, Any]) -> None:
        causal = options.pop("is_causal", None)
        causal = getattr(module, "is_causal", True) if causal is None else causal
        _require(causal and getattr(module.config, "is_causal", True), "bidirectional attention")
        _require(mask is None or (isinstance(mask, _Mask) and not mask.has_overlay), "an attention mask of its own")
        window = options.pop("sliding_window", None)
        if mask is not None:
            window = mask.window
        wanted, planned = (min(size or self._longest, self._longest) for size in (window, cache.window))
        _require(wanted == planned, f"another window in layer {self._layer} than config.json states")
        _require(options.pop("softcap", None) == cache.soft_cap, "another soft cap than config.json states")
        if cache.sinks:
            options.pop("s_aux", None)
        for name, setting in options.items():
            unset = setting is None or (isinstance(setting, int | float) and not setting)
            need = dict(_FAMILIAR_NAMES).get(name, f"the attention argument '{name}'")
            _require(unset or name == "scaling" or name in _BOOKKEEPING, need)


def _require(condition: bool, need: str) -> None:
    if not condition:
        raise Unsupported(need)
