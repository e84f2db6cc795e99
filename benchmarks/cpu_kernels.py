"""Times the CPU kernels alone, on random layers of a model's shape, and prints the bandwidth and arithmetic reached.

python benchmarks/cpu_kernels.py --shape small --isa avx2 avx512_bf16 --formats bfloat16 int4
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from core_engine.plugin import AttentionBatch, AttentionSpec, KernelSpec, PackedWeight
from core_engine.trials.kernels.forms import FP8, K_QUANT, MXFP4, NVFP4, SIX_BITS, Form
from core_engine.trials.kernels.forms import random_weight as random_packed_weight
from core_engine_builtin.cpu.attention import CpuAttention
from core_engine_builtin.cpu.isa import LIMIT_VARIABLE, NAMES, choose_isa
from core_engine_builtin.cpu.kernels import CpuKernels
from core_engine_builtin.cpu.recording import record

BLOCK = 16
WORKING_SET = 200e6
"""Bytes of weights or cache that a measurement cycles through, so that they come from memory."""


class Shape(NamedTuple):
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int


SHAPES = {"small": Shape(576, 1536, 9, 3, 64), "1b": Shape(2048, 8192, 32, 8, 64), "7b": Shape(4096, 14336, 32, 8, 128)}
DENSE = "float32", "float16", "bfloat16"
PACKED = {
    "int8": Form(bits=8, group_size=None, symmetric=True),
    "int4": Form(bits=4, symmetric=True),
    "int4_zeros": Form(bits=4, group_size=128),
    "nf4": Form(bits=4, group_size=64, code_book=True, scales="float32"),
    "q8_0": Form(bits=8, symmetric=True),
    "q5_0": Form(bits=5, symmetric=True),
    "q2_k": replace(K_QUANT, bits=2, group_size=16, super_group=16),
    "q3_k": replace(SIX_BITS, bits=3),
    "q4_k": K_QUANT,
    "q5_k": replace(K_QUANT, bits=5),
    "q6_k": SIX_BITS,
    "fp8": FP8,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
ATTENTION_SIZES = (1, 2050, 1), (32, 200, 1), (1, 512, 512)
"""Sequences, their length and their queries: long decode, batched decode and prefill."""


class Work(NamedTuple):
    name: str
    run: Callable[[], None]
    bytes: float
    operations: float


def random_weight(form: str, outputs: int, inputs: int) -> torch.Tensor | PackedWeight:
    if form in DENSE:
        return torch.empty(outputs, inputs, dtype=getattr(torch, form)).uniform_(-0.05, 0.05)
    return random_packed_weight(outputs, inputs, PACKED[form], torch.default_generator)


def mlp_work(shape: Shape, form: str, row_counts: list[int]) -> Iterator[Work]:
    dtype = form if form in DENSE else "bfloat16"
    kernels = CpuKernels(spec=KernelSpec(device="cpu", dtype=dtype, activation_dtype="float32", max_tokens=2**16))
    up, down = random_weight(form, shape.inner, shape.width), random_weight(form, shape.width, shape.inner)
    weights = 3 * shape.inner * shape.width
    held = (
        kernels.prepare_embedding(weight=up)
        if isinstance(up, torch.Tensor)
        else kernels.prepare_packed_embedding(weight=up)[0]
    )
    layer_bytes = 3 * held.nbytes
    layers = [
        (kernels.prepare_gated(gate=up, up=up), kernels.prepare_linear(weight=down, bias=None))
        for _ in range(int(WORKING_SET / layer_bytes) + 1)
    ]

    def work(rows: int) -> Work:
        x, inner, out = (torch.randn(rows, width) for width in (shape.width, shape.inner, shape.width))
        used = layers if rows < 128 else layers[: len(layers) // 4 + 1]

        def run() -> None:
            for gated, linear in used:
                kernels.gated_linear(x=x, weight=gated, activation="silu", out=inner)
                kernels.linear(x=inner, weight=linear, out=out)

        return Work(f"{form} MLP, {rows} rows", run, layer_bytes * len(used), 2 * weights * len(used) * rows)

    return map(work, row_counts)


def attention_work(shape: Shape, sequences: int, length: int, queries: int) -> Work:
    tokens, width = sequences * queries, -(-length // BLOCK)
    backend = CpuAttention(
        spec=AttentionSpec(
            device="cpu",
            dtype="bfloat16",
            activation_dtype="float32",
            num_heads=shape.heads,
            num_kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            scale=shape.head_dim**-0.5,
            block_size=BLOCK,
            max_sequences=sequences,
            max_tokens=tokens,
            max_sequence_length=length,
        )
    )
    tables = np.arange(1, 1 + sequences * width, dtype=np.int32).reshape(sequences, width)
    size = sequences * width * backend.bytes_per_block()
    caches = [
        backend.allocate_cache(num_blocks=1 + tables.size) for _ in range(int(WORKING_SET / size / queries**0.5) + 1)
    ]

    query = torch.randn(tokens, shape.heads, shape.head_dim)
    key, out = query[:, : shape.kv_heads], torch.empty_like(query)

    for cache in caches:  # Pages that were never written would all be read from the system's one page of zeros.
        backend.copy_blocks(cache=cache, sources=np.zeros(tables.size, np.int32), targets=tables.ravel())
    positions = np.arange(length - queries, length, dtype=np.int32)
    backend.plan(
        batch=AttentionBatch(
            query_starts=np.arange(sequences + 1, dtype=np.int32) * queries,
            sequence_lengths=np.full(sequences, length, dtype=np.int32),
            block_tables=tables,
            slots=(tables[:, positions // BLOCK] * BLOCK + positions % BLOCK).ravel(),
        )
    )

    def run() -> None:
        for cache in caches:
            backend.run(query=query, key=key, value=key, cache=cache, out=out)

    operations = 4 * tokens * (length - queries / 2) * shape.heads * shape.head_dim
    return Work(f"attention, {sequences} x {queries} of {length}", run, size * len(caches), operations * len(caches))


def report(work: Work, seconds: float) -> None:
    times: list[float] = []
    replay, end = record(work.run), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        replay()
        times.append(time.perf_counter() - start)
    giga = float(np.median(times[1:])) * 1e9
    print(f"{choose_isa().name:12} {work.name:32} {work.bytes / giga:6.1f} GB/s {work.operations / giga:7.1f} Gop/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["small"])
    parser.add_argument("--isa", nargs="+", choices=NAMES, default=NAMES[-1:])
    parser.add_argument(
        "--formats", nargs="*", choices=[*DENSE, *PACKED, "attention"], default=["bfloat16", "int4", "attention"]
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 32, 512])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each line; the median run is reported")
    args = parser.parse_args()
    for shape in map(SHAPES.__getitem__, args.shape):
        print(shape)
        for os.environ[LIMIT_VARIABLE] in args.isa:
            for form in args.formats:
                if form == "attention":
                    works: Iterator[Work] = (attention_work(shape, *sizes) for sizes in ATTENTION_SIZES)
                else:
                    works = mlp_work(shape, form, args.rows)
                for work in works:
                    report(work, args.seconds)


if __name__ == "__main__":
    main()
