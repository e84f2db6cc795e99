import pytest
import torch
from core_engine import ConfigError
from core_engine.model.matrix import round_to_nearest

from tests.model.formats import Fields, OwnLayer, projections, quantized_pair
from tests.model.harness import Driver, assert_close, edit_tensors, expected_logprobs
from tests.tiny import tiny_checkpoint

MODEL_TYPES = ["qwen2", "mixtral", "gpt2", "qwen3_moe"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_layer_is_read_by_the_tensors_that_it_has(tmp_path, model_type):
    def chosen(name):
        left_dense = any(part in name for part in ("0.self_attn.k_proj", "1.mlp.up_proj", "experts.1.", "1.mlp.c_fc"))
        return (projections(name) or "lm_head" in name or name.endswith("gate.weight")) and not left_dense

    dense = tiny_checkpoint(tmp_path / "dense", model_type)
    packed = quantized_pair(dense, chosen, scattered=True)
    expected = expected_logprobs(dense)
    assert_close(Driver(packed, method=Fields).logprobs(), expected)
    if model_type != "qwen3_moe":  # whose router multiplies by itself
        assert_close(Driver(packed, method=OwnLayer).logprobs(), expected)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_quantizing_on_load_spares_the_head_and_the_router(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path / "dense", model_type)
    found = Driver(folder, method=Fields, quantization="fields").logprobs()
    quantized_pair(folder)
    assert_close(found, expected_logprobs(folder))


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_biases_that_a_quantizer_added_are_used(tmp_path, model_type):
    dense = tiny_checkpoint(tmp_path / "dense", model_type)
    packed, expected = quantized_pair(dense), expected_logprobs(dense)

    def add_biases(tensors, value):
        for name in [name for name in tensors if name.endswith("codes")]:
            tensors[name.replace("codes", "bias")] = torch.full((len(tensors[name]),), value)

    edit_tensors(packed, lambda tensors: add_biases(tensors, 0.0))
    assert_close(Driver(packed, method=Fields).logprobs(), expected)
    edit_tensors(packed, lambda tensors: add_biases(tensors, 0.5))
    assert not torch.allclose(Driver(packed, method=Fields).logprobs(), expected, atol=0.1)


def test_an_activation_that_awq_scaled_is_scaled_back(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gpt_neox")
    expected, scales = expected_logprobs(folder), torch.linspace(0.5, 2, 128)

    def scale(tensors):
        tensors["gpt_neox.layers.0.mlp.act.scales"] = scales
        tensors["gpt_neox.layers.0.mlp.dense_4h_to_h.weight"] *= scales

    edit_tensors(folder, scale)
    assert_close(Driver(folder).logprobs(), expected)


def test_a_packed_weight_of_the_wrong_shape_is_named(tmp_path):
    packed, name = quantized_pair(tiny_checkpoint(tmp_path / "dense")), "model.layers.0.mlp.up_proj"
    edit_tensors(packed, lambda tensors: tensors.update({f"{name}.codes": tensors[f"{name}.codes"][:100]}))
    with pytest.raises(ConfigError, match=f"{name} has shape"):
        Driver(packed, method=Fields)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_errs_by_about_half_a_step(bits):
    weight = torch.randn(7, 75, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, weight[1].abs() + 3
    packed = round_to_nearest(weight, bits)
    assert packed.codes.max() == 2**bits - 1
    assert ((packed.dequantize() - weight).abs() <= 0.7 * packed.scales.float()[:, packed.groups]).all()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_quantize_head_changes_the_head_and_not_the_embedding_tied_to_it(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type, tie_word_embeddings=True)
    found = Driver(folder, quantize_head=4).logprobs()

    def add_head(tensors):
        (table,) = (tensor for name, tensor in tensors.items() if "embed_tokens" in name or "wte" in name)
        tensors["lm_head.weight"] = round_to_nearest(table, 4).dequantize()

    edit_tensors(folder, add_head)
    assert_close(found, expected_logprobs(folder, tie_word_embeddings=False))


def test_a_quantized_head_is_not_quantized_again(tmp_path):
    packed = quantized_pair(tiny_checkpoint(tmp_path / "dense"), lambda name: "lm_head" in name)
    with pytest.raises(ConfigError, match="already quantized"):
        Driver(packed, method=Fields, quantize_head=8)
