"""Our side of transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from core_engine.config.model_architecture import lacking
from core_engine.config.setup import ModelSetup
from core_engine.model.paged import PagedAttention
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


def answer_with(config: Any, attend: Callable[..., Tensor]) -> None:
    config._paged_attention = attend


class Attend:
    """Answers one forward pass's calls, layer after layer. Each rank attends with its share of the heads."""

    def __init__(self, attention: PagedAttention, ranks: Ranks, scale: float, dtype: torch.dtype) -> None:
        self._attention, self._ranks, self._scale, self._dtype = attention, ranks, scale, dtype
        self._layer = 0

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
        scaling, heads = options.get("scaling"), query.shape[1]
        if scaling is not None and scaling != self._scale:
            query = query * (scaling / self._scale)
        query, key, value = self._share(query), self._share(key), self._share(value)
        out = torch.empty_like(query)
        self._attention.run(self._layer, query, key, value, out)
        self._layer += 1
        if self._ranks.size == 1:
            return out[None]
        whole = out.new_empty(len(out), heads, out.shape[2])
        self._ranks.gather(out, whole)
        return whole[None]

    def _share(self, states: Tensor) -> Tensor:
        """From [1, heads, tokens, head_dim] to this rank's [tokens, heads, head_dim]."""
        share = self._ranks.share(states.shape[1])
        return states[0, share.start : share.stop].transpose(0, 1).to(self._dtype).contiguous()


class Inspect:
    """Stands in for attention, and refuses whatever a layer asks of it that our attention would not do."""

    def __init__(self, config: Any, setup: ModelSetup) -> None:
        self._config, self._model, self._longest = config, setup.model, setup.max_model_len
        self._windows = {layer: group.window for group in setup.model.cache_groups for layer in group.layers}
        self._layer = 0

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Tensor:
        """The result depends on each token's query, key and value, and on no other token."""
        model, tokens = self._model, query.shape[2]
        shapes = [(1, heads, tokens, model.head_dim) for heads in (model.num_heads, *[model.num_kv_heads] * 2)]
        self._require(self._layer in self._windows, "more than one attention in a layer")
        self._require([query.shape, key.shape, value.shape] == shapes, "heads of other shapes than config.json states")
        self._check_options(module, attention_mask, options)
        self._layer += 1
        mixed = (key.tanh() + value).repeat_interleave(model.num_heads // model.num_kv_heads, dim=1)
        return (query.tanh() + mixed).transpose(1, 2).contiguous()

    def require_every_layer(self) -> None:
        self._require(self._layer == len(self._windows), "layers that do not use transformers' attention interface")

    def _check_options(self, module: nn.Module, mask: Any, options: dict[str, Any]) -> None:
        causal = options.pop("is_causal", None)
        causal = getattr(module, "is_causal", True) if causal is None else causal
        self._require(causal and getattr(self._config, "is_causal", True), "bidirectional attention")
        self._require(
            mask is None or (isinstance(mask, _Mask) and not mask.has_overlay), "an attention mask of its own"
        )
        window = options.pop("sliding_window", None)
        if mask is not None:
            window = mask.window
        wanted, planned = (min(size or self._longest, self._longest) for size in (window, self._windows[self._layer]))
        self._require(wanted == planned, f"another window in layer {self._layer} than config.json states")
        self._require(options.pop("softcap", None) == self._model.soft_cap, "another soft cap than config.json states")
        for name, setting in options.items():
            unset = setting is None or (isinstance(setting, int | float) and not setting)
            need = dict(_FAMILIAR_NAMES).get(name, f"the attention argument '{name}'")
            self._require(unset or name == "scaling" or name in _BOOKKEEPING, need)

    def _require(self, condition: bool, need: str) -> None:
        if not condition:
            raise lacking(self._config, need)
