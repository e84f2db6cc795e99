"""How a contract grows without breaking the plugins that were written before.

A new argument is keyword-only and bears the name of a new feature. A new method has a body. The core
uses either only where a spec needs the feature, and selection refuses a backend that does not name it. So only the
plugins that claim a feature are held to the arguments and methods that come with it.
"""

from collections.abc import Mapping

from core_engine.contracts import features

FEATURE_METHODS: Mapping[tuple[str, str], tuple[str, ...]] = {
    ("executor", features.REMOTE_DEVICES): ("call_beside_device",),
    ("kernels", features.HOST_SAMPLING): ("sample",),
    ("kernels", features.PACKED_EMBEDDINGS): ("prepare_packed_embedding", "embed"),
    ("quantization", features.QUANTIZE_ON_LOAD): ("quantize",),
    ("quantization", features.WRITE_CHECKPOINTS): ("write",),
    ("worker", features.TENSOR_PARALLEL): ("all_reduce", "all_gather"),
}
"""By kind and feature: the methods that a plugin must write itself if it claims the feature."""

FEATURE_ARGUMENTS: Mapping[tuple[str, str], tuple[str, ...]] = {("attention", "run"): (features.SINKS,)}
"""By kind and method: the features whose plugins must take an argument of the feature's name."""
