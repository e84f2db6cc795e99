"""Launches the programs of LoRA adapters."""

import torch
from core_engine.plugin import LowRankUpdates
from torch import Tensor
from triton import cdiv

from core_engine_builtin.triton.programs.low_rank import expand, shrink

TILE_M, TILE_R, TILE_K, TILE_N = 16, 16, 128, 128


def add(x: Tensor, slots: Tensor, updates: LowRankUpdates, out: Tensor) -> None:
    (count, parts, max_rank, inputs), widths, tokens = updates.down.shape, updates.widths, len(x)
    thin = out.new_empty(tokens, parts, max_rank, dtype=torch.float32)
    shrink[(cdiv(tokens, TILE_M), count, parts * cdiv(max_rank, TILE_R))](
        *(x, x.stride(0), slots, tokens, updates.down, updates.ranks, thin),
        *(parts, max_rank, inputs, x.dim() == 1, TILE_M, TILE_R, TILE_K),
    )
    expand[(cdiv(tokens, TILE_M), count, parts * cdiv(max(widths), TILE_N))](
        *(thin, slots, tokens, updates.up, updates.ranks, out, out.stride(0)),
        *(parts, max_rank, widths, sum(widths), TILE_M, TILE_R, TILE_N),
    )
