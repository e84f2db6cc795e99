import shutil
from pathlib import Path

import pytest
import torch
from core_engine import ConfigError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.model.harness import Driver, assert_close, edit_tensors, expected_logprobs
from tests.tiny import tiny_checkpoint

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def shards(original, tmp_path):
    AutoModelForCausalLM.from_pretrained(original).save_pretrained(tmp_path, max_shard_size="150KB")
    return sorted(tmp_path.glob("model-*.safetensors"))


def test_the_index_rules_over_stray_files(original, shards):
    zeros = {name: torch.zeros_like(tensor) for name, tensor in load_file(original / "model.safetensors").items()}
    save_file(zeros, shards[0].with_name("consolidated.safetensors"))
    save_file(zeros | {name: tensor.clone() for name, tensor in load_file(shards[-1]).items()}, shards[-1])
    assert_close(Driver(shards[0].parent).logprobs(), expected_logprobs(original))


@pytest.mark.parametrize("kept", [None, 0, 20, -100])
def test_a_missing_or_cut_off_shard_is_named(shards, kept):
    content = shards[1].read_bytes()
    shards[1].unlink()
    if kept is not None:
        shards[1].write_bytes(content[:kept])
    with pytest.raises(ConfigError, match=shards[1].name):
        Driver(shards[0].parent)


def test_a_folder_without_weights_is_refused(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="found no weights"):
        Driver(folder)


def test_a_lone_weight_file_may_have_any_name(original, folder):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    assert_close(Driver(folder).logprobs(), expected_logprobs(original))


def test_auto_gptqs_pickle_is_told_from_a_trainers(original, folder):
    (folder / "model.safetensors").unlink()
    torch.save(load_file(original / "model.safetensors"), folder / "gptq_model-4bit-128g.bin")
    torch.save({}, folder / "training_args.bin")
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    assert_close(Driver(folder).logprobs(), expected_logprobs(original))


def test_several_weight_files_without_an_index_are_named(shards):
    (shards[0].parent / "model.safetensors.index.json").unlink()
    with pytest.raises(ConfigError, match=f"several weight files.*{shards[1].name}"):
        Driver(shards[0].parent)


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        ({}, f"{UP}.weight is missing"),
        ({"weight": torch.zeros(64, 128)}, rf"{UP}.weight has shape \[64, 128\].*\[128, 64\]"),
        ({"qweight": torch.zeros(8, 128, dtype=torch.int32)}, f"{UP}.qweight, but no quantization settings"),
        ({"weight": torch.zeros(128, 64, dtype=torch.int8)}, f"{UP}.weight of type torch.int8"),
        ({"weight": torch.zeros(128, 64, dtype=torch.float8_e4m3fn)}, f"{UP}.weight of type torch.float8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, replacement, cause):
    def replace(tensors):
        del tensors[f"{UP}.weight"]
        tensors.update({f"{UP}.{part}": tensor for part, tensor in replacement.items()})

    edit_tensors(folder, replace)
    with pytest.raises(ConfigError, match=cause):
        Driver(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_load_unless_safetensors_were_asked_for(original, folder, zipped):
    (folder / "model.safetensors").unlink()
    tensors = load_file(original / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_close(Driver(folder).logprobs(), expected_logprobs(original))
    with pytest.raises(ConfigError, match="found no weights"):
        Driver(folder, load_format="safetensors")


def test_a_pickle_cannot_run_code(folder):
    class Touch:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    torch.save({"lm_head.weight": Touch()}, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"pytorch_model\.bin.*more than tensors"):
        Driver(folder, load_format="pt")
    assert not (folder / "ran").exists()


def test_loaded_weights_do_not_depend_on_the_file(original, folder):
    driver, file = Driver(folder), folder / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_close(driver.logprobs(), expected_logprobs(original))
