"""Lays out the dense model for the libraries, so that they read what the engine would."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from core_engine.config.args import EngineArgs
from core_engine.contracts.errors import MERGE_THE_ADAPTER, ConfigError
from core_engine.contracts.loader import Files, LoaderSpec
from core_engine.loaders.files import ModelFiles
from core_engine.loaders.rope import with_settled_rope
from core_engine.loaders.tokenizer import SETTINGS, VOCABULARIES
from core_engine.quantize.order import Order
from core_engine.registry.description import describe_model

_SMALL_FILES = ("config.json", "generation_config.json", "*processor_config.json", *SETTINGS, *VOCABULARIES)


@contextmanager
def dense_folder(order: Order, revision: str | None) -> Iterator[Path]:
    model = describe_model(EngineArgs(model=order.model, revision=revision, trust_remote_code=order.trust_remote_code))
    if model.pooler:
        raise ConfigError(f"'{order.model}' does not generate text\n  fix: give a causal language model")
    if model.quantization is not None:
        raise ConfigError(
            f"'{order.model}' is already quantized with {model.quantization}\n  fix: give the dense model"
        )
    if model.adapter is not None:
        raise ConfigError(f"'{order.model}' is a LoRA adapter, which would be left out\n  fix: {MERGE_THE_ADAPTER}")
    with model.files.clean_copy(*_SMALL_FILES, *(["*.py", "*.txt"] if order.trust_remote_code else [])) as folder:
        _write_config(model.files, folder)
        _link_weights(model.loader_spec, folder)
        yield folder


def copy_tokenizer(dense: Path, out: Path) -> None:
    """In place of the one that a library saved, which transformers' class for it may have rebuilt."""
    for name in ModelFiles(str(out)).names(*SETTINGS, *VOCABULARIES):
        (out / name).unlink()
    for name in ModelFiles(str(dense)).names(*SETTINGS, *VOCABULARIES):
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(dense / name, out / name)


def _write_config(files: Files, folder: Path) -> None:
    config = with_settled_rope(files.json("config.json") or {})
    config.pop("transformers_weights", None)
    if "rope_theta" in (rope := config.get("rope_parameters") or {}):  # a writer on transformers 4 reads only these
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
    (folder / "config.json").write_text(json.dumps(config))


def _link_weights(spec: LoaderSpec, folder: Path) -> None:
    from core_engine.loaders.weight_files import COMPILED, USUAL_FILES, WeightFiles  # it imports torch

    files, homes = spec.files, WeightFiles(spec).stored_in()
    if compiled := next((name for name in homes if COMPILED in name), None):
        raise ConfigError(  # transformers would put random weights in their place
            f"'{files.source}' has tensors named like {compiled}, which the quantizing libraries do not find\n"
            f"  fix: save it again without '{COMPILED}' in the names"
        )
    paths = sorted(set(homes.values()))
    if not paths:
        raise ConfigError(f"the weight files of '{files.source}' hold no tensors; copy or download them again")
    usual = USUAL_FILES["safetensors" if paths[0].suffix == ".safetensors" else "pt"]
    names = {path: f"{number}-{usual}" if len(paths) > 1 else usual for number, path in enumerate(paths)}
    for path, name in names.items():
        (folder / name).symlink_to(path)
    if len(paths) > 1:
        index = {"metadata": {}, "weight_map": {tensor: names[path] for tensor, path in homes.items()}}
        (folder / f"{usual}.index.json").write_text(json.dumps(index))
