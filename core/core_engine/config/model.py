"""What the engine knows of a model before it reads any weight."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

from core_engine.config import model_architecture as architecture
from core_engine.config.args import EngineArgs
from core_engine.config.model_files import ModelFiles
from core_engine.config.model_task import refuse_adapter, require_generator
from core_engine.contracts.errors import ConfigError

_SIDE_FILES = (("quantize_config.json", "gptq"), ("quant_config.json", "awq"))
_MOST_CACHE_PADDING = 1.1


@dataclass(frozen=True, kw_only=True)
class CacheGroup:
    """Layers that share a block table. Layer `layers[i]` of every group lives in the i-th cache."""

    window: int | None
    layers: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """It can be pickled, and a worker on another host finds the weights from it."""

    source: str
    revision: str | None
    architecture: str
    dtype: str
    vocab_size: int
    max_positions: int
    eos_token_ids: frozenset[int]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    attention_scale: float
    soft_cap: float | None
    cache_groups: tuple[CacheGroup, ...]
    quantization: str | None
    quantization_settings: Mapping[str, Any]
    quantize_on_load: bool
    own_decoder: bool = True
    """Otherwise transformers' modules run it."""
    trust_remote_code: bool = False
    load_format: str = "auto"
    listing: frozenset[str] = frozenset()

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.source, self.revision, self.listing)


def describe_model(args: EngineArgs) -> ModelDescription:
    """Read the model's configuration files, and refuse a model that cannot be run with `args`."""
    files = ModelFiles.locate(args.model, args.revision)
    refuse_adapter(files)
    config = files.config(trust_remote_code=args.trust_remote_code)
    remote_code = args.trust_remote_code and architecture.has_remote_code(config)
    own_decoder = not remote_code and architecture.fits_own_decoder(config)
    if not own_decoder:
        architecture.require_supported(config, remote_code=remote_code)
    require_generator(files, config)

    text = config.get_text_config()
    for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"):
        if not isinstance(size := getattr(text, name, None), int) or size < 1:
            raise ConfigError(f"config.json of '{args.model}' needs a positive {name}, and has {size}")
    num_heads = text.num_attention_heads
    num_kv_heads = architecture.num_kv_heads(text)
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    _check_heads(num_heads, num_kv_heads, args.tensor_parallel_size)

    max_positions = architecture.position_limit(text, args.max_model_len)
    windows = [w if w is not None and w < max_positions else None for w in architecture.layer_windows(text)]
    stored_method, settings = _stored_quantization(files, config)
    method = _agreed_quantization(args, stored_method)
    return ModelDescription(
        source=files.source,
        revision=files.revision,
        listing=files.listing,
        architecture=config.model_type,
        dtype=_stored_dtype(config) if args.dtype == "auto" else args.dtype,
        vocab_size=text.vocab_size,
        max_positions=max_positions,
        eos_token_ids=_eos_token_ids(files, config),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        soft_cap=getattr(text, "attn_logit_softcapping", None),
        cache_groups=group_layers(windows),
        quantization=method,
        quantization_settings=settings,
        quantize_on_load=method != stored_method,
        own_decoder=own_decoder,
        trust_remote_code=args.trust_remote_code,
        load_format=args.load_format,
    )


def group_layers(windows: Sequence[int | None]) -> tuple[CacheGroup, ...]:
    """The fewest groups that waste little: a block costs every group as much as it costs the largest."""
    counts = Counter(windows)
    size = max(
        size
        for size in range(1, max(counts.values()) + 1)
        if sum(ceil(count / size) for count in counts.values()) * size <= _MOST_CACHE_PADDING * len(windows)
    )
    groups: list[CacheGroup] = []
    for window, count in counts.items():
        layers = tuple(layer for layer, its_window in enumerate(windows) if its_window == window)
        parts = ceil(count / size)
        groups += [CacheGroup(window=window, layers=layers[part::parts]) for part in range(parts)]
    return tuple(groups)


def _check_heads(num_heads: int, num_kv_heads: int, world_size: int) -> None:
    if num_kv_heads < 1 or num_heads % num_kv_heads:
        raise ConfigError(f"config.json has {num_heads} attention heads, which {num_kv_heads} KV heads do not divide")
    sizes = [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)
    ]
    if world_size not in sizes:
        raise ConfigError(
            f"tensor_parallel_size={world_size} cannot divide a model with {num_heads} attention heads and "
            f"{num_kv_heads} KV heads; the sizes that can are {', '.join(map(str, sizes))}"
        )


def _stored_dtype(config: Any) -> str:
    name = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    return name if name in ("bfloat16", "float16") else "float32"


def _eos_token_ids(files: ModelFiles, config: Any) -> frozenset[int]:
    text = config.get_text_config()
    generation = files.json("generation_config.json") or {}
    stated = [
        getattr(config, "eos_token_id", None),
        getattr(text, "eos_token_id", None),
        generation.get("eos_token_id"),
    ]
    ids = [token for entry in stated for token in (entry if isinstance(entry, list) else [entry])]
    return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < text.vocab_size)


def _stored_quantization(files: ModelFiles, config: Any) -> tuple[str | None, Mapping[str, Any]]:
    if settings := getattr(config, "quantization_config", None):
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # older than the quant_method key
            return "bitsandbytes", settings
        if method := settings.get("quant_method"):
            return str(method).lower(), settings
    for name, method in _SIDE_FILES:
        if beside := files.json(name):
            return str(beside.get("quant_method") or method).lower(), beside
    if settings:
        raise ConfigError(f"quantization_config in config.json of '{files.source}' names no quant_method")
    return None, {}


def _agreed_quantization(args: EngineArgs, stored: str | None) -> str | None:
    # vLLM's users write "AWQ", and "gptq_marlin", which names a kernel for the same checkpoints.
    asked = args.quantization and args.quantization.lower().removesuffix("_marlin")
    if args.load_format == "bitsandbytes":
        if asked not in (None, "bitsandbytes"):
            raise ConfigError(f"load_format='bitsandbytes' contradicts quantization='{asked}'; give one of them")
        asked = "bitsandbytes"
    if asked and stored and asked != stored:
        option = "quantization" if args.quantization else "load_format"
        raise ConfigError(
            f"{option}='{asked}' was asked for, but '{args.model}' is quantized with {stored}; leave {option} out"
        )
    return stored or asked
