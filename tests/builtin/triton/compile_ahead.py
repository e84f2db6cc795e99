"""Compiles, without a card, the programs that the triton backends launch.

    python compile_ahead.py 90 [more]

The backends run on host tensors, and a stand-in for Triton's driver names the target. Each launch goes through
Triton's own specialization and compiler, down to machine code, and is then dropped. It prints a line of JSON for each
compilation, and last the programs that were never launched.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from core_engine.plugin import AttentionBatch, AttentionSpec, ExpertWeights, KernelSpec, PackedWeight, Routing
from core_engine_builtin.triton.attention import TritonAttention
from core_engine_builtin.triton.kernels import TritonKernels
from core_engine_builtin.triton.programs import attention as paged
from core_engine_builtin.triton.programs import pointwise as by_token
from core_engine_builtin.triton.programs import products, routing, unpacking
from triton.backends.compiler import GPUTarget


class StandInDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def attention(steps, dtype="bfloat16", head_dim=128, **settings):
    """Each step lists the number of queries of its sequences."""
    spec = AttentionSpec(
        **{"device": "cpu", "dtype": dtype, "activation_dtype": dtype, "num_heads": 7, "num_kv_heads": 1}
        | {"head_dim": head_dim, "scale": 0.1, "block_size": 16, "max_sequences": 32, "max_tokens": 256}
        | {"max_sequence_length": 4096, **settings}
    )
    backend = TritonAttention(spec=spec)
    cache = backend.allocate_cache(num_blocks=2)
    for queries in steps:
        tokens = sum(queries)
        batch = AttentionBatch(
            query_starts=np.cumsum([0, *queries], dtype=np.int32),
            sequence_lengths=np.array(queries, np.int32),
            block_tables=np.zeros((len(queries), 256), np.int32),
            slots=np.zeros(tokens, np.int32),
        )
        backend.plan(batch=batch)
        query, key, value = torch.empty(tokens, 9, head_dim, dtype=cache.dtype).split([7, 1, 1], dim=1)
        backend.run(query=query, key=key, value=value, cache=cache, out=query.new_empty(query.shape))


def kernels(dtype="bfloat16"):
    spec = KernelSpec(device="cpu", dtype=dtype, activation_dtype=dtype, max_tokens=512, packed_weights=True)
    return TritonKernels(spec=spec), lambda *shape: torch.zeros(shape, dtype=getattr(torch, dtype))


def packed(outputs=64, inputs=4096, bits=4, group=128, code_book=False, act_order=False):
    groups = torch.arange(inputs, dtype=torch.int32)
    return PackedWeight(
        codes=torch.zeros(outputs, inputs, dtype=torch.uint8),
        bits=bits,
        scales=torch.ones(outputs, inputs // group, dtype=torch.float32 if code_book else torch.float16),
        groups=groups % (inputs // group) if act_order else groups // group,
        zeros=None if code_book else torch.zeros(outputs, inputs // group, dtype=torch.uint8),
        code_book=torch.zeros(2**bits) if code_book else None,
    )


def linear(rows, weight, dtype="bfloat16"):
    backend, new = kernels(dtype)
    outputs, inputs = weight.shape
    prepared = backend.prepare_linear(weight=weight, bias=new(outputs))
    for tokens in rows:
        backend.linear(x=new(tokens, inputs), weight=prepared, out=new(tokens, outputs))


def experts(rows, weight, dtype="bfloat16"):
    backend, new = kernels(dtype)
    width = weight.shape[0]
    weights = backend.prepare_experts(experts=[ExpertWeights(gate=weight, up=weight, down=weight)] * 6)
    for tokens in rows:
        backend.experts(
            x=new(tokens, width),
            router_logits=new(tokens, 6),
            weights=weights,
            routing=Routing(top_k=2, renormalize=True),
            activation="silu",
            out=new(tokens, width),
        )


def pointwise(rows):
    backend, new = kernels()
    for tokens in rows:
        x, heads = new(tokens, 3584), new(tokens, 28, 128)
        backend.add_rms_norm(x=x, residual=x, weight=new(3584), eps=1e-5, out=x)
        backend.rms_norm(x=heads, weight=new(128), eps=1e-5, out=heads)
        positions = torch.zeros(2 * tokens, dtype=torch.int32)[tokens:]
        backend.rotary(query=heads, key=heads[:, :4], positions=positions, cos_sin=torch.zeros(8, 128))
        for activation in ("silu", "gelu", "gelu_tanh"):
            backend.gated_activation(gate=x, up=x, activation=activation, out=x)


# A name that ends in "again" repeats the one before it at other batch sizes.
WORKLOADS = {
    "attention": lambda: attention([[1, 9], [1] * 9]),
    "attention again": lambda: attention([[1], [1] * 16, [16], [1, 1, 1, 200, 3]]),
    "attention, window and soft cap": lambda: attention([[1, 9]], "float16", 80, sliding_window=512, soft_cap=50.0),
    "pointwise": lambda: pointwise([1]),
    "pointwise again": lambda: pointwise([2, 16, 33]),
    "4 bits": lambda: linear([1, 2, 17, 257], packed()),
    "4 bits again": lambda: linear([3, 16, 32, 128, 272], packed()),
    "8 bits, act-order": lambda: linear([1], packed(bits=8, act_order=True), "float16"),
    "code book": lambda: linear([1], packed(group=64, code_book=True)),
    "experts": lambda: experts([1, 2, 64], torch.zeros(1024, 1024)),
    "experts again": lambda: experts([3, 16, 65, 500], torch.zeros(1024, 1024)),
}
MORE_WORKLOADS = {
    "attention, head size 64": lambda: attention([[1, 9]], head_dim=64),
    "attention, head size 256": lambda: attention([[1, 9]], head_dim=256),
    "attention, head size 512": lambda: attention([[1, 9]], head_dim=512),
    "attention, odd sizes": lambda: attention([[1, 9]], head_dim=10, block_size=3),
    "attention, float32": lambda: attention([[1, 9]], "float32"),
    "attention, float32, head size 512": lambda: attention([[1, 9]], "float32", 512),
    "float32 4 bits": lambda: linear([1, 2, 257], packed(), "float32"),
    "groups of 8": lambda: linear([1, 2, 17, 257], packed(inputs=200, group=8)),
    "code book, more rows": lambda: linear([2, 17, 257], packed(group=64, code_book=True)),
    "act-order, more rows": lambda: linear([2, 17, 257], packed(bits=8, act_order=True), "float16"),
    "packed experts": lambda: experts([1, 2, 64], packed(1024, 1024, group=32)),
    "float32 experts": lambda: experts([1, 2], torch.zeros(256, 256), "float32"),
}


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_workloads(capability, names):
    triton.runtime.driver.set_active(StandInDriver(capability))
    launch, compiled = triton.JITFunction.run, {}

    def only_compile(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        compiled.setdefault(kernel.hash, kernel)

    triton.JITFunction.run = only_compile
    for name in names:
        known = len(compiled)
        (WORKLOADS | MORE_WORKLOADS)[name]()
        for kernel in list(compiled.values())[known:]:
            yield name, kernel


def programs():
    """Those that the host launches: they have no caller among the others."""
    modules = (paged, by_token, products, routing, unpacking)
    found = {name: f for module in modules for name, f in vars(module).items() if isinstance(f, triton.JITFunction)}
    return {name for name in found if not any(f"{name}(" in f.src for other, f in found.items() if other != name)}


if __name__ == "__main__":
    capability, *more = sys.argv[1:]
    never_launched = programs()
    for name, kernel in compile_workloads(int(capability), MORE_WORKLOADS if more else WORKLOADS):
        facts = {"workload": name, "program": kernel.name, "shared": kernel.metadata.shared}
        print(json.dumps(facts | {"spilled": spilled_bytes(kernel), "tf32": ".tf32" in kernel.asm["ptx"]}))
        never_launched.discard(kernel.name)
    print(json.dumps(sorted(never_launched)))
