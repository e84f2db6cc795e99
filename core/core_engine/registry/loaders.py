"""Choosing the loader for a name or path. File names decide, so only the chosen one is imported."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from core_engine.config.args import EngineArgs
from core_engine.config.model import ModelDescription
from core_engine.contracts.errors import MERGE_THE_ADAPTER, ConfigError, PluginError
from core_engine.contracts.features import SELECTOR
from core_engine.contracts.loader import Loader, LoaderSpec
from core_engine.loaders import peft
from core_engine.loaders.files import ModelFiles, locate
from core_engine.loaders.folder import FolderLoader
from core_engine.loaders.tokenizer import VOCABULARIES
from core_engine.registry.catalogue import separate_plugins
from core_engine.registry.registry import Registry, discover, refusal
from core_engine.registry.report import Plugin

logger = logging.getLogger(__name__)


def choose_loader(
    registry: Registry,
    source: str,
    revision: str | None = None,
    *,
    trust_remote_code: bool = False,
    load_format: str = "auto",
    with_weights: bool = True,
    download_dir: str | None = None,
) -> tuple[str, LoaderSpec]:
    """The one that `load_format` names, or else the first that finds its files, or else the first of all."""
    files, selector = locate(source, revision, with_weights=with_weights, download_dir=download_dir)
    adapter = files if not selector and files.names(peft.CONFIG) else None
    if adapter and (with_weights or not adapter.names(*VOCABULARIES)):
        files, selector = _base_of(adapter, with_weights, download_dir)
    spec = LoaderSpec(
        files=files, selector=selector, trust_remote_code=trust_remote_code, load_format=load_format, adapter=adapter
    )
    if registry.has("loader", load_format) or load_format in separate_plugins("loader"):
        if not _can_select(plugin := registry.find("loader", load_format), spec):
            raise ConfigError(f"{plugin} reads whole folders, and '{source}' is none\n  fix: --load-format auto")
        return plugin.name, spec

    loaders = [one for one in registry.of_kind("loader") if one.descriptor.priority >= 0 and _can_select(one, spec)]
    if with_weights or selector or not files.names(*VOCABULARIES):
        if finder := next((one for one in loaders if _finds(spec, one.descriptor.weight_files)), None):
            return finder.name, spec
        for name, separate in separate_plugins("loader").items():
            if _finds(spec, separate.weight_files):
                registry.find("loader", name)  # says how to install it
    if _is_file(spec):
        raise ConfigError(
            f"'{source}' is a file; give the folder that holds it and the model's other files, "
            "or name the file's format with --load-format"
        )
    if selector:
        raise ConfigError(f"no installed loader finds a model for '{selector}' in '{files.source}'; check the name")
    if not loaders:
        broken = (refusal(entry, [entry.problem]) for entry in registry.broken)
        raise PluginError("\n".join(["no loader is installed and enabled", *broken]))
    return loaders[0].name, spec


def _base_of(adapter: ModelFiles, with_weights: bool, download_dir: str | None) -> tuple[ModelFiles, str]:
    if (base := peft.base_of(adapter)) is None:
        return adapter, ""
    try:
        files, selector = locate(*base, with_weights=with_weights, download_dir=download_dir)
    except ConfigError as error:
        raise ConfigError(
            f"cannot find the base of the adapter '{adapter.source}': {error}\n"
            f"  fix: set base_model_name_or_path in its {peft.CONFIG}"
        ) from error
    if not selector and files.names(peft.CONFIG):
        raise ConfigError(f"the base of the adapter '{adapter.source}' is an adapter too\n  fix: {MERGE_THE_ADAPTER}")
    return files, selector


def choose_model_loader(registry: Registry, args: EngineArgs) -> tuple[str, LoaderSpec]:
    name, spec = choose_loader(
        registry,
        args.model,
        args.revision,
        trust_remote_code=args.trust_remote_code,
        load_format=args.load_format,
        download_dir=args.download_dir,
    )
    if not args.hf_overrides:
        return name, spec
    if not isinstance(open_loader(registry, name, spec), FolderLoader) or not isinstance(spec.files, ModelFiles):
        raise ConfigError(f"hf_overrides changes config.json, which the loader '{name}' does not read; leave it out")
    return name, replace(spec, files=replace(spec.files, overrides=args.hf_overrides))


def choose_tokenizer(registry: Registry, model: ModelDescription, source: str) -> tuple[str, LoaderSpec]:
    trusted = model.trust_remote_code
    return choose_loader(
        registry, source, trust_remote_code=trusted, with_weights=False, download_dir=model.download_dir
    )


def open_loader(registry: Registry, name: str, spec: LoaderSpec) -> Loader:
    loader: Loader = registry.load("loader", name)(spec=spec)
    return loader


def load_tokenizer(model: ModelDescription, other_source: str | None, registry: Registry | None = None) -> Any:
    registry, chosen = registry or discover(), (model.loader, model.loader_spec)
    if other_source:
        chosen = choose_tokenizer(registry, model, other_source)
    elif model.adapter and model.adapter.names(*VOCABULARIES):  # a fine-tune often brings its own chat template
        own = LoaderSpec(files=model.adapter, trust_remote_code=model.trust_remote_code)
        return FolderLoader(spec=own).tokenizer(options={})
    tokenizer = open_loader(registry, *chosen).tokenizer(options={})
    if other_source and tokenizer.vocab_size > model.vocab_size:
        logger.warning(
            "the tokenizer '%s' has %d tokens and the model %d, so it is probably another model's",
            *(other_source, tokenizer.vocab_size, model.vocab_size),
        )
    return tokenizer


def _can_select(plugin: Plugin, spec: LoaderSpec) -> bool:
    return not spec.selector or SELECTOR in plugin.descriptor.features


def _is_file(spec: LoaderSpec) -> bool:
    return spec.files.revision is None and (spec.files.folder / spec.selector).is_file()


def _finds(spec: LoaderSpec, patterns: Iterable[str]) -> bool:
    if _is_file(spec):
        return any(fnmatch(spec.selector.lower(), pattern) for pattern in patterns)
    return bool(spec.files.names(*patterns))
