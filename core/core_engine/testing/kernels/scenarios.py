"""What kernels are put through, smallest first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from core_engine.contracts.kernels import Activation, Routing
from core_engine.testing.kernels import operations as op
from core_engine.testing.kernels.operands import DENSE, Form

TOP_2 = Routing(top_k=2, renormalize=True)
FOUR_BITS = Form(bits=4)
ACT_ORDER = Form(bits=4, act_order=True)
CODE_BOOK = Form(bits=4, code_book=True, group_size=64, scales="float32")


@dataclass(frozen=True)
class Scenario:
    name: str
    bind: partial[op.Call]
    """Takes the kernels and the operands."""
    tokens: tuple[int, ...]
    slack: float
    """Rounding errors multiply in a chain of operations."""


def _scenario(
    operation: Callable[..., op.Call], detail: str = "", tokens: tuple[int, ...] = (1, 3, 19), **arguments: Any
) -> Scenario:
    slack = 2.0 if operation in (op.gated_linear, op.experts) else 1.0
    return Scenario(f"{operation.__name__} {detail}".strip(), partial(operation, **arguments), tokens, slack)


def dense_scenarios() -> Iterator[Scenario]:
    yield _scenario(op.linear, outputs=16, inputs=32)
    yield _scenario(op.linear, "with a bias", outputs=16, inputs=32, bias=True)
    yield _scenario(op.linear, "of odd sizes", outputs=67, inputs=45, bias=True)
    yield _scenario(op.linear, "of a transposed weight", outputs=24, inputs=40, form=Form(transposed=True))
    yield _scenario(op.linear, "of a shard", outputs=24, inputs=40, form=Form(shard=True))
    yield _scenario(op.rms_norm, shape=(32,))
    yield _scenario(op.rms_norm, "in place, of odd width", shape=(77,), in_place=True)
    yield _scenario(op.rms_norm, "of each head, in place", shape=(3, 24), in_place=True)
    yield _scenario(op.rms_norm, "of each head", shape=(2, 64))
    yield _scenario(op.rms_norm, "of values as small as eps", shape=(32,), size=0.002)
    yield _scenario(op.rms_norm, "of values whose squares overflow float16", shape=(32,), size=500.0)
    yield _scenario(op.add_rms_norm, width=32)
    yield _scenario(op.add_rms_norm, "in place, of values as small as eps", width=77, size=0.002, in_place=True)
    for heads, kv_heads, head_dim in (2, 2, 16), (9, 3, 64), (3, 1, 20), (4, 1, 128):
        detail = f"of {heads} and {kv_heads} heads of {head_dim}"
        yield _scenario(op.rotary, detail, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    for activation in get_args(Activation):
        yield _scenario(op.gated_activation, activation, width=32, activation=activation)
        detail = f"{activation} in place, of values that overflow exp"
        yield _scenario(op.gated_activation, detail, width=77, activation=activation, size=100.0, in_place=True)
    yield _scenario(op.embed, vocabulary=70, width=45)
    yield _scenario(op.tied, "embedding and head", vocabulary=131, width=45)
    for activation in get_args(Activation):
        yield _scenario(op.gated_linear, activation, outputs=75, inputs=40, activation=activation)
    yield _scenario(op.experts, "top 2 of 4", forms=[DENSE] * 4, routing=TOP_2)
    top_3 = Routing(top_k=3, renormalize=False)
    detail = "top 3 of 5, not renormalized"
    yield _scenario(op.experts, detail, forms=[DENSE] * 5, routing=top_3, activation="gelu_tanh", width=40, inner=50)
    yield _scenario(op.rms_norm, "of wide rows", tokens=(2,), shape=(5000,))
    yield _scenario(op.linear, "of many tokens", tokens=(8, 64, 150), outputs=200, inputs=576, bias=True)
    yield _scenario(op.linear, "of many inputs", tokens=(1, 9), outputs=40, inputs=4200)
    yield _scenario(op.gated_linear, "of many tokens", tokens=(150,), outputs=136, inputs=192)
    yield _scenario(op.experts, "of many tokens", tokens=(150,), forms=[DENSE] * 3, routing=TOP_2)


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
        yield _scenario(op.linear, f"packed, {name}", outputs=24, inputs=256, form=form)
    for bits in 4, 8:
        detail = f"packed, {bits} bits, of odd sizes with a bias"
        yield _scenario(op.linear, detail, outputs=67, inputs=45, form=Form(bits=bits), bias=True)
    pairs = {
        "4 bits": (FOUR_BITS, FOUR_BITS),
        "two act-orders": (ACT_ORDER, ACT_ORDER),
        "two code books": (CODE_BOOK, CODE_BOOK),
        "4 bits with 8": (FOUR_BITS, Form(bits=8, group_size=64)),
        "4 bits with dense": (FOUR_BITS, DENSE),
    }
    for name, (gate, up) in pairs.items():
        yield _scenario(op.gated_linear, f"packed, {name}", outputs=75, inputs=128, gate=gate, up=up)
    yield _scenario(op.experts, "packed, 4 bits", forms=[FOUR_BITS] * 4, routing=TOP_2)
    yield _scenario(
        op.experts, "packed, mixed formats", forms=[ACT_ORDER, DENSE, CODE_BOOK, Form(bits=8)], routing=TOP_2
    )
    for name in "4 bits", "8 bits", "a code book":
        detail = f"packed, {name}, of many tokens"
        yield _scenario(op.linear, detail, tokens=(8, 150), outputs=200, inputs=576, form=forms[name], bias=True)
