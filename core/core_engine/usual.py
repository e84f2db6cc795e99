"""Parts as transformers' configurations and checkpoints usually spell them, for architecture plugins to start from.

`config` is a text model's configuration, and `name` a module's. Keyword arguments replace fields of the result.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from core_engine.contracts.architecture import ArchitectureSpec
from core_engine.contracts.errors import ConfigError, Unsupported
from core_engine.contracts.kernels import Activation, Routing
from core_engine.contracts.model.feed_forward import MLP, Experts, FeedForward
from core_engine.contracts.model.mixers import Attention, Mixer, Rope
from core_engine.contracts.model.spec import Layer, ModelSpec, Sublayer
from core_engine.contracts.model.tensors import Linear, Norm

__all__ = [
    "activation",
    "attention",
    "experts",
    "head_dim",
    "image_features",
    "image_processor",
    "layer",
    "max_positions",
    "mlp",
    "model",
    "norm",
    "rope",
    "window",
]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def model(spec: ArchitectureSpec, layers: Iterable[Layer], **fields: Any) -> ModelSpec:
    """The layers between `embed_tokens` and `norm`."""
    config = spec.text
    if getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", None) is True:
        raise Unsupported("bidirectional attention")
    usual = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "max_positions": max_positions(config),
        "tied": any(getattr(one, "tie_word_embeddings", False) for one in (spec.config, config)),
        "final_norm": fields.get("final_norm") or norm(config, "norm"),
    }
    return ModelSpec(layers=tuple(layers), **usual | fields)


def layer(
    config: Any,
    name: str,
    mixer: Mixer,
    feed_forward: FeedForward | tuple[Sublayer, ...],
    *,
    offset: float = 0.0,
    multiplier: float = 1.0,
) -> Layer:
    """The mixer after `input_layernorm`, and the feed-forward part after `post_attention_layernorm`."""
    first, second = (norm(config, f"{name}.{part}_layernorm", offset=offset) for part in ("input", "post_attention"))
    return Layer((Sublayer(mixer, first, multiplier=multiplier), Sublayer(feed_forward, second, multiplier=multiplier)))


def norm(config: Any, name: str, **fields: Any) -> Norm:
    return Norm(f"{name}.weight", fields.pop("eps", None) or config.rms_norm_eps, **fields)


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def window(config: Any, index: int | None = None) -> int | None:
    """`sliding_window`. Give the layer's `index` only if the family reads `layer_types`, which then says who has it."""
    kinds = getattr(config, "layer_types", None)
    kind = kinds[index] if kinds and index is not None else "sliding_attention"
    if kind not in ("sliding_attention", "full_attention"):
        raise Unsupported(f"layers of type {kind}")
    return None if kind == "full_attention" else getattr(config, "sliding_window", None) or None


def attention(config: Any, name: str, *, bias: bool = False, **fields: Any) -> Attention:
    """`q_proj`, `k_proj`, `v_proj` and `o_proj`, with rope and no window."""
    query, key, value, output = (Linear(f"{name}.{letter}_proj", bias=bias) for letter in "qkvo")
    usual = Attention(
        heads=config.num_attention_heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_dim=head_dim(config),
        scale=head_dim(config) ** -0.5,
        query=query,
        key=key,
        value=value,
        output=output,
        rope=fields["rope"] if "rope" in fields else rope(config),
    )
    return replace(usual, **fields)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation '{name}'")
    return _ACTIVATIONS[name]


def mlp(config: Any, name: str, *, bias: bool = False, names: tuple[str, ...] = _PROJECTIONS, **fields: Any) -> MLP:
    """`names` are those of the gate, up and down projections."""
    gate, up, down = (Linear(f"{name}.{part}", bias=bias) for part in names)
    usual: dict[str, Any] = {
        "width": fields.get("width") or config.intermediate_size,
        "activation": fields.get("activation") or activation(config.hidden_act),
    }
    usual |= {"gate": gate, "up": up, "down": down}
    return MLP(**usual | fields)


def experts(
    config: Any,
    name: str,
    *,
    count: int,
    width: int,
    routing: Routing,
    names: tuple[str, ...] = _PROJECTIONS,
    **fields: Any,
) -> Experts:
    """The router `gate`, and `experts`, which are stored one by one under `names` or else stacked."""
    single = [Linear(f"{name}.experts.{{}}.{part}") for part in names]
    if names != _PROJECTIONS:  # quantizers give every family's experts the usual names
        single = [one | Linear(f"{name}.experts.{{}}.{part}") for one, part in zip(single, _PROJECTIONS, strict=True)]
    stacked = (*Linear(f"{name}.experts.gate_up_proj").split(width, width), Linear(f"{name}.experts.down_proj"))
    gate, up, down = (one | stack for one, stack in zip(single, stacked, strict=True))
    usual: dict[str, Any] = {"gate": gate, "up": up, "down": down, "router": Linear(f"{name}.gate")}
    usual |= {"activation": fields.get("activation") or activation(config.hidden_act)}
    return Experts(count=count, width=width, routing=routing, **usual | fields)


def rope(config: Any, layer_type: str | None = None, *, partial: bool = False, **fields: Any) -> Rope:
    """From `rope_parameters`, or its entry for `layer_type`. `partial` families read partial_rotary_factor."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1.0)
    if share != 1 and not partial and kind != "proportional":
        raise Unsupported("a partial_rotary_factor")
    if kind == "default":
        size = int(head_dim(config) * share)
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        return Rope(frequencies=tuple(frequencies.tolist()), **fields)
    if kind not in ROPE_INIT_FUNCTIONS:
        raise Unsupported(f"rope scaling of type '{kind}'")
    compute: Any = ROPE_INIT_FUNCTIONS[kind]
    frequencies, scale = compute(copy.copy(config), layer_type=layer_type)
    usual = Rope(frequencies=tuple(frequencies.tolist()), scale=float(scale))
    if kind == "longrope":
        switch = parameters["original_max_position_embeddings"]
        long, _ = compute(copy.copy(config), seq_len=switch + 1, layer_type=layer_type)
        usual = replace(usual, switch=switch, long_frequencies=tuple(long.tolist()))
    return replace(usual, **fields)


def image_processor(spec: ArchitectureSpec, name: str, **settings: Any) -> Any:
    """transformers' class of that `name`, with the checkpoint's settings, then the user's, and then these."""
    import transformers

    try:
        kind, asked = getattr(transformers, name), spec.processor_kwargs or {}
        known = kind.valid_kwargs.__annotations__.keys()
    except ImportError as error:  # in older releases some of Pillow's processors import torchvision
        raise ConfigError(
            f"{name} of transformers {transformers.__version__} needs a library that is missing\n"
            "  fix: pip install --upgrade transformers, or run on text alone with --language-model-only"
        ) from error
    if unknown := sorted(asked.keys() - known):
        raise ConfigError(f"mm_processor_kwargs has {unknown[0]!r}, and {name} takes {', '.join(sorted(known))}")
    try:
        return kind.from_dict({**(spec.processor or {})["image_processor"], **asked, **settings})
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(
            f"cannot use the image processor's settings: {error}\n  fix: correct preprocessor_config.json or "
            "mm_processor_kwargs, or run on text alone with --language-model-only"
        ) from error


def image_features(model: Any, **inputs: Any) -> list[Any]:
    """As `Vision.encode`, for a model that has `get_image_features`."""
    import torch

    output = model.get_image_features(**inputs, return_dict=True)
    layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return [(one if torch.is_tensor(one) else torch.cat(list(one))).flatten(0, -2) for one in layers]


def max_positions(config: Any) -> int:
    """`max_position_embeddings`, or more where rope scaling stretches it."""
    limit = int(config.max_position_embeddings)
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = isinstance(parameters.get("full_attention"), dict)
    parameters = parameters["full_attention"] if by_layer_type else parameters
    if parameters.get("rope_type") == "linear" and not by_layer_type:  # those by layer type state the scaled length
        return int(limit * parameters["factor"])
    if parameters.get("rope_type") == "yarn":
        return max(limit, int(parameters["original_max_position_embeddings"] * (parameters.get("factor") or 1)))
    return limit
