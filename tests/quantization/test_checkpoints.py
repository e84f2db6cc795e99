"""Whole checkpoints that the real libraries packed, through LLM."""

import json

import pytest
import torch
from core_engine import ConfigError, EngineError, PluginError
from core_engine.plugin import QuantizationSpec
from core_engine.registry.discovery import installed_origins
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.quantization.fixtures import NAMES, assert_gives, copy_of, expected_of, small_llm
from tests.tiny import tiny_checkpoint

pytest.importorskip("engine_awq")
pytest.importorskip("engine_compressed_tensors")
pytest.importorskip("engine_fp8")
pytest.importorskip("engine_gptq")
BitsAndBytes = pytest.importorskip("engine_bitsandbytes.method").BitsAndBytes

AWQ, GPTQ, NF4, INT8 = "llama-awq", "mixtral-gptq", "qwen2-nf4-double-skip-list", "gpt2-int8"
FP8, MXFP4 = "deepseek-moe-fp8-blocks", "gpt-oss-moe-mxfp4"
WITH_EXPERTS = [name for name in NAMES if "mixtral" in name or "moe" in name]
LAYER = "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thinned(3)
def test_float32_gives_the_logits_of_the_librarys_own_weights(name, kernels, tmp_path):
    with small_llm(copy_of(name, tmp_path), dtype="float32", kernel_backend=kernels) as llm:
        assert_gives(llm, **expected_of(name))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITH_EXPERTS])  # rounding can change an expert
@pytest.mark.thinned(2)
def test_the_fast_path_stays_near_them(name, tmp_path):
    with small_llm(copy_of(name, tmp_path)) as llm:
        assert_gives(llm, **expected_of(name), tolerance=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral-gptq-act-order-side-file", "mixtral-awq-side-file", NF4, FP8, MXFP4])
def test_two_ranks_give_the_same_values(name, tmp_path):
    with small_llm(copy_of(name, tmp_path), dtype="float32", tensor_parallel_size=2) as llm:
        assert_gives(llm, **expected_of(name))


@pytest.mark.parametrize(
    ("name", "option"),
    [(AWQ, {"quantization": "awq"}), (GPTQ, {"quantization": "gptq"}), (NF4, {"load_format": "bitsandbytes"})],
)
def test_naming_the_checkpoints_own_method_changes_nothing(name, option, tmp_path):
    with small_llm(copy_of(name, tmp_path), dtype="float32", **option) as llm:
        assert_gives(llm, **expected_of(name))


@pytest.mark.parametrize("option", [{"quantization": "awq"}, {"load_format": "bitsandbytes"}])
def test_naming_another_method_is_refused(option, tmp_path):
    with pytest.raises(ConfigError, match="quantized with gptq"):
        small_llm(copy_of(GPTQ, tmp_path), **option)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        (AWQ, {"version": "gemv"}, "gemv"),
        (GPTQ, {"checkpoint_format": "marlin"}, "marlin"),
        (AWQ, {"quant_method": "hqq"}, "hqq"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(name, settings, named, tmp_path):
    with pytest.raises(EngineError, match=named):
        small_llm(copy_of(name, tmp_path, settings=settings))


@pytest.mark.parametrize(
    ("name", "settings", "tensor"),
    [
        (AWQ, {"group_size": 64}, "scales"),
        (AWQ, {"quant_method": "gptq"}, "qweight"),
        (GPTQ, {"bits": 8}, "qweight"),
        (GPTQ, {"group_size": 64}, "scales"),
        (GPTQ, {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}, "qzeros"),
        (NF4, {"bnb_4bit_quant_type": "fp4"}, "weight.quant_state"),
        (INT8, {"load_in_4bit": True, "load_in_8bit": False}, "weight"),
    ],
)
def test_settings_that_contradict_the_tensors_are_refused_naming_one(name, settings, tensor, tmp_path):
    with pytest.raises(ConfigError, match=rf"\.0\.\w+\.\w+\.{tensor}"):
        small_llm(copy_of(name, tmp_path, settings=settings))


@pytest.mark.parametrize(("name", "part"), [(AWQ, "qzeros"), (GPTQ, "qweight"), (NF4, "weight.absmax")])
def test_a_cut_off_tensor_is_refused_by_name(name, part, tmp_path):
    def cut(tensors):
        tensors[f"{LAYER}.{part}"] = tensors[f"{LAYER}.{part}"][:-1]

    with pytest.raises(ConfigError, match=f"{LAYER}.{part}"):
        small_llm(copy_of(name, tmp_path, change=cut))


@pytest.mark.parametrize("damage", [lambda scales: scales[:-1], lambda scales: scales[:1], torch.zeros_like])
def test_damaged_scales_of_an_activation_are_refused_by_name(damage, tmp_path):
    name = "model.layers.0.mlp.act.scales"
    folder = copy_of("starcoder2-awq", tmp_path, change=lambda tensors: tensors.update({name: damage(tensors[name])}))
    with pytest.raises(ConfigError, match=name):
        small_llm(folder)


@pytest.mark.parametrize("other", ["model.safetensors", "pytorch_model.bin.index.json", "no-act-order.safetensors"])
def test_the_weight_file_that_auto_gptq_names_comes_before_any_other(other, tmp_path):
    name = "mistral-gptq-act-order-side-file"
    folder = copy_of(name, tmp_path)
    settings = json.loads((folder / "quantize_config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(settings | {"model_file_base_name": "gptq_model-4bit-32g"}))
    (folder / other).touch()
    with small_llm(folder, dtype="float32") as llm:
        assert_gives(llm, **expected_of(name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [AWQ, "phi3-gptq-3-bits"])
def test_scales_may_have_any_floating_type(name, dtype, tmp_path):
    def convert(tensors):
        tensors.update({key: tensor.to(dtype) for key, tensor in tensors.items() if key.endswith(".scales")})

    with small_llm(copy_of(name, tmp_path, change=convert)) as llm:
        assert_gives(llm, **expected_of(name), tolerance=0.3)


def test_codes_without_their_scales_are_never_taken_for_a_dense_weight(tmp_path):
    layer = "transformer.h.0.attn.c_proj"

    def strip(tensors):
        del tensors[f"{layer}.SCB"], tensors[f"{layer}.weight_format"]

    with pytest.raises(ConfigError, match=f"{layer}.weight"):
        small_llm(copy_of(INT8, tmp_path, change=strip))


@pytest.mark.parametrize(
    ("name", "plugin"),
    [
        (AWQ, "engine-awq"),
        ("mistral-gptq-act-order-side-file", "engine-gptq"),
        (MXFP4, "engine-fp8"),
        ("llama-modelopt-fp8-side-file", "engine-fp8"),
        ("llama-compressed-mixed", "engine-compressed-tensors"),
    ],
)
def test_a_missing_plugin_is_met_with_the_line_that_installs_it(name, plugin, tmp_path, monkeypatch):
    built_in = [origin for origin in installed_origins() if origin.built_in]
    monkeypatch.setattr("core_engine.registry.registry.installed_origins", lambda: built_in)
    with pytest.raises(PluginError, match=rf"pip install .*{plugin}"):
        small_llm(copy_of(name, tmp_path))


@pytest.mark.parametrize("name", [MXFP4, "gpt-oss-moe-modelopt-nvfp4", "qwen3-moe-compressed-nvfp4"])
def test_transformers_modules_read_them_too(name, tmp_path):
    with small_llm(copy_of(name, tmp_path), dtype="float32", model_impl="transformers") as llm:
        assert_gives(llm, **expected_of(name))


def test_floats_without_their_scales_are_never_taken_for_a_dense_weight(tmp_path):
    folder = copy_of(FP8, tmp_path, change=lambda tensors: tensors.pop(f"{LAYER}.weight_scale_inv"))
    with pytest.raises(ConfigError, match=f"{LAYER}.weight of type .* its scales are missing"):
        small_llm(folder)


def test_start_up_says_once_what_it_costs_that_the_kernels_lack_a_form(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("core_engine.plugin.features.PACKED_FORMS", ())
    with small_llm(copy_of(MXFP4, tmp_path), dtype="float32", kernel_backend="reference") as llm:
        assert_gives(llm, **expected_of(MXFP4))
    [warning] = [message for message in caplog.messages if "another form" in message]
    assert warning.startswith("the kernels 'reference' lack byte_scales, float_codes, so ")


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gpt2"])
def test_bitsandbytes_on_a_dense_checkpoint_rounds_every_projection_and_nothing_else(model_type, tmp_path):
    dense, rounded = (tiny_checkpoint(tmp_path / name, model_type) for name in ("dense", "rounded"))
    method = BitsAndBytes(spec=QuantizationSpec(settings={}, on_load=True))  # its own tests hold it to the library
    tensors = {key: tensor.clone() for key, tensor in load_file(dense / "model.safetensors").items()}
    for key, weight in tensors.items():
        if weight.ndim == 2 and ".c_" in key:
            tensors[key] = method.quantize(weight=weight.T).dequantize().T.contiguous()
        elif key.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
            tensors[key] = method.quantize(weight=weight).dequantize()
    save_file(tensors, rounded / "model.safetensors")
    prompt = torch.arange(5, 300, 25)
    with torch.no_grad():
        logprobs = AutoModelForCausalLM.from_pretrained(rounded)(prompt[None]).logits[0].log_softmax(-1)
    with small_llm(dense, quantization="bitsandbytes") as llm:
        assert_gives(llm, prompt=prompt, logprobs=logprobs)
