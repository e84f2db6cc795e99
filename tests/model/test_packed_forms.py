"""Every form of `PackedWeight` keeps its numbers when it is cut, stacked or put in a simpler form."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch
from core_engine.model.packed_checks import first_fault
from core_engine.plugin import PackedWeight, features
from core_engine.trials.kernels.forms import FP8, K_QUANT, MXFP4, NVFP4, SIX_BITS, Form, random_weight

SHAPE = 6, 600
FORMS = [K_QUANT, SIX_BITS, FP8, MXFP4, NVFP4, Form(bits=5, code_book=True), replace(K_QUANT, act_order=True)]


def weight_of(form, seed=0):
    return random_weight(*SHAPE, form, torch.Generator().manual_seed(seed))


def test_two_levels_with_offsets_by_hand():
    weight = PackedWeight(
        codes=torch.tensor([[1, 2, 3, 4]], dtype=torch.uint8),
        bits=4,
        groups=torch.tensor([0, 0, 1, 2], dtype=torch.int32),
        scales=torch.tensor([[2, 3, 5]], dtype=torch.uint8),
        offsets=torch.tensor([[1, 0, 2]], dtype=torch.uint8),
        super_groups=torch.tensor([0, 0, 1], dtype=torch.int32),
        super_scales=torch.tensor([[0.5, 0.25]]),
        super_offsets=torch.tensor([[-1.0, -3.0]]),
    )
    assert weight.dequantize().tolist() == [[0.0, 1.0, 4.5, -1.0]]


@pytest.mark.parametrize(
    ("floats", "codes", "values"),
    [("e2m1", [1, 7, 11], [0.5, 6, -1.5]), ("e4m3", [1, 126, 184], [2**-9, 448, -1]), ("e5m2", [123], [57344])],
)
def test_float_codes_by_hand(floats, codes, values):
    assert weight_of(Form(bits=4 if floats == "e2m1" else 8, floats=floats)).levels()[codes].tolist() == values


@pytest.mark.parametrize("form", FORMS)
def test_cutting_and_stacking_keep_the_numbers(form):
    weight = weight_of(form)
    dense, other = weight.dequantize(), weight.select([4, 0])
    assert first_fault(weight, SHAPE) is None
    share = weight.outputs(1, 4).inputs(270, 590).clone()
    assert first_fault(share, (3, 320)) is None
    assert share.dequantize().equal(dense[1:4, 270:590])
    assert weight.stacks_with(other)
    assert PackedWeight.stack([weight, other]).dequantize().equal(torch.cat([dense, dense[[4, 0]]]))


def test_unlike_forms_do_not_stack():
    unlike = [*FORMS, replace(MXFP4, scales="float16"), replace(FP8, floats="e5m2"), Form(bits=4, offsets=True)]
    assert not any(weight_of(first).stacks_with(weight_of(second)) for first, second in combinations(unlike, 2))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lacking", features.PACKED_FORMS)
def test_kernels_that_lack_a_feature_get_the_same_numbers(form, lacking):
    weight = weight_of(form)
    simpler = weight.within(set(features.PACKED_FORMS) - {lacking})
    if simpler is None:
        assert (lacking, form.offsets) == (features.FLOAT_OFFSETS, True)
    else:
        assert lacking not in simpler.features
        assert first_fault(simpler, SHAPE) is None
        assert simpler.dequantize().equal(weight.dequantize())


@pytest.mark.parametrize(
    ("form", "change", "fault"),
    [
        (FP8, {"codes": torch.full(SHAPE, 0x7F, dtype=torch.uint8)}, "`codes` holds values that are not finite"),
        (FP8, {"codes": torch.full(SHAPE, 0xFF, dtype=torch.uint8)}, "`codes` holds values that are not finite"),
        (FP8, {"bits": 4}, "`floats` is 'e4m3' in 4 bits"),
        (
            MXFP4,
            {"scales": torch.full((6, 19), 255).byte().view(torch.float8_e8m0fnu)},
            "`scales` holds values that are not finite",
        ),
        (K_QUANT, {"super_offsets": None}, "give `super_offsets`"),
        (K_QUANT, {"super_groups": torch.full((19,), 3, dtype=torch.int32)}, "`super_groups` must lie in 0 to 2"),
        (K_QUANT, {"offsets": torch.zeros(6, 18)}, "`offsets` is torch.float32 [6, 18]"),
        (SIX_BITS, {"bits": 5}, "`codes` must lie in 0 to 31"),
        (SIX_BITS, {"zeros": None}, "give exactly one"),
    ],
)
def test_a_fault_is_named(form, change, fault):
    assert fault in first_fault(replace(weight_of(form), **change), SHAPE)
