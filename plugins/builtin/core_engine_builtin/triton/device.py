"""What the backends need to know of their device, which under Triton's interpreter is the host."""

import torch
from core_engine.plugin import IntArray
from torch import Tensor
from triton import knobs


def unsupported(device: str, activation_dtype: str) -> list[str]:
    if knobs.runtime.interpret:
        return ["Triton's interpreter cannot compute in bfloat16"] if activation_dtype == "bfloat16" else []
    if torch.cuda.is_available() and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return [f"it needs compute capability 8.0 (Ampere) or later, and the card has {capability[0]}.{capability[1]}"]
    return []


def processors(device: str) -> int:
    return 2 if device == "cpu" else int(torch.cuda.get_device_properties(device).multi_processor_count)


def staged(array: IntArray, device: str) -> Tensor:
    """A source for a copy that does not wait. torch reuses pinned memory only after the copies that read it."""
    tensor = torch.from_numpy(array)
    return tensor if device == "cpu" else tensor.pin_memory()
