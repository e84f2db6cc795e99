"""Small ways to call the cpu backends and their oracles."""

from contextlib import contextmanager

import numpy as np
import torch
from core_engine.plugin import AttentionBatch, AttentionSpec, Expert, KernelSpec, PackedWeight, Projection
from core_engine_builtin.cpu.attention import CpuAttention
from core_engine_builtin.cpu.kernels import CpuKernels
from core_engine_builtin.cpu.recording import record

INTEGER_SETS = "avx2_int16", "avx512_vnni"
"""Those that multiply bfloat16 weights and a 16-bit cache as integers."""


def kernels(dtype="float32", kind=CpuKernels):
    return kind(spec=KernelSpec(device="cpu", dtype=dtype, activation_dtype="float32", max_tokens=1024))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def recorded(run):
    """`record`, for a step that must not fall back to running eagerly."""
    replay = record(run)
    assert replay is not run, "the step computes with torch"
    return replay


def output(*shape):
    return torch.full(shape, torch.nan)


def packed(outputs, inputs, bits=4, group=32, levels="zeros", scattered=False, scale_type=torch.float16):
    """`levels` is "zeros", "symmetric" or "book". Scattered groups are uneven, and one is empty."""
    grid = outputs, -(-inputs // group) + scattered
    groups = torch.randint(1, grid[1], (inputs,)) if scattered else torch.arange(inputs) // group
    zeros = torch.randint(2**bits, grid) if levels == "zeros" else torch.full(grid, 2 ** (bits - 1))
    return PackedWeight(
        codes=torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8),
        bits=bits,
        scales=((torch.rand(grid) + 0.5) / (1 if levels == "book" else 2**bits)).to(scale_type),
        groups=groups.int(),
        zeros=None if levels == "book" else zeros.to(torch.uint8),
        code_book=torch.linspace(-1, 1, 2**bits) ** 3 if levels == "book" else None,
    )


def expert(gate, up, down, *, biased=False):
    def projection(weight):
        return Projection(weight=weight, bias=torch.randn(weight.shape[0]) / 4 if biased else None)

    return Expert(gate=None if gate is None else projection(gate), up=projection(up), down=projection(down))


def state_rows(*runs):
    """Each run is a slot, a range of positions and perhaps a dictionary from positions to their snapshots' slots."""
    rows = [[slot, at, dict(*snapshots).get(at, 0)] for slot, positions, *snapshots in runs for at in positions]
    return torch.tensor(rows, dtype=torch.int32)


def relative_error(found, expected):
    """Of the worst row."""
    return ((found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max().item()


def attention(kind=CpuAttention, **settings):
    defaults = {"dtype": "float32", "num_heads": 6, "num_kv_heads": 2, "head_dim": 24, "scale": 0.2, "block_size": 16}
    limits = {"max_sequences": 8, "max_tokens": 1024, "max_sequence_length": 1024}
    return kind(spec=AttentionSpec(device="cpu", activation_dtype="float32", **limits, **defaults | settings))


def batch(block_size, pieces):
    """Each piece is a block table and the range of positions to compute."""
    tables = np.zeros((len(pieces), max(len(table) for table, _ in pieces)), np.int32)
    for row, (table, _) in zip(tables, pieces, strict=True):
        row[: len(table)] = table
    slots = [table[p // block_size] * block_size + p % block_size for table, positions in pieces for p in positions]
    return AttentionBatch(
        query_starts=np.cumsum([0, *(len(positions) for _, positions in pieces)], dtype=np.int32),
        sequence_lengths=np.array([positions.stop for _, positions in pieces], np.int32),
        block_tables=tables,
        slots=np.array(slots, np.int32),
    )
