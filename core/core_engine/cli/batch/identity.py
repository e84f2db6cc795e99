"""What must be the same for one run to go on where another stopped."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from core_engine.config.args import EngineArgs
from core_engine.contracts.loader import Files, Loader, LoaderSpec
from core_engine.loaders.files import locate
from core_engine.loaders.folder import FolderLoader
from core_engine.records import Record
from core_engine.registry import discover
from core_engine.registry.description import describe_model
from core_engine.registry.loaders import choose_tokenizer, open_loader

_SAME_BITS = frozenset(
    [
        *("block_size", "data_parallel_size", "distributed_executor_backend", "enable_prefix_caching"),
        *("enforce_eager", "gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_batched_tokens"),
        *("max_num_seqs", "num_gpu_blocks_override", "prompt_lookup_tokens", "worker_timeout", "download_dir"),
        *("isolate_workers", "max_restarts", "speculative_config"),
        *("limit_mm_per_prompt", "max_image_pixels", "mm_processor_cache_gb"),
    ]
)
"""Engine arguments that may differ, so that a run which ran out of memory can go on with less."""


class Identity(NamedTuple):
    """A digest of each part. Result files store them, so a part's recipe may never change."""

    input: str
    model: str
    settings: str

    def __str__(self) -> str:
        return "-".join(self)


def identify(
    records: Sequence[Record], args: EngineArgs, sampling: Mapping[str, Any], adapters: Mapping[str, str] | None = None
) -> Identity:
    registry = discover(args.plugin_options)
    model = describe_model(args, registry)
    usual = asdict(EngineArgs(model=args.model))
    # Only what differs from its default, so that an argument of a later release changes nothing.
    chosen = {name: value for name, value in asdict(args).items() if value != usual[name] and name not in _SAME_BITS}
    for name in ("revision", "tokenizer"):
        chosen.pop(name, None)
    tokenizer: Any = None
    if args.tokenizer:
        name, spec = choose_tokenizer(registry, model, args.tokenizer)
        commit = spec.files.revision
        tokenizer = [args.tokenizer, commit] if commit else _contents(open_loader(registry, name, spec))
    own = open_loader(registry, model.loader, model.loader_spec)
    sources = [_contents(own, model.pooler.files if model.pooler else ()), model.revision, tokenizer]
    if model.adapter:
        sources.append(_adapter(model.adapter))
    for name, path in sorted((adapters or {}).items()):
        sources.append([name, *_adapter(locate(path, None, with_weights=False, download_dir=args.download_dir)[0])])
    return Identity(
        input=_digest([[record.number, record.value] for record in records]),
        model=_digest(sources),
        settings=_digest(sorted({**chosen, **sampling, "dtype": model.dtype}.items())),
    )


def _adapter(files: Files) -> list[Any]:
    """A model's file names cover an adapter's weights and its tokenizer."""
    return [_contents(FolderLoader(spec=LoaderSpec(files=files))), files.revision]


def _contents(loader: Loader, more: Sequence[str] = ()) -> str | dict[str, str]:
    """A folder may be moved, and another model may be saved in its place, so it is known by its files."""
    files = loader.spec.files
    if files.revision is not None:
        return loader.spec.source
    digests = {}
    for path in sorted(files.folder / name for name in {*loader.file_names(), *more}):
        if path.is_file():
            with path.open("rb") as file:
                digests[path.relative_to(files.folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
