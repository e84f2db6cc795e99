"""What kernels are put through, smallest first."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import nan
from typing import get_args

from core_engine.contracts.kernels import Activation, ClampedSwiGLU, GateFunction, Routing
from core_engine.trials.kernels import operations as op
from core_engine.trials.kernels import sampling
from core_engine.trials.kernels.forms import DENSE, FP8, K_QUANT, MXFP4, NVFP4, SIX_BITS, Form
from core_engine.trials.kernels.runs import PADDING, Run
from core_engine.trials.kernels.scenario import Scenario, on_state, scenario

TOP_2 = Routing(top_k=2, renormalize=True)
GROUPED = Routing(top_k=3, renormalize=True, score="sigmoid", groups=4, top_groups=2)
CLAMPED = ClampedSwiGLU(limit=1.0, alpha=1.3)
ALL_BIASES = ("gate", "up", "down")
FOUR_BITS = Form(bits=4)
ACT_ORDER = Form(bits=4, act_order=True)
CODE_BOOK = Form(bits=4, code_book=True, group_size=64, scales="float32")


def dense_scenarios() -> Iterator[Scenario]:
    yield scenario(op.linear, outputs=16, inputs=32)
    yield scenario(op.linear, "with a bias", outputs=16, inputs=32, bias=True)
    yield scenario(op.linear, "of odd sizes", outputs=67, inputs=45, bias=True)
    yield scenario(op.linear, "of a transposed weight", outputs=24, inputs=40, form=Form(transposed=True))
    yield scenario(op.linear, "of a shard", outputs=24, inputs=40, form=Form(shard=True))
    yield scenario(op.rms_norm, shape=(32,))
    yield scenario(op.rms_norm, "in place, of odd width", shape=(77,), in_place=True)
    yield scenario(op.rms_norm, "of each head, in place", shape=(3, 24), in_place=True)
    yield scenario(op.rms_norm, "of each head", shape=(2, 64))
    yield scenario(op.rms_norm, "of values as small as eps", shape=(32,), size=0.002)
    yield scenario(op.rms_norm, "of values whose squares overflow float16", shape=(32,), size=500.0)
    yield scenario(op.add_rms_norm, width=32)
    yield scenario(op.add_rms_norm, "in place, of values as small as eps", width=77, size=0.002, in_place=True)
    yield scenario(op.layer_norm, width=32)
    yield scenario(op.layer_norm, "into the addend, of odd width", width=77, out="addend")
    yield scenario(op.layer_norm, "in place, of values as small as eps", width=32, size=0.002, out="x")
    for heads, kv_heads, head_dim in (2, 2, 16), (9, 3, 64), (3, 1, 20), (4, 1, 128):
        detail = f"of {heads} and {kv_heads} heads of {head_dim}"
        yield scenario(op.rotary, detail, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    yield scenario(op.rotary, "of the first part of each head", heads=4, kv_heads=2, head_dim=16, after=48)
    yield scenario(op.rotary, "of the last part of each head", heads=3, kv_heads=1, head_dim=12, before=32)
    yield scenario(op.rotary, "of more keys than queries", tokens=(3,), heads=1, kv_heads=3, head_dim=16)
    for activation in get_args(Activation):
        yield scenario(op.gated_activation, activation, width=32, activation=activation)
        detail = f"{activation} in place, of values that overflow exp"
        yield scenario(op.gated_activation, detail, width=77, activation=activation, size=100.0, in_place=True)
    yield scenario(op.embed, vocabulary=70, width=45)
    yield scenario(op.tied, "embedding and head", vocabulary=131, width=45)
    for activation in get_args(Activation):
        yield scenario(op.gated_linear, activation, outputs=75, inputs=40, activation=activation)
        yield scenario(op.activated_linear, activation, outputs=75, activation=activation)
    yield scenario(op.activated_linear, "without a bias", outputs=64, activation="gelu", bias=False)
    yield scenario(op.experts, "top 2 of 4", forms=[DENSE] * 4, routing=TOP_2)
    top_3 = Routing(top_k=3, renormalize=False)
    detail = "top 3 of 5, not renormalized"
    yield scenario(op.experts, detail, forms=[DENSE] * 5, routing=top_3, activation="gelu_tanh", width=40, inner=50)
    yield scenario(op.experts, "with NaN among the logits", tokens=(1, 7), forms=[DENSE] * 4, routing=TOP_2, nan=True)
    yield from _pointwise_scenarios()
    yield scenario(op.linear_by_head, heads=3, outputs=16, inputs=32)
    yield scenario(op.linear_by_head, "of odd sizes, with a rest", heads=2, outputs=21, inputs=13, rest=6)
    yield scenario(op.add_low_rank, inputs=32, widths=(16,), rank=4)
    yield scenario(op.add_low_rank, "of three parts of odd sizes", inputs=141, widths=(131, 7, 20), rank=19)
    yield scenario(op.add_low_rank, "of an embedding", inputs=50, widths=(45,), rank=5, of_ids=True)
    yield from _routing_scenarios()
    yield from _mixture_scenarios()
    yield from _state_scenarios()
    yield from _sampling_scenarios()
    yield scenario(op.rms_norm, "of wide rows", tokens=(2,), shape=(5000,))
    yield scenario(op.linear, "of many tokens", tokens=(8, 64, 150), outputs=200, inputs=576, bias=True)
    yield scenario(op.linear, "of many inputs", tokens=(1, 9), outputs=40, inputs=4200)
    yield scenario(op.gated_linear, "of many tokens", tokens=(150,), outputs=136, inputs=192)
    yield scenario(op.experts, "of many tokens", tokens=(150,), forms=[DENSE] * 3, routing=TOP_2)


def _pointwise_scenarios() -> Iterator[Scenario]:
    yield scenario(op.scale_add, width=32)
    yield scenario(op.scale_add, "without an addend", width=77, adds=False)
    yield scenario(op.scale_add, "without an addend, in place", width=77, adds=False, out="x")
    for out in "x", "addend":
        yield scenario(op.scale_add, f"into {out}", width=77, out=out)
    for function in get_args(GateFunction):
        yield scenario(op.gate, function, width=32, function=function)
    for out in "gate", "up":
        yield scenario(op.gate, f"into {out}", width=77, function="sigmoid", out=out)
    yield scenario(op.gate, "of one tensor in all three places", width=77, function="relu", out="both")
    yield scenario(op.gate, "of one column, into up", width=77, function="sigmoid", one_column=True, out="up")
    yield scenario(op.gate, "of values that overflow exp", width=77, function="sigmoid", size=100.0)
    yield scenario(op.soft_cap, width=32)
    yield scenario(op.soft_cap, "of values that overflow exp", width=77, size=500.0)
    yield scenario(op.soft_cap, "of wide rows", tokens=(2,), width=9001)


def _routing_scenarios() -> Iterator[Scenario]:
    route = partial(scenario, op.route)
    for score in "softmax", "sigmoid":
        plain = Routing(top_k=3, renormalize=False, score=score)
        yield route(f"by {score}", experts=7, routing=plain)
        yield route(f"by {score}, renormalized", experts=8, routing=replace(plain, renormalize=True))
        yield route(f"by {score}, with a bias", experts=7, routing=plain, bias=True)
    yield route("with scales", experts=7, routing=TOP_2, scales=True)
    yield route("among equal logits", experts=9, routing=Routing(top_k=4, renormalize=True), ties=True)
    yield route("to every expert", experts=3, routing=Routing(top_k=3, renormalize=True))
    yield route("in groups", experts=12, routing=GROUPED)
    yield route("in groups of one", experts=4, routing=replace(GROUPED, top_k=2))
    yield route("in groups, by softmax", experts=12, routing=replace(GROUPED, score="softmax"), bias=True)
    many = replace(GROUPED, top_k=8, groups=8, top_groups=3)
    yield route("among many, with everything", tokens=(1, 70), experts=136, routing=many, bias=True, scales=True)


def _mixture_scenarios() -> Iterator[Scenario]:
    mixture = partial(scenario, op.mixture, tokens=(1, 7), forms=[DENSE] * 3, routing=TOP_2)
    for activation in get_args(Activation):
        yield mixture(activation, activation=activation)
    yield mixture("relu2", activation="relu2")
    yield mixture("clamped", activation=CLAMPED)
    for name in ALL_BIASES:
        yield mixture(f"with a bias on {name}", tokens=(3,), biased=(name,))
    yield mixture("relu2, of odd sizes with biases", activation="relu2", biased=ALL_BIASES, width=45, inner=50)
    yield mixture("clamped, of odd sizes with biases", activation=CLAMPED, biased=ALL_BIASES, width=45, inner=50)
    routings = {
        "softmax": TOP_2,
        "sigmoid": replace(TOP_2, score="sigmoid"),
        "groups": replace(GROUPED, groups=2, top_groups=1, top_k=1),
    }
    for name, routing in routings.items():
        yield mixture(
            f"with NaN among the logits, by {name}", tokens=(7,), forms=[DENSE] * 4, routing=routing, nan=True
        )
    yield mixture("of many tokens", tokens=(150,))


def _state_scenarios() -> Iterator[Scenario]:
    mixed = [[Run(4, 0, 7), Run(1, 0, 1)], [Run(1, 1, 2), Run(3, 0, 2), Run(4, 7, 12)], [Run(3, 2, 3), Run(4, 12, 13)]]
    # Snapshots come before a convolution's state is full, in the middle, at the end, and of a lone token.
    snapshots = [
        [Run(1, 0, 6, {0: 3, 3: 4, 5: 5})],
        [Run(4, 4, 7), Run(1, 6, 7, {6: 6}), Run(3, 1, 4), Run(5, 6, 8)],
        [Run(6, 7, 10), Run(1, 7, 9)],
    ]
    for operation in op.convolve, op.gated_delta_rule, op.selective_scan:
        yield on_state(operation, "of one prompt", [[Run(1, 0, 6)]])
        yield on_state(operation, "carried across calls", [[Run(1, *ends)] for ends in pairwise([0, 1, 2, 7, 8, 10])])
        yield on_state(operation, "from a slot of zeros", [[Run(1, 5, 8)]])
        yield on_state(operation, "in a slot that another sequence has left", [[Run(1, 0, 4)], [Run(1, 0, 3)]])
        yield on_state(operation, "of prompts and decoding in one call", mixed)
        yield on_state(operation, "in slots that hold NaN", mixed, filler=nan)
        yield on_state(operation, "resumed from snapshots", snapshots, filler=nan)
        yield on_state(operation, "with padding", [[Run(1, at, at + 1), *[PADDING] * 3] for at in range(3)], filler=nan)

    yield on_state(op.convolve, "without a bias or SiLU", mixed, bias=False, silu=False, size=3)
    for size in 1, 2, 7:
        yield on_state(op.convolve, f"of size {size} and odd width", snapshots, size=size, channels=45)
    yield on_state(op.convolve, "of many channels", snapshots, channels=1100)
    for scan in op.gated_delta_rule, op.selective_scan:
        yield on_state(scan, "of heads that share groups", mixed, heads=6)
        yield on_state(scan, "of odd sizes", snapshots, heads=3, groups=1, key_dim=13, value_dim=21)
        yield on_state(scan, "of large heads", snapshots, key_dim=128, value_dim=136)
        yield on_state(scan, "of steps that overflow exp", mixed, dt_size=100.0, key_size=0.5)
    yield on_state(op.gated_delta_rule, "of keys as small as eps", mixed, key_size=3e-4)
    yield on_state(op.selective_scan, "with limits on dt", mixed, dt_limits=(0.4, 0.9))
    for operation in op.convolve, op.gated_delta_rule, op.selective_scan:
        yield on_state(operation, "of many tokens", [[Run(1, 0, 135, {69: 3})], [Run(3, 70, 72), Run(1, 135, 137)]])


def _sampling_scenarios() -> Iterator[Scenario]:
    yield scenario(sampling.sample, "greedily", tokens=(1, 5), vocabulary=301, greedy=True, ties=True)
    for kind, detail in {"ties": "tied", "masked": "masked", "bad": "NaN and infinite"}.items():
        yield scenario(sampling.sample, f"with {detail} logits", tokens=(19,), vocabulary=301, **{kind: True})
    yield scenario(sampling.sample, "from many tokens", tokens=(9,), vocabulary=17000)
    for operation in sampling.best_tokens, sampling.rank_tokens:
        yield scenario(operation, "of tied logits", tokens=(1, 3), vocabulary=301, count=5, ties=True)
        yield scenario(operation, "of all, some masked", tokens=(2,), vocabulary=13, count=13, masked=True)
        yield scenario(operation, "of many tokens", tokens=(2,), vocabulary=17000, count=3)


def packed_scenarios() -> Iterator[Scenario]:
    forms = {
        **{f"{bits} bits": Form(bits=bits) for bits in (4, 8, 2, 3)},
        **{f"groups of {size}": Form(bits=4, group_size=size) for size in (16, 64, 128)},
        **{f"one group of {bits} bits": Form(bits=bits, group_size=None) for bits in (4, 8)},
        **{f"{dtype} scales": Form(bits=4, scales=dtype) for dtype in ("bfloat16", "float32")},
        "a code book": CODE_BOOK,
        **{f"a code book of {bits} bits": Form(bits=bits, code_book=True) for bits in (2, 8)},
        "act-order": ACT_ORDER,
        "act-order in 8 bits": Form(bits=8, act_order=True),
        "transposed codes": Form(bits=4, transposed=True),
        "empty groups": Form(bits=4, empty_groups=True),
        "a shard with partial groups": Form(bits=4, shard=True),
        "a shard of act-order": Form(bits=4, act_order=True, shard=True),
        "a shard with a code book": Form(bits=4, code_book=True, group_size=64, shard=True),
    }
    for name, form in forms.items():
        yield scenario(op.linear, f"packed, {name}", outputs=24, inputs=256, form=form)
    yield from _scenarios_of_features()
    for bits in 4, 8:
        detail = f"packed, {bits} bits, of odd sizes with a bias"
        yield scenario(op.linear, detail, outputs=67, inputs=45, form=Form(bits=bits), bias=True)
    pairs = {
        "4 bits": (FOUR_BITS, FOUR_BITS),
        "two act-orders": (ACT_ORDER, ACT_ORDER),
        "two code books": (CODE_BOOK, CODE_BOOK),
        "4 bits with 8": (FOUR_BITS, Form(bits=8, group_size=64)),
        "4 bits with dense": (FOUR_BITS, DENSE),
    }
    for name, (gate, up) in pairs.items():
        yield scenario(op.gated_linear, f"packed, {name}", outputs=75, inputs=128, gate=gate, up=up)
    yield scenario(op.experts, "packed, 4 bits", forms=[FOUR_BITS] * 4, routing=TOP_2)
    yield scenario(
        op.experts, "packed, mixed formats", forms=[ACT_ORDER, DENSE, CODE_BOOK, Form(bits=8)], routing=TOP_2
    )
    mixture = partial(scenario, op.mixture, tokens=(1, 7), routing=TOP_2, inner=64)
    yield mixture("packed, 4 bits", forms=[FOUR_BITS] * 3)
    yield mixture("packed, mixed formats", forms=[ACT_ORDER, DENSE, CODE_BOOK, Form(bits=8)])
    yield mixture("packed, relu2", forms=[Form(bits=8)] * 3, activation="relu2")
    yield mixture("packed, clamped, with biases", forms=[CODE_BOOK] * 3, activation=CLAMPED, biased=ALL_BIASES)
    for name in "4 bits", "8 bits", "a code book":
        detail = f"packed, {name}, of many tokens"
        yield scenario(op.linear, detail, tokens=(8, 150), outputs=200, inputs=576, form=forms[name], bias=True)


def _scenarios_of_features() -> Iterator[Scenario]:
    """Each feature of `PackedWeight` alone, then together as published formats have them."""
    forms = {
        **{f"{bits} bits": Form(bits=bits) for bits in (5, 6)},
        "float offsets": Form(bits=4, offsets=True),
        "float offsets beside a code book": Form(bits=4, offsets=True, code_book=True),
        "e2m1": Form(bits=4, floats="e2m1"),
        "e5m2 by output": Form(bits=8, floats="e5m2", group_size=None, scales="float32"),
        "two levels of scales": Form(bits=4, super_group=3, super_scales="float32"),
        "FP8 in blocks": FP8,
        "MXFP4": MXFP4,
        "NVFP4": NVFP4,
        "Q2_K": replace(K_QUANT, bits=2, group_size=16, super_group=16),
        "Q3_K": replace(SIX_BITS, bits=3),
        "Q4_K": K_QUANT,
        "Q5_K": replace(K_QUANT, bits=5),
        "Q6_K": SIX_BITS,
        "Q5_0": Form(bits=5, symmetric=True),
        "Q5_1": Form(bits=5, offsets=True),
        "IQ4_XS": Form(bits=4, code_book=True, scales="int8", super_group=8),
        "Q4_K in act-order": replace(K_QUANT, act_order=True),
    }
    for name, form in forms.items():
        yield scenario(op.linear, f"packed, {name}", outputs=24, inputs=512, form=form)
    for name in "Q4_K", "Q6_K", "FP8 in blocks", "MXFP4", "NVFP4":
        form, detail = forms[name], f"packed, {name}"
        shard = replace(form, shard=True)
        yield scenario(op.linear, f"{detail}, a shard of odd sizes", outputs=67, inputs=301, form=shard, bias=True)
        yield scenario(op.linear, f"{detail}, of many tokens", tokens=(150,), outputs=72, inputs=512, form=form)
        yield scenario(op.packed_embedding, name, tokens=(1, 7), vocabulary=131, width=256, form=form)
    for name, form in {"4 bits": FOUR_BITS, "act-order": ACT_ORDER}.items():
        yield scenario(op.packed_embedding, f"{name}, of odd width", tokens=(1, 7), vocabulary=70, width=77, form=form)
    for name, up in {"Q4_K": K_QUANT, "Q4_K with Q6_K": SIX_BITS}.items():
        yield scenario(op.gated_linear, f"packed, {name}", outputs=75, inputs=256, gate=K_QUANT, up=up)
    mixture = partial(scenario, op.mixture, tokens=(1, 7), routing=TOP_2, inner=64)
    yield mixture("packed, Q4_K", forms=[K_QUANT] * 3)
    yield mixture("packed, MXFP4, clamped, with biases", forms=[MXFP4] * 3, activation=CLAMPED, biased=ALL_BIASES)
