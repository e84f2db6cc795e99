"""Launches the programs that choose and rank tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from core_engine_builtin.triton.programs import sampling

MOST_PASSES = 64
"""Each of the best tokens takes a pass over the row."""
WARPS = 16
_LOW_BITS = {torch.bfloat16: 16, torch.float16: 12, torch.float32: 0}


class Form(NamedTuple):
    vocab: int
    tile: int
    low_bits: int


def sample(logits: Tensor, settings: Tensor | None, tokens: Tensor, finite: Tensor) -> None:
    stride = 0 if settings is None else settings.stride(0)
    sampling.sample[(len(logits),)](
        logits, logits.stride(0), settings, stride, tokens, finite, _form(logits), num_warps=WARPS
    )


def best_tokens(logits: Tensor, out: Tensor) -> None:
    sampling.best_tokens[(len(logits),)](
        logits, logits.stride(0), out, out.stride(0), out.shape[1], _form(logits), num_warps=WARPS
    )


def rank_tokens(logits: Tensor, tokens: Tensor, ranks: Tensor, log_sums: Tensor) -> None:
    sampling.rank_tokens[tuple(tokens.shape)](
        *(logits, logits.stride(0), tokens, tokens.stride(0), ranks, ranks.stride(0), log_sums, _form(logits)),
        num_warps=WARPS,
    )


def _form(logits: Tensor) -> Form:
    vocab = logits.shape[1]
    return Form(vocab, min(8192, next_power_of_2(vocab)), _LOW_BITS[logits.dtype])
