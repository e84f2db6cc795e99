"""A wrong call raises, and never reads or writes outside its arrays."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from core_engine.plugin import ConfigError, ExpertWeights, Routing
from core_engine_builtin.cpu.isa import LIMIT_VARIABLE
from torch import zeros

from tests.cpu.backends import attention, batch, kernels, packed


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def valid_calls(backend):
    def expert(inner):
        return ExpertWeights(gate=zeros(inner, 8), up=zeros(inner, 8), down=zeros(8, inner))

    x = {"x": zeros(2, 8), "out": zeros(2, 8)}
    norm = x | {"weight": zeros(8), "eps": 1e-5}
    return {
        "prepare_linear": {"weight": zeros(8, 8), "bias": zeros(8)},
        "prepare_gated": {"gate": zeros(8, 8), "up": zeros(8, 8)},
        "prepare_experts": {"experts": [expert(4)]},
        "linear": x | {"weight": backend.prepare_linear(weight=zeros(8, 8), bias=None)},
        "embed": {"token_ids": ints(0, 4), "table": backend.prepare_embedding(weight=zeros(5, 8)), "out": zeros(2, 8)},
        "rms_norm": norm,
        "add_rms_norm": norm | {"residual": zeros(2, 8)},
        "rotary": {"query": zeros(2, 3, 8), "key": zeros(2, 1, 8), "positions": ints(0, 4), "cos_sin": zeros(5, 8)},
        "gated_activation": {"gate": zeros(2, 8), "up": zeros(2, 8), "activation": "silu", "out": zeros(2, 8)},
        "experts": x
        | {
            "router_logits": zeros(2, 3),
            "weights": backend.prepare_experts(experts=[expert(4)] * 3),
            "routing": Routing(top_k=2, renormalize=True),
            "activation": "silu",
        },
    }


@pytest.mark.parametrize(
    ("operation", "wrong"),
    [
        ("prepare_linear", {"weight": zeros(8, 0)}),
        ("prepare_linear", {"weight": zeros(8)}),
        ("prepare_linear", {"weight": zeros(8, 8, dtype=torch.int16)}),
        ("prepare_linear", {"bias": zeros(7)}),
        ("prepare_gated", {"up": zeros(9, 8)}),
        ("prepare_experts", {"experts": []}),
        ("prepare_experts", {"experts": [ExpertWeights(gate=zeros(4, 8), up=zeros(4, 8), down=zeros(8, 5))]}),
        ("linear", {"x": zeros(2, 7)}),
        ("linear", {"x": zeros(8, 2).T}),
        ("linear", {"x": zeros(8)}),
        ("linear", {"out": zeros(1, 8)}),
        ("linear", {"out": zeros(2, 8, dtype=torch.bfloat16)}),
        ("linear", {"weight": None}),
        ("embed", {"token_ids": ints(0, 5)}),
        ("embed", {"token_ids": ints(-1, 0)}),
        ("embed", {"token_ids": ints(0, 1).long()}),
        ("embed", {"table": None}),
        ("embed", {"out": zeros(2, 7)}),
        ("rms_norm", {"weight": zeros(7)}),
        ("rms_norm", {"weight": zeros(1).expand(8)}),
        ("rms_norm", {"out": zeros(1, 8)}),
        ("add_rms_norm", {"residual": zeros(2, 7)}),
        ("rotary", {"positions": ints(0, 5)}),
        ("rotary", {"positions": ints(0)}),
        ("rotary", {"cos_sin": zeros(5, 6)}),
        ("gated_activation", {"up": zeros(2, 7)}),
        ("experts", {"router_logits": zeros(2, 4)}),
        ("experts", {"routing": Routing(top_k=4, renormalize=True)}),
        ("experts", {"routing": Routing(top_k=0, renormalize=True)}),
        ("experts", {"weights": None}),
    ],
)
def test_a_wrong_kernel_call_raises(operation, wrong):
    backend = kernels()
    call, arguments = getattr(backend, operation), valid_calls(backend)[operation]
    with pytest.raises((ValueError, TypeError)):
        call(**arguments | wrong)
    call(**arguments)


def test_a_call_without_rows_does_nothing():
    backend = kernels()
    for operation, arguments in valid_calls(backend).items():
        if not operation.startswith("prepare"):
            per_token = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor) and len(v) == 2}
            before = {name: tensor.fill_(3).clone() for name, tensor in per_token.items()}
            getattr(backend, operation)(**arguments | {name: tensor[:0] for name, tensor in per_token.items()})
            torch.testing.assert_close(per_token, before)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"bits": 5}, "bits must be"),
        ({"bits": 3}, "does not fit"),
        ({"scales": zeros(7, 2)}, "a row for each output"),
        ({"groups": zeros(63, dtype=torch.int32)}, "an entry for each input"),
        ({"groups": torch.full((64,), 2, dtype=torch.int32)}, "has no scales"),
        ({"zeros": zeros(8, 1, dtype=torch.uint8)}, "shaped like scales"),
        ({"zeros": None}, "either zeros or a code book"),
        ({"zeros": None, "code_book": zeros(8)}, "entries"),
    ],
)
def test_a_packed_weight_that_contradicts_itself_is_refused(wrong, message):
    with pytest.raises(ValueError, match=message):
        kernels().prepare_linear(weight=replace(packed(8, 64), **wrong), bias=None)


def attend(backend, cache, tokens=2, heads=6):
    query, key = zeros(tokens, heads, 24), zeros(tokens, 2, 24)
    backend.run(query=query, key=key, value=key, cache=cache, out=query.clone())


@pytest.mark.parametrize(
    "wrong",
    [
        {"query_starts": [0, 3]},
        {"query_starts": [1, 2]},
        {"query_starts": [0, 1, 2]},
        {"sequence_lengths": [1]},
        {"sequence_lengths": [17]},
        {"block_tables": [[2]]},
        {"block_tables": [[-1]]},
        {"slots": [16, 32]},
        {"slots": [-1, 17]},
    ],
)
def test_a_wrong_plan_raises(wrong):
    backend = attention()
    plan = replace(batch(16, [([1], range(2))]), **{name: np.array(value, np.int32) for name, value in wrong.items()})
    with pytest.raises(ValueError, match=r"sequence|slot|block"):
        backend.plan(batch=plan)
        attend(backend, backend.allocate_cache(num_blocks=2))


def test_attention_refuses_tensors_caches_and_blocks_that_do_not_fit():
    backend = attention()
    cache = backend.allocate_cache(num_blocks=2)
    backend.plan(batch=batch(16, [([1], range(2))]))
    with pytest.raises(ValueError, match="number of tokens"):
        attend(backend, cache, tokens=3)
    with pytest.raises(ValueError, match="query and out"):
        attend(backend, cache, heads=4)
    with pytest.raises(ValueError, match="another shape"):
        attend(backend, attention(dtype="float16").allocate_cache(num_blocks=2))
    with pytest.raises(TypeError):
        attend(backend, None)
    with pytest.raises(ValueError, match="outside the cache"):
        backend.copy_blocks(cache=cache, sources=np.array([1], np.int32), targets=np.array([2], np.int32))
    with pytest.raises(ValueError, match="multiple"):
        attention(num_heads=5)


def test_an_unknown_instruction_set_is_refused_with_the_known_ones(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "avx3")
    with pytest.raises(ConfigError, match=r"(?s)CORE_ENGINE_MAX_ISA is 'avx3'.*portable, avx2"):
        kernels()
