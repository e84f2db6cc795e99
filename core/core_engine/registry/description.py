"""From a model's configuration files to its description, with the plugins that know its family and its format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from core_engine.config.args import EngineArgs
from core_engine.config.caches import check_heads
from core_engine.config.model import ModelDescription
from core_engine.config.model_task import read_pooler
from core_engine.config.speculation import read_speculation
from core_engine.contracts.architecture import ArchitectureSpec
from core_engine.contracts.descriptor import Descriptor, SeparatePlugin
from core_engine.contracts.errors import MERGE_THE_ADAPTER, ConfigError
from core_engine.contracts.loader import Files, Loader
from core_engine.contracts.model.spec import ModelSpec
from core_engine.registry.architectures import choose_architecture
from core_engine.registry.catalogue import separate_plugins
from core_engine.registry.loaders import choose_model_loader, open_loader
from core_engine.registry.registry import Registry, discover
from core_engine.registry.vision import processor_settings

_FILE_FORMATS = ("auto", "safetensors", "pt")

Methods = list[Descriptor | SeparatePlugin]


def describe_model(args: EngineArgs, registry: Registry | None = None) -> ModelDescription:
    """Read the model's configuration files, and refuse a model that cannot be run with `args`."""
    draft, registry = read_speculation(args).draft, registry or discover(args.plugin_options)
    loader_name, loader_spec = choose_model_loader(registry, args)
    loader = open_loader(registry, loader_name, loader_spec)
    files, config = loader_spec.files, loader.config()
    remote_code = args.trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    processor, why_no_images = processor_settings(args, loader, config)
    asked = ArchitectureSpec(
        config=config, remote_code=remote_code, processor=processor, processor_kwargs=args.mm_processor_kwargs
    )
    chosen = choose_architecture(registry, asked, args.model_impl)
    pooler = read_pooler(args, loader, config, chosen.spec)
    if pooler and chosen.spec.vision:  # it takes no images, so it needs neither a tower nor their masks
        chosen = choose_architecture(registry, replace(asked, processor=None), args.model_impl)
        why_no_images = "images are read only for generation; send text alone"
    if (args.enable_lora or loader_spec.adapter) and (pooler or not isinstance(chosen.spec, ModelSpec)):
        kind = "is a pooling model" if pooler else "runs through transformers' modules"
        raise ConfigError(f"'{loader_spec.source}' {kind}, which can take no LoRA adapter\n  fix: {MERGE_THE_ADAPTER}")
    check_heads(chosen.spec.caches, args.tensor_parallel_size)
    if (args.max_model_len or 0) > (limit := chosen.spec.max_positions):
        raise ConfigError(
            f"max_model_len={args.max_model_len} is above the model's limit of {limit} tokens; use {limit} or less"
        )

    installed = {plugin.name: plugin.descriptor for plugin in reversed(registry.of_kind("quantization"))}
    missing = [one for name, one in separate_plugins("quantization").items() if name not in installed]
    methods: Methods = [*installed.values(), *missing]  # selection says how to install one of those
    stored_method, settings = _stored_quantization(files, asked, methods)
    method = _agreed_quantization(args, stored_method, methods, loader_name)
    stored_with = installed.get(stored_method or "")
    model = ModelDescription(
        loader=loader_name,
        loader_spec=replace(loader_spec, method=stored_with),
        model_type=config.model_type,
        architecture=chosen.name,
        spec=chosen.spec,
        passed_over=chosen.passed_over,
        dtype=_stored_dtype(asked) if args.dtype == "auto" else args.dtype,
        eos_token_ids=_eos_token_ids(loader, asked, chosen.spec.vocab_size),
        quantization=method,
        quantization_settings=settings,
        quantize_on_load=method != stored_method,
        pooler=pooler,
        remote_code=remote_code,
        download_dir=args.download_dir,
        keeps_hidden_states=bool(draft and draft.model is None),
        why_no_images="" if chosen.spec.vision else f"an image was given, but {why_no_images}",
    )
    if model.takes_inputs_whole:
        if not model.is_encoder and any(group.cache.bidirectional for group in model.cache_groups):
            raise ConfigError(
                f"'{model.source}' can pool only its last token; set pooling_type to LAST in pooler_config"
            )
        return replace(model, spec=replace(model.spec, longest_span=args.max_model_len or model.default_length))
    return model


def _stored_dtype(model: ArchitectureSpec) -> str:
    name = str(model.config.dtype or model.text.dtype).removeprefix("torch.")
    return name if name in ("bfloat16", "float16") else "float32"


def _eos_token_ids(loader: Loader, model: ArchitectureSpec, vocab_size: int) -> frozenset[int]:
    stated = [getattr(config, "eos_token_id", None) for config in (model.config, model.text)]
    stated.append(loader.generation_config().values.get("eos_token_id"))
    ids = [token for entry in stated for token in (entry if isinstance(entry, list) else [entry])]
    return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < vocab_size)


def _stored_quantization(
    files: Files, model: ArchitectureSpec, methods: Methods
) -> tuple[str | None, Mapping[str, Any]]:
    settings = getattr(model.config, "quantization_config", None) or getattr(model.text, "quantization_config", None)
    if settings:
        known = (method.name for method in methods if any(map(settings.get, method.settings_keys)))
        if name := next(known, None) or settings.get("quant_method"):
            return _usual_name(str(name), methods), settings
    for method in sorted(methods, key=lambda method: method.name, reverse=True):
        for beside in filter(None, map(files.json, method.side_files)):
            return _usual_name(str(beside.get("quant_method") or method.name), methods), beside
    if settings:
        raise ConfigError(
            f"quantization_config in config.json of '{files.source}' names no quant_method; add it, or install or "
            "upgrade the plugin for its format"
        )
    return None, {}


def _usual_name(name: str, methods: Methods) -> str:
    return next((method.name for method in methods if name.lower() in method.aliases), name.lower())


def _agreed_quantization(args: EngineArgs, stored: str | None, methods: Methods, loader: str) -> str | None:
    asked = args.quantization and _usual_name(args.quantization, methods)
    if args.load_format not in (*_FILE_FORMATS, loader):  # vLLM's users name a method there
        if args.load_format not in (names := [method.name for method in methods]):
            raise ConfigError(
                f"load_format must be one of {', '.join([*_FILE_FORMATS, *names])}, not {args.load_format!r}"
            )
        if asked not in (None, args.load_format):
            raise ConfigError(f"load_format='{args.load_format}' contradicts quantization='{asked}'; give one of them")
        asked = args.load_format
    if asked and stored and asked != stored:
        option = "quantization" if args.quantization else "load_format"
        raise ConfigError(
            f"{option}='{asked}' was asked for, but '{args.model}' is quantized with {stored}; leave {option} out"
        )
    return stored or asked
