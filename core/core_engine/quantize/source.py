"""Finds the dense model on disk, and downloads it if need be."""

from pathlib import Path

from core_engine.config.args import EngineArgs
from core_engine.config.model import describe_model
from core_engine.config.model_files import first_line
from core_engine.contracts.errors import ConfigError
from core_engine.quantize.order import Order

SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt")


def dense_folder(order: Order, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    model = describe_model(EngineArgs(model=order.model, revision=revision, trust_remote_code=order.trust_remote_code))
    if model.quantization is not None:
        raise ConfigError(
            f"'{order.model}' is already quantized with {model.quantization}\n  fix: give the dense model"
        )
    if Path(model.source).is_dir():
        return Path(model.source)
    has_safetensors = any(name.startswith("model") and name.endswith(".safetensors") for name in model.files.names())
    wanted = [*SMALL_FILES, "model*.safetensors" if has_safetensors else "pytorch_model*.bin"]
    try:
        return Path(
            snapshot_download(model.source, revision=model.revision, allow_patterns=wanted, ignore_patterns="*/*")
        )
    except Exception as error:  # the hub's client lets its transport's errors through
        raise ConfigError(f"cannot fetch '{order.model}': {first_line(error)}") from error
