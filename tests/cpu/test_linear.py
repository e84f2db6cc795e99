from dataclasses import replace
from functools import partial

import pytest
import torch
from core_engine.plugin import PackedWeight
from core_engine_builtin.reference.kernels import ReferenceKernels

from tests.cpu.backends import kernels, output, packed, relative_error, threads


def dense(outputs, inputs, dtype):
    return torch.randn(outputs, inputs).to(dtype)


FORMS = {
    "float32": partial(dense, dtype=torch.float32),
    "float16": partial(dense, dtype=torch.float16),
    "bfloat16": partial(dense, dtype=torch.bfloat16),
    "2 bits": partial(packed, bits=2, group=16),
    "3 bits, act-order": partial(packed, bits=3, group=50, scattered=True),
    "4 bits, symmetric": partial(packed, levels="symmetric"),
    "4 bits": partial(packed, group=128, scale_type=torch.bfloat16),
    "4 bits, code book": partial(packed, group=64, levels="book", scale_type=torch.float32),
    "8 bits": partial(packed, bits=8, group=64),
    "8 bits, per channel": partial(packed, bits=8, group=10**6, levels="symmetric", scale_type=torch.float32),
    "8 bits, code book": partial(packed, bits=8, levels="book"),
}
each_form = pytest.mark.parametrize("form", FORMS)
each_arithmetic = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])


def linear(backend, weight, x, outputs):
    out = output(len(x), outputs + 3)
    backend.linear(x=x, weight=weight, out=out[:, 1:-2])
    assert out[:, [0, -2, -1]].isnan().all()
    return out[:, 1:-2]


@each_form
@each_arithmetic
def test_linear_matches_the_reference_on_awkward_shapes(isa, form, dtype, tolerance):
    for rows, outputs, inputs in [(1, 17, 1), (3, 33, 47), (13, 64, 96), (50, 70, 1301)]:
        weight, bias, x = FORMS[form](outputs, inputs), torch.randn(outputs), torch.randn(rows, inputs + 5)[:, 2:-3]
        found, expected = (
            linear(backend, backend.prepare_linear(weight=weight, bias=bias), x, outputs)
            for backend in (kernels(dtype), kernels(dtype, ReferenceKernels))
        )
        assert relative_error(found, expected) < tolerance


@each_form
def test_a_row_has_the_same_bits_among_any_rows_on_any_threads(isa, form):
    backend, x = kernels("bfloat16"), torch.randn(205, 700)
    weight = backend.prepare_linear(weight=FORMS[form](70, 700), bias=None)
    together = linear(backend, weight, x, 70)
    for count in [*range(1, 14), 49]:
        with threads(1 + count % 3):
            assert linear(backend, weight, x[-count:], 70).equal(together[-count:])


@pytest.mark.parametrize("form", ["bfloat16", "4 bits"])
def test_tasks_of_several_panels_give_the_bits_of_single_rows(isa, form):
    backend, x = kernels("bfloat16"), torch.randn(200, 2300)
    weight = backend.prepare_gated(gate=FORMS[form](1100, 2300), up=FORMS[form](1100, 2300))
    together, alone = output(200, 1100), output(200, 1100)
    with threads(1):
        backend.gated_linear(x=x, weight=weight, activation="silu", out=together)
        for row in range(0, 200, 11):
            backend.gated_linear(x=x[row : row + 1], weight=weight, activation="silu", out=alone[row : row + 1])
    assert alone[::11].equal(together[::11])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("signs", [[1.0], [-1.0], [1.0, -1.0]])
def test_the_largest_codes_and_inputs_do_not_overflow(isa, bits, signs):
    weight = packed(32, 64, bits=bits)
    weight.codes.fill_(2**bits - 1)
    weight.zeros[::2] = 0
    backend, x = kernels("bfloat16"), torch.tensor(signs)[:, None].repeat(1, 64)
    found = linear(backend, backend.prepare_linear(weight=weight, bias=None), x, 32)
    assert relative_error(found, x @ weight.dequantize().T) < 1e-5


def test_an_outlier_coarsens_only_the_inputs_beside_it(isa):
    weight, x = packed(32, 256, levels="symmetric"), torch.randn(4, 256)
    weight.codes[:, :32], x[:, 0] = 8, 1e4
    backend = kernels("bfloat16")
    found = linear(backend, backend.prepare_linear(weight=weight, bias=None), x, 32)
    assert relative_error(found, x @ weight.dequantize().T) < 0.02


@pytest.mark.parametrize("form", ["bfloat16", "4 bits"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(isa, form, value):
    backend, x = kernels("bfloat16"), torch.randn(3, 64)
    x[1, 5], x[2] = value, 0
    weight = backend.prepare_linear(weight=FORMS[form](8, 64), bias=None)
    found = linear(backend, weight, x, 8)
    assert found[0].isfinite().all()
    assert not found[1].isfinite().any()
    assert not found[2].any()
    assert not linear(backend, weight, x[1:2], 8).isfinite().any()


@pytest.mark.parametrize("form", ["bfloat16", "float32", "4 bits", "3 bits, act-order"])
def test_a_weight_may_have_any_strides(form):
    backend, weight, x = kernels(), FORMS[form](40, 100), torch.randn(2, 100)
    if isinstance(weight, PackedWeight):
        turned = replace(
            weight, **{name: getattr(weight, name).T.contiguous().T for name in ("codes", "scales", "zeros")}
        )
    else:
        turned = weight.T.contiguous().T
    first, second = (linear(backend, backend.prepare_linear(weight=w, bias=None), x, 40) for w in (weight, turned))
    assert first.equal(second)


@each_arithmetic
@pytest.mark.parametrize(
    ("gate", "up", "activation"),
    [
        ("bfloat16", "bfloat16", "silu"),
        ("4 bits", "4 bits", "gelu"),
        ("4 bits", "4 bits, symmetric", "silu"),
        ("3 bits, act-order", "3 bits, act-order", "gelu_tanh"),
        ("8 bits", "float16", "silu"),
    ],
)
def test_gated_linear_matches_the_reference_whatever_the_two_formats(isa, gate, up, activation, dtype, tolerance):
    weights, x, results = {"gate": FORMS[gate](75, 90), "up": FORMS[up](75, 90)}, torch.randn(200, 90) / 4, []
    for backend in (kernels(dtype), kernels(dtype, ReferenceKernels)):
        results.append(output(200, 75))
        backend.gated_linear(x=x, weight=backend.prepare_gated(**weights), activation=activation, out=results[-1])
    assert relative_error(*results) < tolerance
