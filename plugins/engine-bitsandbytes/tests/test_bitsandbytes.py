from dataclasses import replace
from pathlib import Path

import pytest
import torch
from core_engine import ConfigError
from core_engine.plugin import QuantizationSpec
from core_engine.testing import assert_conforms
from engine_bitsandbytes.method import BitsAndBytes
from safetensors.torch import load_file

SAMPLES = {sample.layer.name: sample for sample in BitsAndBytes.samples()}


def read(name, *, settings=None, tensors=None):
    """A sample, with some settings or tensors replaced. None takes a tensor away."""
    sample = SAMPLES[name]
    stored = {
        part: tensor for part, tensor in {**sample.layer.tensors, **(tensors or {})}.items() if tensor is not None
    }
    method = BitsAndBytes(spec=QuantizationSpec(settings={**sample.settings, **(settings or {})}))
    return method.read(layer=replace(sample.layer, tensors=stored))


def test_it_passes_the_conformance_kit():
    assert_conforms("quantization", "bitsandbytes")


@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_the_librarys_own_values(name):
    torch.testing.assert_close(read(name).dequantize(), SAMPLES[name].expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("damage", ["missing", "cut off", "another type"])
@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(("double_quantization", part) for part in SAMPLES["double_quantization"].layer.tensors),
        ("bf16_storage", "weight"),
        ("fp4", "weight.absmax"),
        ("int8", "weight"),
        ("int8", "SCB"),
    ],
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
    [({"bnb_4bit_quant_type": "af4"}, "af4")],
)
def test_settings_that_cannot_be_read_are_refused_by_name(settings, named):
    (reason,) = BitsAndBytes.unsupported(spec=QuantizationSpec(settings=settings))
    assert named in reason


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("nf4", {"bnb_4bit_quant_type": "fp4"}),
        ("nf4", {"bnb_4bit_use_double_quant": True}),
        ("nf4", {"load_in_4bit": False, "load_in_8bit": True}),
        ("int8", {"load_in_4bit": True, "load_in_8bit": False}),
    ],
)
def test_settings_that_contradict_a_tensor_are_refused_naming_it(name, settings):
    with pytest.raises(ConfigError, match=f"{name}.weight"):
        read(name, settings=settings)


def test_a_transposed_weight_is_refused_though_its_size_fits():
    sample = SAMPLES["nf4"]
    layer = replace(sample.layer, in_features=sample.layer.out_features, out_features=sample.layer.in_features)
    with pytest.raises(ConfigError, match=r"shape \[32, 128\].*\[128, 32\]"):
        BitsAndBytes(spec=QuantizationSpec(settings=sample.settings)).read(layer=layer)


def test_int8_tiled_for_a_gpu_is_refused():
    with pytest.raises(ConfigError, match=r"int8\.weight_format"):
        read("int8", tensors={"weight_format": torch.tensor(2, dtype=torch.uint8)})


@pytest.mark.parametrize("blocks_at_once", [7, 4096])
def test_quantizing_on_load_gives_the_librarys_own_values(blocks_at_once, monkeypatch):
    monkeypatch.setattr("engine_bitsandbytes.four_bits.BLOCKS_AT_ONCE", blocks_at_once)
    recorded = load_file(Path(__file__).with_name("on_load.safetensors"))
    method = BitsAndBytes(spec=QuantizationSpec(settings={}, on_load=True))
    assert method.quantize(weight=recorded["dense"]).dequantize().equal(recorded["expected"])
