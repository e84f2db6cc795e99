from dataclasses import replace

import pytest
import torch
from core_engine import ConfigError
from core_engine.plugin import QuantizationSpec
from core_engine.testing import assert_conforms
from engine_gptq.method import Gptq

SAMPLES = {sample.layer.name: sample for sample in Gptq.samples()}


def read(name, *, settings=None, tensors=None):
    """A sample, with some settings or tensors replaced. None takes a tensor away."""
    sample = SAMPLES[name]
    stored = {
        part: tensor for part, tensor in {**sample.layer.tensors, **(tensors or {})}.items() if tensor is not None
    }
    method = Gptq(spec=QuantizationSpec(settings={**sample.settings, **(settings or {})}))
    return method.read(layer=replace(sample.layer, tensors=stored))


def test_it_passes_the_conformance_kit():
    assert_conforms("quantization", "gptq")


@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_the_librarys_own_values(name):
    torch.testing.assert_close(read(name).dequantize(), SAMPLES[name].expected, rtol=0, atol=0)


@pytest.mark.parametrize("damage", ["missing", "cut off", "another type"])
@pytest.mark.parametrize(
    ("name", "part"), [("v1_act_order", part) for part in ("qweight", "qzeros", "scales", "g_idx")]
)
def test_a_damaged_tensor_is_refused_by_name(name, part, damage):
    tensor = SAMPLES[name].layer.tensors[part]
    other = tensor.int() if tensor.is_floating_point() else tensor.float()
    damaged = {"missing": None, "cut off": tensor[:-1], "another type": other}[damage]
    with pytest.raises(ConfigError, match=f"{name}.{part}"):
        read(name, tensors={part: damaged})


def test_a_dense_layer_is_left_to_the_core():
    name = next(iter(SAMPLES))
    assert read(name, tensors=dict.fromkeys(SAMPLES[name].layer.tensors) | {"weight": SAMPLES[name].expected}) is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"is_marlin_format": True}, "marlin"),
        ({"format": "gptq_p"}, "gptq_p"),
        ({"bits": 5}, "5"),
        ({"dynamic": {"+:.*mlp.*": {"bits": 6}}}, "6"),
        ({"group_size": 0}, "group size"),
        ({"pack_dtype": "int16"}, "int16"),
        ({"adapter": {"name": "lora"}}, "adapter"),
        ({"rotation": "hadamard"}, "rotation"),
    ],
)
def test_settings_that_cannot_be_read_are_refused_by_name(settings, named):
    (reason,) = Gptq.unsupported(spec=QuantizationSpec(settings=settings))
    assert named in reason


@pytest.mark.parametrize("name", [name for name in SAMPLES if "zero_point_0" in name])
def test_the_samples_of_zero_point_0_have_one(name):
    assert (read(name).zeros == 0).any()


def test_an_old_checkpoint_without_g_idx_has_its_groups_in_order():
    assert read("v1_4_bits", tensors={"g_idx": None}).dequantize().equal(SAMPLES["v1_4_bits"].expected)


@pytest.mark.parametrize("group", [-1, 3, 2**31 - 1])
def test_a_group_that_does_not_exist_is_refused(group):
    groups = SAMPLES["v1_act_order"].layer.tensors["g_idx"].clone()
    groups[5] = group
    with pytest.raises(ConfigError, match=r"v1_act_order\.g_idx"):
        read("v1_act_order", tensors={"g_idx": groups})


def test_a_g_idx_that_was_never_filled_in_is_refused():
    with pytest.raises(ConfigError, match=r"v1_4_bits\.g_idx"):
        read("v1_4_bits", tensors={"g_idx": torch.zeros(96, dtype=torch.int32)})


def test_a_layer_may_have_the_bits_and_groups_of_a_dynamic_rule():
    settings = {"bits": 4, "group_size": -1, "dynamic": {"-:skipped": {}, "+:v1": {"bits": 8, "group_size": 32}}}
    assert read("v1_8_bits", settings=settings).dequantize().equal(SAMPLES["v1_8_bits"].expected)


@pytest.mark.parametrize(
    ("settings", "part"),
    [({"bits": 3}, "qweight"), ({"group_size": -1}, "scales"), ({"checkpoint_format": "gptq_v2"}, "qzeros")],
)
def test_settings_that_contradict_a_tensor_are_refused_naming_it(settings, part):
    with pytest.raises(ConfigError, match=f"v1_symmetric.{part}"):
        read("v1_symmetric", settings=settings)


@pytest.mark.parametrize("quantizer", ["gptqmodel:0.9.9", ["gptqmodel:2.2.0"], ["optimum:2.1.0", "gptqmodel:6.0.3"]])
def test_the_3_bit_zero_points_of_gptqmodel_before_7_are_read(quantizer):
    sample = SAMPLES["v2_3_bits_act_order"]
    stored = sample.layer.tensors["qzeros"].clone()
    for index, offset in enumerate((0o4444444444, 0o22222222222, 0o11111111111)):  # as those releases save version 1
        stored[:, index::3] -= offset
    settings = {"checkpoint_format": "gptq", "format": "gptq", "meta": {"quantizer": quantizer}}
    assert read(sample.layer.name, settings=settings, tensors={"qzeros": stored}).dequantize().equal(sample.expected)
