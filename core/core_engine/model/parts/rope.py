"""Rotary position embeddings."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from core_engine.contracts.model.mixers import Rope
from core_engine.model.builder import Builder
from core_engine.model.program import Buffer

_POSITIONS_AT_ONCE = 1024


def rotate(build: Builder, rope: Rope, query: Buffer, key: Buffer | None) -> None:
    """The first elements of each head, in place. They are in `halves_order` by now."""
    size = 2 * len(rope.frequencies)
    query, idle = query.columns(0, size), build.buffer("no head", size).heads(size)
    key = key.columns(0, size) if key else idle
    calls = [(rope, query, key)]
    if rope.query_growth:
        calls = [(rope, query, idle), (replace(rope, query_growth=None), idle, key)]
    for its_rope, queries, keys in calls:
        if its_rope not in build.rope_tables:
            spare = build.setup.max_tokens if rope.axes else 0
            build.rope_tables[its_rope] = build.on_device(_table(its_rope, build.setup.max_model_len + spare))
        table = build.rope_tables[its_rope]
        build.add(build.kernels.rotary, query=queries, key=keys, positions=build.inputs.positions, cos_sin=table)


def aim_at_images(rope: Rope, table: Tensor, spare: Tensor, positions: Tensor) -> None:
    """Kernels know one position a token. So an image's rows get `spare` rows of the table, put together by axis."""
    table[spare] = table.gather(0, positions[list(rope.axes * 2)].T)


def halves_order(rope: Rope | None, head_dim: int, start: int = 0) -> list[int] | None:
    """Kernels turn two halves. So interleaved pairs, from `start` on, are sorted into halves in the weights."""
    if rope is None or not rope.interleaved:
        return None
    stop = start + 2 * len(rope.frequencies)
    return [*range(start), *range(start, stop, 2), *range(start + 1, stop, 2), *range(stop, head_dim)]


def _table(rope: Rope, length: int) -> Tensor:
    """The cosines and then the sines, for each position. Past a switch all positions follow again."""
    runs = [(rope.frequencies, length)]
    if rope.switch and rope.switch < length:
        runs = [(rope.frequencies, rope.switch), (rope.long_frequencies, length)]
    table, row = torch.empty(sum(count for _, count in runs), 2 * len(rope.frequencies), dtype=torch.float32), 0
    for frequencies, count in runs:
        for first in range(0, count, _POSITIONS_AT_ONCE):
            positions = np.arange(first, min(count, first + _POSITIONS_AT_ONCE), dtype=np.float32)[:, None]
            angles = positions * np.array(frequencies, np.float32)  # NumPy gives the same bits on any threads
            rows = torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)], axis=1)).mul_(rope.scale)
            if rope.query_growth:
                beta, period = rope.query_growth
                rows *= torch.from_numpy(1 + beta * np.log1p(positions // period))
            table[row : row + len(rows)] = rows
            row += len(rows)
    return table
