from dataclasses import replace

import pytest
import torch
from core_engine import ConfigError
from core_engine.plugin import QuantizationSpec
from core_engine.testing import assert_conforms
from engine_awq.method import Awq

SAMPLES = {sample.layer.name: sample for sample in Awq.samples()}


def read(name, *, settings=None, tensors=None):
    """A sample, with some settings or tensors replaced. None takes a tensor away."""
    sample = SAMPLES[name]
    stored = {
        part: tensor for part, tensor in {**sample.layer.tensors, **(tensors or {})}.items() if tensor is not None
    }
    method = Awq(spec=QuantizationSpec(settings={**sample.settings, **(settings or {})}))
    return method.read(layer=replace(sample.layer, tensors=stored))


def test_it_passes_the_conformance_kit():
    assert_conforms("quantization", "awq")


@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_the_librarys_own_values(name):
    torch.testing.assert_close(read(name).dequantize(), SAMPLES[name].expected, rtol=0, atol=0)


@pytest.mark.parametrize("damage", ["missing", "cut off", "another type"])
@pytest.mark.parametrize(("name", "part"), [("groups_of_32", part) for part in ("qweight", "qzeros", "scales")])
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
        ({"version": "GEMV"}, "GEMV"),
        ({"version": "gemv_fast"}, "gemv_fast"),
        ({"format": "marlin"}, "marlin"),
        ({"backend": "llm-awq"}, "llm-awq"),
        ({"adapter": {"name": "lora"}}, "adapter"),
        ({"w_bit": 3}, "3"),
        ({"group_size": 0}, "group size"),
        ({"group_size": "64"}, "group size"),
    ],
)
def test_settings_that_cannot_be_read_are_refused_by_name(settings, named):
    (reason,) = Awq.unsupported(spec=QuantizationSpec(settings=settings))
    assert named in reason


def test_the_gemv_layout_is_refused_even_when_the_settings_say_gemm():
    outputs, inputs = SAMPLES["groups_of_32"].expected.shape
    with pytest.raises(ConfigError, match=r"groups_of_32\.qweight"):
        read("groups_of_32", tensors={"qweight": torch.zeros(outputs, inputs // 8, dtype=torch.int32)})
