"""The table of rotary position embeddings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def rope_table(config: Any, head_dim: int, positions: int) -> Tensor:
    """Float32 [positions, head_dim]: the cosines, then the sines."""
    kind, base = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    if kind == "default":
        frequencies, scale = 1.0 / base ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    angles = np.arange(positions, dtype=np.float32)[:, None] * frequencies.numpy()  # the same bits on any threads
    return torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)], axis=1)).mul_(scale)
