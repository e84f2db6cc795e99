"""What a hook returns: enough to list, check and choose a backend without importing it."""

from dataclasses import KW_ONLY, dataclass

from core_engine.contracts.libraries import Library
from core_engine.contracts.options import Option

CONTRACT_VERSION = "1.1"
"""The minor number grows with optional additions. A plugin fits a core of its major and no lower minor."""


@dataclass(frozen=True, kw_only=True)
class Descriptor:
    name: str
    implementation: str
    """The class, as "package.module:Class". It is imported only once it is a candidate."""
    contract: str
    """The CONTRACT_VERSION that the plugin was written against, as a literal."""
    priority: int = 0
    """Automatic selection tries the highest first. A backend below zero is used only when asked for by name."""
    devices: tuple[str, ...] = ()
    """The torch device types it runs on; empty means any. A worker names exactly one."""
    slow_on: tuple[str, ...] = ()
    """The device types on which nobody would want it unawares. There it is used only when asked for by name."""
    features: frozenset[str] = frozenset()
    """What it supports. A feature not named here counts as unsupported."""
    libraries: tuple[Library, ...] = ()
    options: tuple[Option, ...] = ()
    """Settings of its own, which the class finds in `options`."""
    model_types: tuple[str, ...] = ()
    """For an architecture: the `model_type`s that it describes, of text models and of checkpoints that wrap one."""
    side_files: tuple[str, ...] = ()
    """For a quantization method: files that hold its settings where config.json has none."""
    weight_files: tuple[str, ...] = ()
    """Patterns for the files that a loader reads, or for the pickles that a quantization method's libraries write."""
    settings_keys: tuple[str, ...] = ()
    """For a quantization method: settings that show a checkpoint to be its own, whatever `quant_method` says."""
    aliases: tuple[str, ...] = ()
    """For a quantization method: other names that `--quantization` and checkpoints give it."""
    note: str = ""
    """What `doctor` says beside it, such as the hardware that it has and has not run on."""


@dataclass(frozen=True)
class SeparatePlugin:
    """One that may not be installed, with the fields of its descriptor that show a checkpoint to need it."""

    kind: str
    name: str
    distribution: str
    _: KW_ONLY
    side_files: tuple[str, ...] = ()
    weight_files: tuple[str, ...] = ()
    settings_keys: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
