from dataclasses import replace

import pytest
import torch
from core_engine.trials.kernels.forms import FP8, K_QUANT, MXFP4, NVFP4, SIX_BITS, Form, random_weight

from tests.cpu.backends import kernels, output, relative_error, threads

PUBLISHED = {
    "Q8_0": (Form(bits=8, symmetric=True), 8.5),
    "Q4_0": (Form(bits=4, symmetric=True), 4.5),
    "Q4_1": (Form(bits=4, offsets=True), 5),
    "Q5_0": (Form(bits=5, symmetric=True), 5.5),
    "Q5_1": (Form(bits=5, offsets=True), 6),
    "Q2_K": (replace(K_QUANT, bits=2, group_size=16, super_group=16), 2.625),
    "Q3_K": (replace(SIX_BITS, bits=3), 3.4375),
    "Q4_K": (K_QUANT, 4.5),
    "Q5_K": (replace(K_QUANT, bits=5), 5.5),
    "Q6_K": (SIX_BITS, 6.5625),
    "IQ4_NL": (Form(bits=4, code_book=True), 4.5),
    "IQ4_XS": (Form(bits=4, code_book=True, scales="int8", super_group=8), 4.25),
    "MXFP4": (MXFP4, 4.25),
    "NVFP4": (NVFP4, 4.5),
    "e4m3 in blocks": (FP8, 8),
    "e5m2 by output": (replace(FP8, floats="e5m2", group_size=None), 8),
}
"""With the bits that a weight takes in a file."""
FORMS = {name: form for name, (form, _) in PUBLISHED.items()} | {
    "5 bits with zeros": Form(bits=5, group_size=16),
    "6 bits with zeros": Form(bits=6, group_size=48, scales="bfloat16"),
    "8 bits with offsets": Form(bits=8, offsets=True),
    "zeros and offsets": Form(bits=4, symmetric=True, offsets=True, group_size=16),
    "zeros and two levels": Form(bits=4, super_group=3, super_scales="bfloat16"),
    "a code book with offsets": Form(bits=3, code_book=True, offsets=True),
    "a code book of 6 bits": Form(bits=6, code_book=True),
    "e2m1 with offsets": Form(bits=4, floats="e2m1", offsets=True),
    "e4m3 with offsets": replace(FP8, offsets=True),
    "e4m3 with two levels": replace(FP8, super_group=2),
    "e4m3 with byte scales": replace(FP8, group_size=32, scales="float8_e8m0fnu"),
    "float64 scales": Form(bits=5, scales="float64"),
    "uneven halves in act-order": replace(K_QUANT, group_size=11, act_order=True, empty_groups=True),
}
each_form = pytest.mark.parametrize("form", FORMS)
each_arithmetic = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])


def weight_of(form, outputs, inputs):
    weight = random_weight(outputs, inputs, FORMS[form], torch.default_generator)
    return replace(weight, scales=weight.scales // 4, offsets=weight.offsets // 4) if form == "Q2_K" else weight


def multiply(backend, layer, x, outputs):
    backend.linear(x=x, weight=layer, out=(out := output(len(x), outputs)))
    return out


@each_form
@each_arithmetic
def test_a_table_and_its_head_match_the_dequantized_weight(isa, form, dtype, tolerance):
    backend = kernels(dtype)
    for rows, outputs, inputs in [(1, 33, 47), (3, 64, 512), (50, 70, 1301)]:
        weight, x = weight_of(form, outputs, inputs), torch.randn(rows, inputs)
        table, head = backend.prepare_packed_embedding(weight=weight)
        assert relative_error(multiply(backend, head, x, outputs), x @ weight.dequantize().T) < tolerance
        backend.embed(token_ids=torch.arange(outputs).int(), table=table, out=(found := output(outputs, inputs)))
        if weight.bits == 8 and weight.floats and dtype != "float32":
            assert relative_error(found, weight.dequantize()) < tolerance
        else:
            assert found.equal(weight.dequantize())


@each_form
def test_a_row_has_the_same_bits_among_any_rows_and_beside_nan(isa, form):
    backend, x = kernels("bfloat16"), torch.randn(60, 800)
    x[-2, 790] = torch.nan
    layer = backend.prepare_linear(weight=weight_of(form, 70, 800), bias=None)
    together = multiply(backend, layer, x, 70)
    assert together.isnan().sum(dim=1).tolist() == [0] * 58 + [70, 0]
    for rows in slice(-1, None), slice(-2, -1), slice(-2, None), slice(-7, None), slice(49):
        with threads(1 + len(x[rows]) % 3):
            torch.testing.assert_close(
                multiply(backend, layer, x[rows], 70), together[rows], rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize("form", ["Q5_0", "Q5_1", "Q6_K", "5 bits with zeros", "MXFP4", "NVFP4"])
def test_the_furthest_codes_and_inputs_do_not_overflow(isa, form):
    weight = weight_of(form, 32, 64)
    top = 2**weight.bits - 1
    weight.codes[:] = torch.tensor([0, top, top // 2, top])[:, None].repeat(8, 1)
    x = torch.tensor([[1.0] * 4, [-1.0] * 4, [1.0, 1.0, -1.0, 0.0]]).repeat(1, 16)
    backend = kernels("bfloat16")
    found = multiply(backend, backend.prepare_linear(weight=weight, bias=None), x, 32)
    assert relative_error(found, x @ weight.dequantize().T) < 1e-5


@pytest.mark.parametrize("form", PUBLISHED)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_published_form_is_held_at_its_own_size(form, dtype):
    table, _ = kernels(dtype).prepare_packed_embedding(weight=weight_of(form, 64, 2048))
    assert table.nbytes * 8 / (64 * 2048) < 1.07 * PUBLISHED[form][1]


@pytest.mark.parametrize(("floats", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_only_the_small_floats_of_a_run_are_rounded(floats, dtype):
    codes = (torch.randn(32, 256) * torch.logspace(-3, 1.9, 32)[:, None]).to(dtype).view(torch.uint8)
    weight = replace(random_weight(32, 256, FP8, torch.default_generator), codes=codes, floats=floats)
    backend = kernels("bfloat16")
    table, _ = backend.prepare_packed_embedding(weight=weight)
    backend.embed(token_ids=torch.arange(32).int(), table=table, out=(found := output(32, 256)))
    exact, found = weight.dequantize().view(-1, 32), found.view(-1, 32)
    peaks = exact.abs().amax(dim=1, keepdim=True)
    assert (found == exact)[exact.abs() >= peaks / 8].all()
    assert ((found - exact).abs() <= peaks / 127).all()
    assert relative_error(found.view(1, -1), exact.view(1, -1)) < 0.004


def test_constants_may_be_expanded():
    weight, x = weight_of("Q6_K", 40, 512), torch.randn(2, 512)
    weight = replace(
        weight, super_scales=weight.super_scales[:1, :1].expand(40, 2), scales=weight.scales[:1].expand(40, 32)
    )
    backend = kernels()
    found = multiply(backend, backend.prepare_linear(weight=weight, bias=None), x, 40)
    assert relative_error(found, x @ weight.dequantize().T) < 1e-5


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"offsets": torch.zeros(8, 3)}, "shaped like scales"),
        ({"super_groups": None}, "needs a super group"),
        ({"super_scales": None}, "needs a super group"),
        ({"super_groups": torch.full((16,), 2, dtype=torch.int32)}, "needs a super group"),
        ({"super_offsets": None}, "go with offsets"),
        ({"super_offsets": torch.zeros(7, 2)}, r"must be \[outputs"),
        ({"bits": 3}, "does not fit"),
    ],
)
def test_two_levels_that_contradict_themselves_are_refused(wrong, message):
    with pytest.raises(ValueError, match=message):
        kernels().prepare_linear(weight=replace(weight_of("Q4_K", 8, 512), **wrong), bias=None)


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"], indirect=True)
@pytest.mark.parametrize("form", [Form(bits=8, symmetric=True), Form(bits=8), Form(bits=8, offsets=True)], ids=repr)
def test_without_byte_dot_products_eight_bits_take_inputs_of_sixteen(isa, form):
    backend, weight = kernels("bfloat16"), random_weight(40, 96, form, torch.default_generator)
    x = torch.cat([torch.randn(3, 96), torch.ones(1, 96), -torch.ones(1, 96)])
    found = multiply(backend, backend.prepare_linear(weight=weight, bias=None), x, 40)
    assert relative_error(found, x @ weight.dequantize().T) < 1e-4
