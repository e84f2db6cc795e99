"""What must be the same for one run to go on where another stopped."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from core_engine.config.args import EngineArgs
from core_engine.config.model_files import ModelFiles
from core_engine.records import Record
from core_engine.registry.description import describe_model

_SAME_BITS = frozenset(
    [
        *("block_size", "data_parallel_size", "distributed_executor_backend", "enable_prefix_caching"),
        *("enforce_eager", "gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_batched_tokens"),
        *("max_num_seqs", "num_gpu_blocks_override", "prompt_lookup_tokens", "worker_timeout"),
    ]
)
"""Engine arguments that may differ, so that a run which ran out of memory can go on with less."""
_MODEL_FILES = (
    *("*.safetensors", "*model*.bin", "*.index.json", "*config*.json", "*token*.json", "tekken.json", "vocab.*"),
    *("merges.txt", "*.model", "*.tiktoken", "chat_template.*", "*/*.jinja"),
)


class Identity(NamedTuple):
    """A digest of each part. Result files store them, so a part's recipe may never change."""

    input: str
    model: str
    settings: str

    def __str__(self) -> str:
        return "-".join(self)


def identify(records: Sequence[Record], args: EngineArgs, sampling: Mapping[str, Any]) -> Identity:
    model = describe_model(args)
    usual = asdict(EngineArgs(model=args.model))
    # Only what differs from its default, so that an argument of a later release changes nothing.
    chosen = {name: value for name, value in asdict(args).items() if value != usual[name] and name not in _SAME_BITS}
    for name in ("revision", "tokenizer"):
        chosen.pop(name, None)
    patterns = (*_MODEL_FILES, "*.py") if args.trust_remote_code else _MODEL_FILES
    tokenizer: Any = None
    if args.tokenizer:
        commit = ModelFiles.locate(args.tokenizer, None, with_weights=False).revision
        tokenizer = [args.tokenizer, commit] if commit else _contents(args.tokenizer, patterns)
    return Identity(
        input=_digest([[record.number, record.value] for record in records]),
        model=_digest([_contents(model.source, patterns), model.revision, tokenizer]),
        settings=_digest(sorted({**chosen, **sampling, "dtype": model.dtype}.items())),
    )


def _contents(source: str, patterns: Sequence[str]) -> str | dict[str, str]:
    """A folder may be moved, and another model may be saved in its place, so it is known by its files."""
    if not (folder := Path(source).expanduser()).is_dir():
        return source
    digests = {}
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}):
        with path.open("rb") as file:
            digests[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
