"""A wrong call raises, and never reads or writes outside its arrays."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from core_engine.plugin import ClampedSwiGLU, ConfigError, Routing
from core_engine_builtin.cpu.isa import LIMIT_VARIABLE, NAMES
from torch import zeros

from tests.cpu.backends import attention, batch, expert, kernels, packed


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def blank_expert(inner=4, *, gated=True):
    return expert(zeros(inner, 8) if gated else None, zeros(inner, 8), zeros(8, inner))


def top_2(**settings):
    return Routing(top_k=2, renormalize=True, **settings)


def valid_calls(backend):
    choices = {"chosen": ints([0, 1], [2, 0]), "shares": zeros(2, 2)}
    rows = ints([1, 0, 0], [1, 1, 2])
    scan = {"query": zeros(2, 2, 5), "key": zeros(2, 2, 5), "value": zeros(2, 4, 8), "out": zeros(2, 4, 8)}
    scan |= {"dt": zeros(2, 4), "dt_bias": zeros(4), "rates": zeros(4), "state": zeros(3, 4, 5, 8), "rows": rows}
    x = {"x": zeros(2, 8), "out": zeros(2, 8)}
    experts = backend.prepare_mixture(experts=[blank_expert()] * 3, activation="silu")
    norm = x | {"weight": zeros(8), "eps": 1e-5}
    return {
        "prepare_linear": {"weight": zeros(8, 8), "bias": zeros(8)},
        "prepare_gated": {"gate": zeros(8, 8), "up": zeros(8, 8)},
        "prepare_mixture": {"experts": [blank_expert()], "activation": "silu"},
        "linear": x | {"weight": backend.prepare_linear(weight=zeros(8, 8), bias=None)},
        "embed": {"token_ids": ints(0, 4), "table": backend.prepare_embedding(weight=zeros(5, 8)), "out": zeros(2, 8)},
        "rms_norm": norm,
        "add_rms_norm": norm | {"residual": zeros(2, 8)},
        "rotary": {"query": zeros(2, 3, 8), "key": zeros(2, 1, 8), "positions": ints(0, 4), "cos_sin": zeros(5, 8)},
        "gated_activation": {"gate": zeros(2, 8), "up": zeros(2, 8), "activation": "silu", "out": zeros(2, 8)},
        "scale_add": x | {"factor": 2.0, "addend": zeros(2, 8)},
        "gate": {"gate": zeros(2, 1), "up": zeros(2, 8), "function": "relu", "out": zeros(2, 8)},
        "soft_cap": {"x": zeros(2, 8), "cap": 1.0},
        "route": choices | {"router_logits": zeros(2, 6), "routing": top_2(), "bias": zeros(6), "scales": zeros(6)},
        "mixture": x | {name: tensor.clone() for name, tensor in choices.items()} | {"weights": experts},
        "convolve": x | {"weight": zeros(4, 8), "bias": zeros(8), "silu": True, "state": zeros(3, 3, 8), "rows": rows},
        "gated_delta_rule": scan | {"beta": zeros(2, 4)},
        "selective_scan": scan | {"skip": zeros(4), "dt_limits": (0.0, 1.0)},
    }


WRONG_ROWS = [
    *(ints([1, 0, 0], last) for last in ([3, 0, 0], [-1, 0, 0], [1, 1, 3], [1, 1, -1], [1, 1, 1])),
    ints([1, 0, 0]),
    ints([1, 0], [1, 1]),
    ints([1, 0, 0], [1, 1, 0]).long(),
]
WRONG_SCANS = [
    {"query": zeros(2, 2, 4)},
    {"query": zeros(2, 3, 5), "key": zeros(2, 3, 5)},
    {"query": zeros(2, 0, 5), "key": zeros(2, 0, 5)},
    {"value": zeros(1, 4, 8)},
    {"out": zeros(2, 4, 7)},
    {"dt": zeros(2, 3)},
    {"dt_bias": zeros(3)},
    {"rates": zeros(8)[::2]},
    {"state": zeros(3, 4, 5, 7)},
    {"state": zeros(3, 4, 5, 9)[..., :8]},
    {"state": zeros(1, 4, 5, 8).expand(3, 4, 5, 8)},
    {"state": zeros(0, 4, 5, 8)},
    {"state": zeros(3, 4, 5, 8, dtype=torch.float16)},
]
SCANS = ("gated_delta_rule", "selective_scan")


@pytest.mark.parametrize(
    ("operation", "wrong"),
    [
        ("prepare_linear", {"weight": zeros(8, 0)}),
        ("prepare_linear", {"weight": zeros(8)}),
        ("prepare_linear", {"weight": zeros(8, 8, dtype=torch.int16)}),
        ("prepare_linear", {"bias": zeros(7)}),
        ("prepare_gated", {"up": zeros(9, 8)}),
        ("prepare_mixture", {"experts": []}),
        ("prepare_mixture", {"experts": [expert(zeros(4, 8), zeros(4, 8), zeros(8, 5))]}),
        ("prepare_mixture", {"experts": [expert(zeros(5, 8), zeros(4, 8), zeros(8, 4), biased=True)]}),
        ("prepare_mixture", {"experts": [blank_expert(4), blank_expert(5)]}),
        ("prepare_mixture", {"experts": [expert(None, zeros(4, 8), zeros(8, 4), biased=True)]}),
        ("prepare_mixture", {"experts": [blank_expert(gated=False)], "activation": ClampedSwiGLU(limit=1, alpha=1)}),
        ("prepare_mixture", {"activation": "relu2"}),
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
        ("scale_add", {"addend": zeros(2, 7)}),
        ("scale_add", {"out": zeros(1, 8)}),
        ("scale_add", {"x": zeros(2, 2, 8)}),
        ("gate", {"gate": zeros(2, 2)}),
        ("gate", {"gate": zeros(1, 1)}),
        ("gate", {"out": zeros(2, 1)}),
        ("soft_cap", {"cap": 0.0}),
        ("soft_cap", {"cap": torch.nan}),
        ("soft_cap", {"x": zeros(8, 2).T}),
        ("route", {"router_logits": zeros(3, 6)}),
        ("route", {"router_logits": zeros(2, 1), "bias": None, "scales": None}),
        ("route", {"routing": Routing(top_k=3, renormalize=True)}),
        ("route", {"routing": Routing(top_k=0, renormalize=True), "chosen": ints([], []), "shares": zeros(2, 0)}),
        ("route", {"routing": top_2(groups=4)}),
        ("route", {"routing": top_2(groups=0, top_groups=0)}),
        ("route", {"routing": top_2(groups=2, top_groups=3)}),
        ("route", {"routing": top_2(groups=6, top_groups=1)}),
        ("route", {"bias": zeros(5)}),
        ("route", {"scales": zeros(7)}),
        ("route", {"chosen": ints([0, 0])}),
        ("route", {"chosen": ints([0, 0], [0, 0]).T}),
        ("route", {"chosen": ints([0, 0], [0, 0]).long()}),
        ("mixture", {"chosen": ints([0, 1], [2, 3])}),
        ("mixture", {"chosen": ints([0, 1], [-1, 2])}),
        ("mixture", {"chosen": ints([0, 1]), "shares": zeros(1, 2)}),
        ("mixture", {"shares": zeros(2, 3)}),
        ("mixture", {"x": zeros(2, 7)}),
        ("mixture", {"out": zeros(1, 8)}),
        ("mixture", {"weights": None}),
        ("convolve", {"weight": zeros(4, 7)}),
        ("convolve", {"weight": zeros(3, 8)}),
        ("convolve", {"weight": zeros(0, 8)}),
        ("convolve", {"weight": zeros(65, 8), "state": zeros(3, 64, 8)}),
        ("convolve", {"bias": zeros(7)}),
        ("convolve", {"state": zeros(3, 8, 3).mT}),
        ("convolve", {"state": zeros(72)}),
        ("convolve", {"out": zeros(2, 7)}),
        ("convolve", dict.fromkeys(("x", "out"), zeros(2, 8))),
        ("gated_delta_rule", {"beta": zeros(2, 3)}),
        ("selective_scan", {"skip": zeros(3)}),
        *((operation, wrong) for operation in SCANS for wrong in WRONG_SCANS),
        *((operation, {"rows": rows}) for operation in ("convolve", *SCANS) for rows in WRONG_ROWS),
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


def test_a_sequence_in_two_pieces_is_refused_and_padding_is_not():
    def convolve(*slots):
        arguments = valid_calls(backend := kernels())["convolve"] | {"x": zeros(3, 8), "out": zeros(3, 8)}
        backend.convolve(**arguments | {"rows": ints(*([slot, 0, 0] for slot in slots))})

    with pytest.raises(ValueError, match="must follow each other"):
        convolve(1, 2, 1)
    convolve(0, 2, 0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"bits": 7}, "bits must be"),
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


def attend(backend, cache, tokens=2, heads=6, sinks=None):
    query, key = zeros(tokens, heads, 24), zeros(tokens, 2, 24)
    backend.run(query=query, key=key, value=key, cache=cache, out=query.clone(), sinks=sinks)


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
    with pytest.raises(ValueError, match="one value for each head"):
        attend(backend, cache, sinks=zeros(2))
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
    with pytest.raises(ConfigError, match=f"(?s)CORE_ENGINE_MAX_ISA is 'avx3'.*{', '.join(NAMES)}"):
        kernels()
