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
from core_engine.plugin import (
    AttentionBatch,
    AttentionSpec,
    ClampedSwiGLU,
    Expert,
    KernelSpec,
    LowRankUpdates,
    Projection,
    Routing,
)
from core_engine.trials.kernels.forms import FP8, K_QUANT, MXFP4, NVFP4, SIX_BITS, Form, random_weight
from core_engine_builtin.triton import device
from core_engine_builtin.triton.attention import TritonAttention
from core_engine_builtin.triton.kernels import TritonKernels
from core_engine_builtin.triton.programs import attention as paged
from core_engine_builtin.triton.programs import low_rank, products, recurrent, routing, sampling, unpacking
from core_engine_builtin.triton.programs import pointwise as by_token
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
"""sm_80's code also runs on sm_86 and sm_89, which have this much."""
HALF = "float16" if sys.argv[1:2] == ["75"] else "bfloat16"


class StandInDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def attention(steps, dtype=HALF, head_dim=128, **settings):
    """Each step lists the number of queries of its sequences."""
    spec = AttentionSpec(
        **{"device": "cpu", "dtype": dtype, "activation_dtype": dtype, "num_heads": 7, "num_kv_heads": 1}
        | {"head_dim": head_dim, "scale": 0.1, "block_size": 16, "max_sequences": 32, "max_tokens": 256}
        | {"max_sequence_length": 4096, **settings}
    )
    if TritonAttention.unsupported(spec=spec):
        return
    backend = TritonAttention(spec=spec)
    cache = backend.allocate_cache(num_blocks=2)
    for queries in steps:
        tokens = sum(queries)
        batch = AttentionBatch(
            query_starts=np.cumsum([0, *queries], dtype=np.int32),
            sequence_lengths=np.array(queries, np.int32),
            block_tables=np.zeros((len(queries), 256), np.int32),
            slots=np.zeros(tokens, np.int32),
            last_visible=np.zeros(tokens, np.int32) if spec.bidirectional else None,
        )
        backend.plan(batch=batch)
        query, key, value = torch.empty(tokens, 9, head_dim, dtype=cache.dtype).split([7, 1, 1], dim=1)
        sinks = torch.zeros(7) if spec.sinks else None
        backend.run(query=query, key=key, value=value, cache=cache, out=query.new_empty(query.shape), sinks=sinks)


def kernels(dtype=HALF):
    spec = KernelSpec(device="cpu", dtype=dtype, activation_dtype=dtype, max_tokens=1024, packed_weights=True)
    return TritonKernels(spec=spec), lambda *shape: torch.zeros(shape, dtype=getattr(torch, dtype))


def packed(form, outputs=64, inputs=4096):
    return random_weight(outputs, inputs, form, torch.Generator())


def linear(rows, weight, dtype=HALF):
    backend, new = kernels(dtype)
    outputs, inputs = weight.shape
    prepared = backend.prepare_linear(weight=weight, bias=new(outputs))
    for tokens in rows:
        backend.linear(x=new(tokens, inputs), weight=prepared, out=new(tokens, outputs))


def experts(rows, weight, dtype=HALF, activation="silu", **routing):
    backend, new = kernels(dtype)
    width = weight.shape[0]
    one = Projection(weight=weight, bias=None if activation == "silu" else new(width))
    weights = backend.prepare_mixture(experts=[Expert(gate=one, up=one, down=one)] * 6, activation=activation)
    by_expert = torch.zeros(6) if routing else None
    routing = Routing(top_k=2, renormalize=True, **routing)
    for tokens in rows:
        choices = {"chosen": torch.zeros(tokens, 2, dtype=torch.int32), "shares": torch.zeros(tokens, 2)}
        backend.route(router_logits=new(tokens, 6), routing=routing, bias=by_expert, scales=by_expert, **choices)
        backend.mixture(x=new(tokens, width), weights=weights, out=new(tokens, width), **choices)


def states(rows):
    backend, new = kernels()
    for tokens in rows:
        x, heads, scalars, floats = new(tokens, 4096), new(tokens, 16, 128), new(tokens, 16), torch.zeros(16)
        common = {"state": torch.zeros(1), "rows": torch.zeros(3, 1024, dtype=torch.int32).T[:tokens]}
        backend.convolve(x=x, weight=torch.zeros(4, 4096), bias=torch.zeros(4096), silu=True, out=x, **common)
        common |= dict.fromkeys(("query", "key", "value", "out"), heads) | {"dt_bias": floats, "rates": floats}
        backend.gated_delta_rule(beta=scalars, dt=scalars, **common)
        backend.selective_scan(dt=scalars, dt_limits=(0, float("inf")), skip=floats, **common)


def adapters(rows):
    backend, new = kernels()
    ranks = torch.zeros(4, 3, dtype=torch.int32)
    updates = LowRankUpdates(down=new(4, 3, 64, 1024), up=new(4, 64, 1536), ranks=ranks, widths=(1024, 256, 256))
    for count in rows:
        slots = torch.zeros(count, dtype=torch.int32)
        for x in new(count, 1024), slots:
            backend.add_low_rank(x=x, slots=slots, updates=updates, out=new(count, 1536))


def tokens(rows, dtype=HALF):
    backend, new = kernels(dtype)
    for count in rows:
        logits, (chosen, finite) = new(count, 128256), torch.zeros(2, count, dtype=torch.int32)
        for settings in None, torch.zeros(count, 5):
            backend.sample(logits=logits, settings=settings, tokens=chosen, finite=finite)
        best = torch.zeros(count, count, dtype=torch.int32)
        backend.best_tokens(logits=logits, out=best)
        backend.rank_tokens(logits=logits, tokens=best, ranks=best, log_sums=torch.zeros(count))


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
        backend.gate(gate=x[:, :1], up=x, function="sigmoid", out=x)
        backend.scale_add(x=x, factor=2, addend=x, out=x)
        backend.soft_cap(x=x, cap=30)


GPTQ, ACT_ORDER = Form(bits=4, group_size=128), Form(bits=8, group_size=128, act_order=True)
NF4 = Form(bits=4, group_size=64, code_book=True, scales="float32")
CLAMPED = ClampedSwiGLU(limit=7.0, alpha=1.702)

# A name that ends in "again" repeats the one before it at other batch sizes.
WORKLOADS = {
    "attention": lambda: attention([[1, 9], [1] * 9]),
    "attention again": lambda: attention([[1], [1] * 16, [16], [1, 1, 1, 200, 3]]),
    "attention with everything": lambda: attention(
        [[1]], "float16", 80, sliding_window=512, soft_cap=50.0, sinks=True, bidirectional=True
    ),
    "pointwise": lambda: pointwise([1]),
    "pointwise again": lambda: pointwise([2, 16, 33]),
    "4 bits": lambda: linear([1, 2, 17, 65, 513], packed(GPTQ)),
    "4 bits again": lambda: linear([3, 16, 32, 128, 272, 1024], packed(GPTQ)),
    "other forms": lambda: [linear([1], packed(form)) for form in (ACT_ORDER, NF4, K_QUANT, SIX_BITS, FP8, NVFP4)],
    "experts": lambda: experts([1, 2, 64], torch.zeros(1024, 1024)),
    "experts again": lambda: experts([3, 16, 65, 500], torch.zeros(1024, 1024)),
    "states": lambda: states([1]),
    "states again": lambda: states([2, 16, 33]),
    "adapters": lambda: adapters([1]),
    "adapters again": lambda: adapters([2, 16, 33]),
    "tokens": lambda: tokens([1]),
    "tokens again": lambda: tokens([2, 16, 33]),
}
MORE_WORKLOADS = {
    **{f"attention, head size {n}": lambda n=n: attention([[1, 9]], head_dim=n) for n in (64, 192, 256, 512, 576)},
    "attention, odd sizes": lambda: attention([[1, 9]], head_dim=10, block_size=3),
    "attention, float32": lambda: attention([[1, 9]], "float32"),
    "attention, float32, head size 512": lambda: attention([[1, 9]], "float32", 512),
    "float32 4 bits": lambda: linear([1, 2, 513], packed(GPTQ), "float32"),
    "float32 tokens": lambda: tokens([1], "float32"),
    "groups of 8": lambda: linear([1, 2, 17, 65, 513], packed(Form(bits=4, group_size=8), inputs=200)),
    **{
        f"{name}, more rows": lambda form=form: linear([2, 17, 65, 513], packed(form))
        for name, form in {"NF4": NF4, "act-order": ACT_ORDER, "Q4_K": K_QUANT, "Q6_K": SIX_BITS, "FP8": FP8}.items()
    },
    "MXFP4 experts": lambda: experts([1, 2, 64, 500], packed(MXFP4, 1024, 1024), activation=CLAMPED),
    "grouped experts": lambda: experts([1, 2], torch.zeros(256, 256), HALF, "relu2", score="sigmoid", groups=3),
    "float32 experts": lambda: experts([1, 2], torch.zeros(256, 256), "float32"),
}


def fits(kernel, capability):
    """Triton itself looks only when it loads the kernel."""
    return kernel.metadata.shared <= SHARED_MEMORY[capability] and (kernel.metadata.tmem_size or 0) <= 512


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_workloads(capability, names):
    triton.runtime.driver.set_active(StandInDriver(capability))
    device.card = lambda name: device.Card(divmod(capability, 10), 2, SHARED_MEMORY[capability])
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
    modules = (paged, by_token, low_rank, products, recurrent, routing, sampling, unpacking)
    found = {name: f for module in modules for name, f in vars(module).items() if isinstance(f, triton.JITFunction)}
    return {
        name
        for name in found
        if not any(re.search(rf"\b{name}\(", f.src) for other, f in found.items() if other != name)
    }


if __name__ == "__main__":
    capability, *more = sys.argv[1:]
    never_launched = programs()
    for name, kernel in compile_workloads(int(capability), MORE_WORKLOADS if more else WORKLOADS):
        facts = {
            "workload": name,
            "program": kernel.name,
            "fits": fits(kernel, int(capability)),
        }
        print(json.dumps(facts | {"spilled": spilled_bytes(kernel), "tf32": ".tf32" in kernel.asm["ptx"]}))
        never_launched.discard(kernel.name)
    print(json.dumps(sorted(never_launched)))
