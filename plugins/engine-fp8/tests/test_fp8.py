from dataclasses import replace

import pytest
import torch
from core_engine import ConfigError
from core_engine.plugin import QuantizationSpec, StoredExpert
from core_engine.testing import assert_conforms
from engine_fp8.fp8 import Fp8
from engine_fp8.modelopt import ModelOpt
from engine_fp8.mxfp4 import Mxfp4

ALL = [(method, sample) for method in (Fp8, Mxfp4, ModelOpt) for sample in method.samples()]


def sample_of(method, name):
    return next(sample for owner, sample in ALL if (owner, sample.layer.name) == (method, name))


def read(method, sample, settings=None, **tensors):
    reader = method(spec=QuantizationSpec(settings=sample.settings if settings is None else settings))
    layer = replace(sample.layer, tensors={**sample.layer.tensors, **tensors})
    return reader.read_expert(layer=layer) if isinstance(layer, StoredExpert) else reader.read(layer=layer)


def assert_is(weight, expected):
    torch.testing.assert_close(weight.dequantize(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "modelopt"])
def test_it_passes_the_conformance_kit(name):
    assert_conforms("quantization", name)


@pytest.mark.parametrize(("method", "sample"), ALL, ids=[f"{one.__name__}-{sample.layer.name}" for one, sample in ALL])
def test_it_reads_the_librarys_own_values_and_keeps_the_floats(method, sample):
    weight = read(method, sample)
    assert weight.floats is not None
    assert_is(weight, sample.expected)


def test_e5m2_is_known_by_its_type():
    sample = sample_of(Fp8, "tensor")
    codes = sample.layer.tensors["weight"].float().to(torch.float8_e5m2)
    assert_is(read(Fp8, sample, weight=codes), codes.float() * sample.layer.tensors["weight_scale"])


def test_the_halves_of_a_fused_expert_may_have_a_scale_each():
    sample = sample_of(Fp8, "expert_blocks")
    weight = read(Fp8, sample, {"weight_block_size": None}, scale_inv=torch.tensor([[2.0], [3.0]]))
    gate, up = sample.layer.tensors["weight"].float().chunk(2)
    assert_is(weight, torch.cat([2 * gate, 3 * up]))


def test_a_square_expert_is_transposed_only_where_its_family_stores_it_so():
    codes = torch.randn(4, 4).to(torch.float8_e4m3fn)
    layer = StoredExpert(name="up", tensors={"weight": codes, "scale": torch.ones(1)}, in_features=4, out_features=4)
    method = Fp8(spec=QuantizationSpec(settings={}))
    assert_is(method.read_expert(layer=layer), codes.float())
    assert_is(method.read_expert(layer=replace(layer, transposed=True)), codes.float().T)


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "mxfp8"])
def test_modelopts_mixed_precision_is_read_by_name_or_else_by_the_tensors(name):
    layers = {
        "fp8": {"quant_algo": "FP8"},
        "a": {"quant_algo": "NVFP4", "group_size": 16},
        "b": {"quant_algo": "MXFP8"},
    }
    sample = sample_of(ModelOpt, name)
    assert_is(read(ModelOpt, sample, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}), sample.expected)


@pytest.mark.parametrize(
    ("method", "name", "settings", "tensors", "named"),
    [
        (Fp8, "blocks", {"weight_block_size": [128, 128]}, {}, "blocks.weight_scale_inv has shape"),
        (Fp8, "blocks", None, {"weight": torch.ones(16, 96).to(torch.float8_e4m3fnuz)}, "float8_e4m3fnuz"),
        (Fp8, "blocks", None, {"weight_offset": torch.ones(1)}, "blocks.weight_offset"),
        (Mxfp4, "expert", None, {"scales": torch.ones(16, 3)}, r"expert_scales\[0\] holds float32"),
        (ModelOpt, "nvfp4", None, {"pre_quant_scale": torch.ones(96)}, "nvfp4.pre_quant_scale"),
        (ModelOpt, "nvfp4", {"quant_algo": "FP8"}, {}, "nvfp4.weight_scale_2"),
        (ModelOpt, "nvfp4", {"quantization": {"quant_algo": None}}, {}, "no quant_algo"),
    ],
)
def test_a_tensor_at_odds_with_the_settings_is_refused_by_name(method, name, settings, tensors, named):
    with pytest.raises(ConfigError, match=named):
        read(method, sample_of(method, name), settings, **tensors)


@pytest.mark.parametrize(
    ("method", "settings", "named"),
    [
        (Fp8, {"expert_dtype": "fp4"}, "expert_dtype"),
        (Fp8, {"fmt": "e3m4"}, "e3m4"),
        (Fp8, {"weight_block_size": [128, 0]}, "weight_block_size"),
        (Fp8, {"weight_block_size": 128}, "weight_block_size"),
        (ModelOpt, {"quantization": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        (ModelOpt, {"quant_algo": "NVFP4", "group_size": 32}, "group_size"),
        (
            ModelOpt,
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}},
            "W4A8_AWQ",
        ),
    ],
)
def test_settings_that_are_not_applied_are_refused_by_name(method, settings, named):
    [reason] = method.unsupported(spec=QuantizationSpec(settings=settings))
    assert named in reason
