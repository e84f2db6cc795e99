"""How a caller names a LoRA adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by the content of its files, so the name and the number are only the caller's labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    """A folder that PEFT wrote, or a name on the hub."""
    base_model_name: str | None = None
