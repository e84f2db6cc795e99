"""What the backends need to know of their device, which under Triton's interpreter may be the host."""

import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import torch
from core_engine.plugin import IntArray
from torch import Tensor
from triton import knobs

OLDEST = (7, 5)
AMPERE = (8, 0)


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_memory: int
    """The most bytes that one program may have."""

    def has_tensor_cores_for(self, dtype: torch.dtype) -> bool:
        """Triton uses none before Ampere, and TF32 is not float32."""
        return self.capability >= AMPERE and dtype != torch.float32


def card(device: str) -> Card:
    if device == "cpu":
        return Card(AMPERE, processors=2, shared_memory=163 * 1024)
    found: Any = torch.cuda.get_device_properties(device)
    return Card((found.major, found.minor), found.multi_processor_count, found.shared_memory_per_block_optin)


def unsupported(device: str, activation_dtype: str) -> list[str]:
    if knobs.runtime.interpret and activation_dtype == "bfloat16":
        return ["Triton's interpreter cannot compute in bfloat16"]
    if device == "cpu" or not torch.cuda.is_available():
        return []
    major, minor = capability = torch.cuda.get_device_capability(device)
    if capability < OLDEST:
        return [f"it needs compute capability 7.5 (Turing) or later, and the card has {major}.{minor}"]
    if capability < AMPERE and activation_dtype == "bfloat16":
        return [f"bfloat16 needs compute capability 8.0, and the card has {major}.{minor}; use dtype='float16'"]
    if not knobs.runtime.interpret and not (headers := Path(sysconfig.get_path("include"), "Python.h")).exists():
        return [f"Triton compiles against {headers}, which is missing; install Python's headers (python3-dev)"]
    return []


def staged(array: IntArray, device: str) -> Tensor:
    """A source for a copy that does not wait. torch reuses pinned memory only after the copies that read it."""
    tensor = torch.from_numpy(array)
    return tensor if device == "cpu" else tensor.pin_memory()
